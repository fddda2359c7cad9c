"""Sends the attention of Bloom and MPT through transformers' attention interface, with their ALiBi slopes.

ALiBi subtracts from each score the head's slope times the distance between the query and the key.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target, find_target_modules, is_paged
from tgi_patches.probe import PLAIN_ATTENTION, functions_called

SLOPES = "alibi_slopes"  # the name of the buffer, and of the attention function's argument

_BLOOM, _MPT = Target.of("bloom", "BloomAttention"), Target.of("mpt", "MptAttention")


def _attend(module: Any, heads: tuple[Tensor, ...], scale: float) -> Tensor:
    """Attends causally. The query, the key and the value are each [batch, tokens, heads, head_dim]."""
    function = ALL_ATTENTION_FUNCTIONS[module.config._attn_implementation]
    inputs = (each.transpose(1, 2) for each in heads)
    return function(module, *inputs, None, scaling=scale, alibi_slopes=module.alibi_slopes)[0].flatten(2)


class _BloomAttention(nn.Module):
    """Replaces the class of the stock module, which therefore keeps its layers and their names."""

    def forward(self: Any, hidden_states: Tensor, residual: Tensor, **_: Any) -> tuple[Tensor, None]:
        heads = self.query_key_value(hidden_states).unflatten(-1, (-1, 3, self.head_dim)).unbind(3)
        return residual + self.dense(_attend(self, heads, self.inv_norm_factor)), None


class _MptAttention(nn.Module):
    """Replaces the class of the stock module in the same way."""

    def forward(self: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        projected = self.Wqkv(hidden_states)
        projected = projected.clamp(-self.clip_qkv, self.clip_qkv) if self.clip_qkv else projected
        heads = projected.unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        return self.out_proj(_attend(self, heads, self.softmax_scale)), None


def _mask_or_placeholder(create_mask: Any, **arguments: Any) -> Tensor:
    """MPT converts its mask even where the attention function needs none."""
    mask = create_mask(**arguments)
    return arguments["inputs_embeds"].new_zeros(()) if mask is None else mask


def _apply(model: Any, attention: Any, context: PatchContext, edits: Edits) -> None:
    body = model.base_model
    if type(attention).__module__ == _MPT.module:
        edits.intercept(sys.modules[_MPT.module], "create_causal_mask", _mask_or_placeholder)
        biases, replacement = body.build_mpt_alibi_tensor(body.num_heads, 2), _MptAttention
    else:
        biases = body.build_alibi_tensor(torch.ones(1, 2), body.num_heads, torch.float32)
        replacement = _BloomAttention  # type: ignore[assignment]
    edits.set(attention, SLOPES, nn.Buffer(biases.diff().flatten(), persistent=False))
    edits.set(attention, "config", model.config)
    edits.set(attention, "__class__", replacement)


PATCH = Patch(
    targets=(_BLOOM, _MPT),
    reason="the stock attention bypasses the attention interface, so it cannot use the paged KV cache",
    releases=">=5.0.0.dev0",
    remove_when="Bloom and MPT pass their slopes to the attention interface",
    find=lambda model, _: [each for each in find_target_modules(model, (_BLOOM, _MPT)) if is_paged(model)],
    apply=_apply,
    examples=(
        Example("bloom", attention=PLAIN_ATTENTION),
        Example("mpt", {"attn_config": {"clip_qkv": 2.0, "softmax_scale": 0.4}}, attention=PLAIN_ATTENTION),
    ),
    is_needed=lambda model: not functions_called(model)["scaled_dot_product_attention"],
    is_optimization=True,
)
