"""Attention for a vision encoder whose patches are padded to a bucket, with every shape fixed."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

# Under a name with "flash" in it, stock layers hand over all the patches, and read no lengths on the host.
IMPLEMENTATION = "tgi_flash_segments"
QUERY_BLOCK = 1024  # the queries whose scores are in memory at once


class Segments(NamedTuple):
    """Says which patches attend to each other: those with equal ids."""

    ids: Tensor  # [patches]
    is_fused: bool  # whether torch's fused attention may be used
    longest: int | None = None  # if set, each segment is a run of at most this many patches


def attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_mask: Any,
    scaling: float,
    segments: Segments,
    **_options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, patches, size], and returns [1, patches, heads, size]."""
    ids, reach, blocks = segments.ids, segments.longest, []
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (key, value))
    for start in range(0, len(ids), QUERY_BLOCK):
        rows = slice(start, start + QUERY_BLOCK)
        near = slice(None) if reach is None else slice(max(start - reach, 0), start + QUERY_BLOCK + reach)
        queries, keys, values = query[:, :, rows], key[:, :, near], value[:, :, near]
        sees = ids[rows, None] == ids[None, near]
        if segments.is_fused:
            blocks.append(
                nn.functional.scaled_dot_product_attention(queries, keys, values, sees, scale=scaling)
            )
        else:
            scores = (queries @ keys.transpose(2, 3)).float() * scaling
            blocks.append(scores.masked_fill(~sees, -torch.inf).softmax(-1).to(values.dtype) @ values)
    return torch.cat(blocks, 2).transpose(1, 2), None


transformers.AttentionInterface.register(IMPLEMENTATION, attend)
