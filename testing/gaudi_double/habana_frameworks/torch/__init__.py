import sys

import torch
from torch._dynamo import register_backend

from habana_frameworks import CARD, autoload
from habana_frameworks.torch import _faults, _fp8, _operators, _runtime, core, hpu

__all__ = ["_fp8", "_operators", "core", "hpu"]

autoload()
_faults.plant()
if "import_error" in CARD:
    raise ImportError(CARD["import_error"])
torch.hpu = sys.modules["torch.hpu"] = hpu


def hpu_backend(graph, example_inputs, **options):
    if _runtime.is_lazy():
        raise RuntimeError("torch.compile does not work in lazy mode")
    if any(isinstance(value, torch.SymInt) for value in example_inputs):
        raise RuntimeError("the graph has a dynamic shape")
    _runtime.calls["hpu_backend"] += 1
    return graph.forward


register_backend(hpu_backend)
torch.distributed.Backend.register_backend("hccl", torch.distributed.ProcessGroupGloo, devices=["cpu"])
