"""Takes Llama 4's attention temperature from each token's position.

The temperature scales the queries of the layers that have no RoPE. Their attention is not given the
positions, so the scales reach it as its position embeddings, and are applied in the place of the rotation.
"""

import sys
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target, find_target_modules
from tgi_patches.real_rope import LLAMA_4

_LAYER = Target.of("llama4", "Llama4TextDecoderLayer.forward")


class _QueryScales(NamedTuple):
    scales: Tensor  # [batch, tokens, 1, 1]

    def to(self, device: torch.device) -> "_QueryScales":
        return self


def _scale_or_rotate(rotate: Any, query: Tensor, key: Tensor, embeddings: Any) -> Any:
    if isinstance(embeddings, _QueryScales):
        return (query * embeddings.scales).to(query.dtype), key
    return rotate(query, key, embeddings)


@cache
def _with_temperature(stock: Any) -> type:
    def forward(self: Any, *args: Any, position_ids: Tensor, **kwargs: Any) -> Any:
        periods = ((position_ids.float() + 1) / self.self_attn.floor_scale).floor()
        scales = 1 + self.self_attn.attn_scale * periods.log1p()
        kwargs["position_embeddings"] = _QueryScales(scales[..., None, None])
        return stock.forward(self, *args, position_ids=position_ids, **kwargs)

    return type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    layers: list[Any] = find_target_modules(model, (_LAYER,))
    return [each for each in layers if each.self_attn.attn_temperature_tuning and not each.self_attn.use_rope]


def _apply(model: Any, layer: Any, context: PatchContext, edits: Edits) -> None:
    edits.intercept(sys.modules[_LAYER.module], "apply_rotary_emb", _scale_or_rotate)
    edits.set(layer.self_attn, "use_rope", True)
    edits.set(layer, "__class__", _with_temperature(layer.__class__))


def _is_needed(model: Any) -> bool:
    """Returns whether a model without RoPE ignores the positions that it is given."""
    token_ids = torch.arange(4)[None]
    near, far = (model(token_ids, position_ids=token_ids + at, use_cache=False).logits for at in (0, 50))
    return torch.equal(near, far)


PATCH = Patch(
    targets=(_LAYER, Target.of("llama4", "Llama4TextAttention")),
    reason="the stock temperature counts tokens from the start of a call, which may be another request's",
    releases=">=5.0.0.dev0",
    remove_when="Llama 4 takes its temperature from position_ids",
    find=_find,
    apply=_apply,
    examples=(Example("llama4_text", LLAMA_4 | {"no_rope_layers": [0], "floor_scale": 4}),),
    is_needed=_is_needed,
)
