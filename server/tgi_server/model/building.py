"""Builds the stock transformers model from its config, without loading any weights."""

import contextlib
import copy
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from tgi_patches.patch import PatchContext
from tgi_patches.series import apply_series
from tgi_server.layers.attention.backend import IMPLEMENTATION
from tgi_server.layers.linear import frozen
from tgi_server.model.draft.heads import make_head
from tgi_server.model.expert_sample import ExpertSample
from tgi_server.model.recurrent_layers import replace_recurrent_functions
from tgi_server.model.text_model import (
    DTYPE_KEYS,
    TextModelForCausalLM,
    build_without_encoders,
    is_multimodal,
    lacks_causal_class,
)
from tgi_server.model.weightless import SkipRandomFill
from tgi_server.planner.specs import RunnerKind


def sanitized_config(model_config: Any) -> Any:
    """Returns a copy of the config without the options that a server must not take from a model's files."""
    config = copy.deepcopy(model_config)
    # A config file can ask for outputs that a step has no use for.
    # It can also name kernels, which transformers would fetch from the Hub and run.
    for each in (config, config.get_text_config()):
        each.output_attentions = each.output_hidden_states = False
        each._experts_implementation = None
    return config


def in_float32(model_config: Any) -> Any:
    """Returns a copy of the config in float32, so that the model's buffers are not rounded to 16 bits."""
    config = copy.deepcopy(model_config)
    for each in (config, config.get_text_config()):
        vars(each).update({key: torch.float32 for key in DTYPE_KEYS if key in vars(each)})
    return config


def build_model(model_config: Any, trust_remote_code: bool, runner: RunnerKind = "paged") -> Any:
    """Returns the frozen stock model, with the attention implementation that `runner` needs."""
    config, attention = sanitized_config(model_config), IMPLEMENTATION if runner == "paged" else "eager"
    if runner == "optimum-habana":
        # optimum-habana replaces the class in its module, and the auto classes may still have the original.
        stock = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model_class = getattr(sys.modules[stock.__module__], stock.__name__)
        model = model_class._from_config(config, attn_implementation=attention)
    elif lacks_causal_class(config):
        model = TextModelForCausalLM(
            transformers.AutoModel.from_config(config, attn_implementation=attention)
        )
    elif is_multimodal(config):
        model = build_without_encoders(config, attention)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, trust_remote_code=trust_remote_code
        )
    make_head(model)
    replace_recurrent_functions(model)
    return model.eval().requires_grad_(False)


def weightless_model(
    model_config: Any,
    trust_remote_code: bool,
    runner: RunnerKind = "paged",
    sample: ExpertSample | None = None,
) -> Any:
    """Returns the patched model on the meta device, where tensors have shapes but no data.

    With a `sample`, each layer of a mixture of experts has only its first expert.
    """
    with torch.device("meta"), SkipRandomFill():
        model = build_model(model_config, trust_remote_code, runner)
    # The context length is not known yet, and affects no shape. Loading applies and logs the patches again.
    context = PatchContext(context_tokens=1)
    if sample is not None:
        sample.take(model, context)
    apply_series(model, context, log_level=logging.DEBUG)
    return model


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Puts new parameters on the meta device.

    Buffers stay real, because some, such as RoPE's frequencies, are computed and not in the checkpoint.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        return None if parameter is None or parameter.is_meta else frozen(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
