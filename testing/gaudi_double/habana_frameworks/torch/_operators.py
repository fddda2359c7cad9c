"""The card's fused operators, each a single step in a trace. They refuse layouts not known to work."""

import torch
from torch import Tensor
from torch.nn import functional

from habana_frameworks.torch._runtime import calls


@torch.library.custom_op("hpu::fused_rms_norm", mutates_args=())
def rms_norm(data: Tensor, gamma: Tensor, eps: float) -> Tensor:
    assert data.dim() == 3
    assert data.dtype == gamma.dtype
    calls["FusedRMSNorm"] += 1
    return functional.rms_norm(data.float(), gamma.shape, gamma.float(), eps).to(data.dtype).contiguous()


@torch.library.custom_op("hpu::fused_rope", mutates_args=())
def rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    assert cos.shape == sin.shape == (heads.shape[0], 1, heads.shape[2])
    assert cos.dtype == heads.dtype, "one float32 input would make the result float32"
    calls["apply_rotary_pos_emb"] += 1
    first, second = heads.chunk(2, -1)
    return (heads * cos + torch.cat([-second, first], -1) * sin).contiguous()


@torch.library.custom_op("hpu::fused_sdpa", mutates_args=())
def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softmax: str,
    recompute: bool,
) -> Tensor:
    """Without a mask, it is causal."""
    assert query.dim() == key.dim() == 4
    if mask is None:
        assert query.shape[2] == key.shape[2]
    else:
        assert (mask.dim(), mask.dtype) == (4, query.dtype), "the mask is additive"
        assert mask[0, 0].nbytes < 2**31, "the card would give NaN"
    calls["FusedSDPA", recompute] += 1
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    ).contiguous()


def _keep_inputs(ctx, inputs, output):
    ctx.inputs = inputs


def _rms_norm_backward(ctx, gradient):
    data, gamma, eps = ctx.inputs
    factor = (data.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    normed, scaled = data * factor, (gradient * gamma).float()
    return (factor * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))).to(data.dtype), None, None


# Of these, the bridge's wrapper of this one alone is used with a gradient.
rms_norm.register_autograd(_rms_norm_backward, setup_context=_keep_inputs)

for _operator in (rms_norm, rope, sdpa):
    _operator.register_fake(lambda first, *_: first.new_empty(first.shape))
