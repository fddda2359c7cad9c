"""Refuses the models whose stock code gives wrong answers in some releases of transformers."""

from typing import Any

import torch
import transformers
from packaging.version import Version

from tgi_server.protocol.errors import StartupError

_LLAMA_4_FIXED = Version("4.56.1")


def refuse_known_faults(model_config: Any, runner: str) -> None:
    family, release = model_config.model_type, transformers.__version__
    refusal = f"This {family} model cannot be served: in transformers {release}"
    if family.startswith("llama4") and Version(release) < _LLAMA_4_FIXED:
        raise StartupError(
            f"{refusal}, its experts weight each token by other tokens' scores. Install transformers "
            f"{_LLAMA_4_FIXED} or later."
        )
    if runner == "dense" and family == "falcon" and model_config.alibi and _falcon_repeats_alibi():
        raise StartupError(
            f"{refusal}, its eager attention adds ALiBi twice. Install the newest transformers."
        )


def _falcon_repeats_alibi() -> bool:
    """Compares a tiny Falcon's two forms of attention, since the release that fixed this is not known."""
    sizes = {"vocab_size": 8, "hidden_size": 16, "num_attention_heads": 8, "num_hidden_layers": 1}
    outputs = []
    for attention in ("eager", "sdpa"):
        config = transformers.FalconConfig(alibi=True, initializer_range=0.3, **sizes)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            model = transformers.AutoModel.from_config(config, attn_implementation=attention)
            outputs.append(model.eval()(torch.arange(8)[None], use_cache=False)[0])
    return not torch.allclose(outputs[0], outputs[1], atol=1e-3)
