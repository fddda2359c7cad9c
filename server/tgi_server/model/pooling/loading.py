"""Loads a pooling model's weights onto a device."""

from functools import cache, wraps
from typing import Any

import torch
import transformers
from torch import nn

from tgi_patches.patch import PatchContext
from tgi_patches.series import apply_series
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.linear_loader import LinearLoader
from tgi_server.model.loading import load_other_tensors
from tgi_server.model.pooling.checkpoint import PoolingCheckpoint
from tgi_server.model.pooling.sentence_files import Dense
from tgi_server.model.unused_tensors import PRETRAINING_HEADS, refuse_unused_tensors
from tgi_server.model.weight_source import WeightSource
from tgi_server.planner.pooling import PoolingPlan
from tgi_server.platforms.interface import Device
from tgi_server.protocol.errors import StartupError


def load_pooling_model(source: PoolingCheckpoint, plan: PoolingPlan, device: Device) -> Any:
    """Returns the stock model with its weights."""
    if not plan.device.runs_any_shape:
        _always_build_masks()
    model = source.build("eager" if plan.keeps_scores else "sdpa")
    apply_series(model, PatchContext(plan.max_tokens, device.fused_operators()))
    reader = source.checkpoint.weights()
    weights = WeightSource(model, reader, getattr(torch, plan.device.dtype), device=device.torch_device)
    refuse_unused_tensors(model, weights, reader, source.config, PRETRAINING_HEADS)
    linears = LinearLoader(model, weights, device, quantization=plan.device.quantization)
    for linear in plan.spec.model.linears:
        linears.load([linear.name])
    load_other_tensors(model, weights, device)
    return model


def load_dense(source: PoolingCheckpoint, dense: Dense, device: Device) -> nn.Module:
    """Returns one of sentence-transformers' dense layers, with its activation."""
    model_id = source.config.model.model_id
    module, _, name = dense.activation_function.rpartition(".")
    if not module.startswith("torch.nn") or name not in (*nn.modules.activation.__all__, "Identity"):
        raise StartupError(
            f"{model_id} has the activation {dense.activation_function:.80}, which is not torch's."
        )
    if not dense.weights:
        raise StartupError(f"{model_id} has no weights for its dense layer: copy the whole model.")
    reader = WeightReader([source.checkpoint.fetch_file(dense.weights)])
    weight, bias = reader.read("linear.weight"), reader.read("linear.bias") if dense.bias else None
    return nn.Sequential(device.pack_linear(weight, bias), getattr(nn, name)())


@cache
def _always_build_masks() -> None:
    """Keeps transformers 5 from skipping a mask without padding, a choice that a graph would repeat."""
    build = transformers.AttentionMaskInterface()["eager"]

    @wraps(build)
    def build_always(*arguments: Any, **options: Any) -> Any:
        options.pop("allow_is_bidirectional_skip", None)
        return build(*arguments, **options)

    transformers.AttentionMaskInterface.register("eager", build_always)
