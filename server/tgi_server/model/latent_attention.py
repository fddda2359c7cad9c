"""Recognizes latent attention in a stock model, and makes it hand over its latents unexpanded.

transformers expands a latent in the attention module's `expand_kv`, with the linear layer `kv_b_proj`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tgi_server.layers.attention.latent import UpProjection
from tgi_server.layers.linear import is_linear
from tgi_server.planner.specs import LatentSpec

UP_PROJECTION = "kv_b_proj"
_TOKENS = 2


class Expansion(NamedTuple):
    """One call of `expand_kv`. The tensors are [1, heads, tokens, width], with one head in the inputs."""

    latent: Tensor
    rope: Tensor
    key: Tensor
    value: Tensor


def may_be_latent(module: Any) -> bool:
    linear = getattr(module, UP_PROJECTION, None)
    return hasattr(module, "expand_kv") and linear is not None and is_linear(linear) and linear.bias is None


def latent_spec(attention: Any, call: Expansion) -> LatentSpec | None:
    """Returns the latent's sizes, or None if `expand_kv` does more than project it and append the rope."""
    linear, heads, generator = getattr(attention, UP_PROJECTION), call.key.shape[1], torch.Generator()
    rank, rope_dim, value_dim = (each.shape[-1] for each in (call.latent, call.rope, call.value))
    latent, rope, projected = (
        torch.randn(1, 1, _TOKENS, width, generator=generator)
        for width in (rank, rope_dim, linear.out_features)
    )
    inputs: list[Tensor] = []

    def project(given: Tensor) -> Tensor:
        inputs.append(given)
        return projected.view(*given.shape[:-1], -1)

    vars(linear)["forward"] = project
    try:
        key, value = attention.expand_kv(latent, rope)
        by_head = projected.view(1, _TOKENS, heads, -1).transpose(1, 2)
        wanted_key = torch.cat([by_head[..., :-value_dim], rope.expand(-1, heads, -1, -1)], -1)
        is_plain = (
            torch.equal(torch.cat(inputs).flatten(), latent.flatten())
            and torch.equal(key, wanted_key)
            and torch.equal(value, by_head[..., -value_dim:])
        )
    except Exception:  # a method that computes something else can also fail in any way
        is_plain = False
    finally:
        del vars(linear)["forward"]
    return LatentSpec(rank, call.key.shape[-1] - rope_dim, value_dim) if is_plain else None


def keep_latents(
    layer: nn.Module, spec: LatentSpec, make_projection: Callable[[Tensor, Tensor], UpProjection]
) -> None:
    """Moves a loaded layer's up-projection into its attention, whose key is then the vector to cache."""
    attention: Any = next(module for module in layer.modules() if hasattr(module, "expand_kv"))
    weight = getattr(attention, UP_PROJECTION).unpack().unflatten(0, (-1, spec.key_dim + spec.value_dim))
    delattr(attention, UP_PROJECTION)
    attention.up_projection = make_projection(weight[:, : spec.key_dim], weight[:, spec.key_dim :])
    attention.__class__ = _unexpanded(attention.__class__)


@cache
def _unexpanded(stock: Any) -> type:
    def expand_kv(_: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([latent, rope], -1), latent

    return type(stock.__name__, (stock,), {"expand_kv": expand_kv, "__module__": stock.__module__})
