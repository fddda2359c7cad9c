import enum

import torch

from habana_frameworks.torch import _operators


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(p, *args):
    cos, sin, position_ids, offset, mode = args
    assert (position_ids, offset, mode) == (None, 0, RotaryPosEmbeddingMode.BLOCKWISE)
    return _operators.rope(p, cos, sin)


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
        /,
    ):
        assert is_causal == (attn_mask is None), "a mask or is_causal, never both"
        assert softmax_mode in ("None", "fast", "fp32")
        assert softmax_mode != "fp32" or q.dtype == torch.bfloat16, "the fp32 softmax is for bfloat16 inputs"
        assert dropout_p == 0
        assert valid_seq_len is None
        return _operators.sdpa(q, k, v, attn_mask, scale, softmax_mode, recompute_mode)
