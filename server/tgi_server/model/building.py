"""The stock model of a config, before it has weights."""

import contextlib
import copy
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from tgi_patches.patch import Setting
from tgi_patches.series import apply_series
from tgi_server.layers.attention.backend import IMPLEMENTATION
from tgi_server.layers.linear import frozen
from tgi_server.planner.specs import RunnerKind


def safe_copy(model_config: Any) -> Any:
    config = copy.deepcopy(model_config)
    # A config file can ask for outputs that a step has no use for.
    config.output_attentions = config.output_hidden_states = False
    # It can also name kernels, which transformers would fetch from the Hub and run.
    config._experts_implementation = None
    return config


def in_float32(model_config: Any) -> Any:
    """A model's buffers are built in its config's dtype, which would round them."""
    config = copy.deepcopy(model_config)
    for each in (config, config.get_text_config()):
        vars(each).update({key: torch.float32 for key in ("dtype", "torch_dtype") if key in vars(each)})
    return config


def build_model(model_config: Any, trust_remote_code: bool, runner: RunnerKind = "paged") -> Any:
    config, attention = safe_copy(model_config), IMPLEMENTATION if runner == "paged" else "eager"
    if runner == "optimum-habana":
        # It replaces a class in its module, where the auto classes may not look.
        stock = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        own = getattr(sys.modules[stock.__module__], stock.__name__)
        model = own._from_config(config, attn_implementation=attention)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, trust_remote_code=trust_remote_code
        )
    return model.eval().requires_grad_(False)


def weightless_model(model_config: Any, trust_remote_code: bool, runner: RunnerKind = "paged") -> Any:
    with torch.device("meta"):
        model = build_model(model_config, trust_remote_code, runner)
    # The context is not known yet, and changes no shape. Loading patches again, and logs it.
    apply_series(model, Setting(context_tokens=1), log_level=logging.DEBUG)
    return model


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers stay real: some, such as RoPE's frequencies, are computed and not in the checkpoint."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        return None if parameter is None or parameter.is_meta else frozen(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
