import sys

import torch
from torch._dynamo import register_backend

from habana_frameworks import CARD, autoload
from habana_frameworks.torch import _compiler, _experts, _faults, _fp8, _int4, _operators, core, hpu

__all__ = ["_experts", "_fp8", "_int4", "_operators", "core", "hpu"]

autoload()
_faults.plant()
if "import_error" in CARD:
    raise ImportError(CARD["import_error"])
torch.hpu = sys.modules["torch.hpu"] = hpu

register_backend(_compiler.hpu_backend)
torch.distributed.Backend.register_backend("hccl", torch.distributed.ProcessGroupGloo, devices=["cpu"])
