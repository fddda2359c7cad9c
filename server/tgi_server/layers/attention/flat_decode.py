"""The arithmetic of flat attention's decode step.

Each entry of the step's list is one block with one row's query. It gives a softmax within the block, which is
then rescaled to the row's largest score and summed by row. The shared blocks are read once for all the rows,
and give each row one more entry. That is known as cascade attention.

With draft tokens, a block has an entry for each row of its request. Their queries go through the products
side by side, as further heads would, so the block is still read once.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_server.layers.attention.backend import LayerWeights
from tgi_server.layers.attention.cache_codecs import CacheCodec, Encoded
from tgi_server.layers.attention.dense import capped

warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")

# Finite, so that a block with nothing visible gets no weight instead of a NaN.
_MASKED = -1e30


class SharedBlocks(NamedTuple):
    head_blocks: Tensor  # [kv_heads x blocks]: what to gather, one head after another
    is_masked: Tensor  # [rows, 1, blocks x block_size]: true where the row may not look
    offsets: Tensor | None  # likewise; with ALiBi, each key's position minus the row's


class Decode(NamedTuple):
    """The tensors that a layer group's layers share in a decode step."""

    cache_rows: Tensor  # [rows x kv_heads]: where the new keys and values go
    nan: Tensor  # Gaudi would run an operator with a NaN scalar outside the layer's graph
    block_ids: Tensor  # [gathered blocks], which follow the sliced ones in the list
    is_masked: Tensor  # [blocks, 1, 1 or its queries for a KV head, block_size]: true where they may not look
    offsets: Tensor | None  # likewise; with ALiBi, each key's position minus the owner's
    owners: Tensor  # [entries]; padding names row 0, and has no part in `mapping`
    mapping: Tensor  # [rows, entries]: 1 where the row owns the entry
    shared: SharedBlocks | None
    softcap: float | None
    in_float32: bool


class _Entries(NamedTuple):
    peak: Tensor  # [entries, heads]: the largest score
    mass: Tensor  # [entries, heads]: the sum of the weights, which are relative to the peak
    partial: Tensor  # [entries, heads, head_dim]: the weighted sum of the values


def decode(
    prepared: Decode,
    query: Tensor,
    cache: list[Encoded],
    scale: float,
    codec: CacheCodec,
    weights: LayerWeights,
) -> Tensor:
    """Attends to a layer's keys and values, or to its latents, which serve as both.

    Each is given as [blocks, kv_heads, block_size, head_dim].
    """
    blocks, kv_heads, slopes = len(prepared.is_masked), cache[0].codes.shape[1], weights.alibi_slopes
    query = ((query.float() if prepared.in_float32 else query) * scale).unflatten(1, (kv_heads, -1))
    queries = Encoded(query) if prepared.in_float32 else codec.encode_query(query)
    parts, sliced = [], blocks - len(prepared.block_ids)
    if sliced:
        in_place = [each.map(lambda tensor: tensor[:sliced]) for each in cache]
        parts.append(_attend_listed(prepared, slice(0, sliced), queries, in_place, codec, slopes))
    gathered = [each.map(lambda tensor: tensor.index_select(0, prepared.block_ids)) for each in cache]
    parts.append(_attend_listed(prepared, slice(sliced, blocks), queries, gathered, codec, slopes))
    if (shared := prepared.shared) is not None:

        def by_head(tensor: Tensor) -> Tensor:
            return (
                tensor.flatten(0, 1).index_select(0, shared.head_blocks).view(kv_heads, -1, tensor.shape[3])
            )

        parts.append(
            _attend_shared(prepared, shared, queries, [each.map(by_head) for each in cache], codec, slopes)
        )
    return _sum_by_row(prepared, parts, weights.sinks)


def _attend_listed(
    prepared: Decode,
    part: slice,
    query: Encoded,
    cache: list[Encoded],
    codec: CacheCodec,
    slopes: Tensor | None,
) -> _Entries:
    """`query` is [rows, kv_heads, group, head_dim], here and in the next function."""
    width = max(prepared.is_masked.shape[2] // query.codes.shape[2], 1)  # the entries of a block
    owners = prepared.owners[part.start * width : part.stop * width]
    queries = query.map(lambda tensor: _side_by_side(tensor.index_select(0, owners), width))
    scores = capped(codec.scores(queries, cache[0], prepared.nan.dtype), prepared.softcap)
    if slopes is not None and prepared.offsets is not None:
        scores = scores + slopes.view(scores.shape[1], -1, 1).repeat(1, width, 1) * prepared.offsets[part]
    scores = scores.masked_fill(prepared.is_masked[part], _MASKED)
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    partial = codec.weighted_sum(weights, cache[-1], prepared.nan.dtype)
    return _Entries(*[_apart(each, width) for each in (peak.squeeze(-1), weights.sum(-1), partial)])


def _side_by_side(queries: Tensor, width: int) -> Tensor:
    """Turns [blocks x width, kv_heads, group, size] into [blocks, kv_heads, width x group, size]."""
    return queries if width == 1 else queries.unflatten(0, (-1, width)).transpose(1, 2).flatten(2, 3)


def _apart(results: Tensor, width: int) -> Tensor:
    """Turns [blocks, kv_heads, width x group, ...] into [blocks x width, heads, ...]."""
    if width > 1:
        results = results.unflatten(2, (width, -1)).transpose(1, 2).flatten(0, 1)
    return results.flatten(1, 2)


def _attend_shared(
    prepared: Decode,
    shared: SharedBlocks,
    query: Encoded,
    cache: list[Encoded],
    codec: CacheCodec,
    slopes: Tensor | None,
) -> _Entries:
    """Attends from every row to keys and values of [kv_heads, tokens, head_dim]."""
    rows, kv_heads, group, _ = query.codes.shape
    queries = query.map(lambda tensor: tensor.transpose(0, 1).flatten(1, 2))
    scores = capped(codec.scores(queries, cache[0], prepared.nan.dtype), prepared.softcap)
    scores = scores.unflatten(1, (rows, group))
    if slopes is not None and shared.offsets is not None:
        scores = scores + slopes.view(kv_heads, 1, -1, 1) * shared.offsets
    scores = scores.masked_fill(shared.is_masked, _MASKED)
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    # The weights are normalized here, since a sum over thousands of tokens could overflow in float16.
    mass = weights.sum(-1, keepdim=True)
    weights = weights / mass
    partial = codec.weighted_sum(weights.flatten(1, 2), cache[-1], prepared.nan.dtype)
    by_head = (peak + mass.log()).squeeze(-1), weights.sum(-1), partial.unflatten(1, (rows, group))
    return _Entries(*[each.transpose(0, 1).flatten(1, 2) for each in by_head])


def _sum_by_row(prepared: Decode, parts: list[_Entries], sinks: Tensor | None) -> Tensor:
    peak, mass = torch.cat([part.peak for part in parts]), torch.cat([part.mass for part in parts])
    owners, mapping = prepared.owners, prepared.mapping
    rows, (heads, head_dim) = len(mapping), parts[0].partial.shape[1:]
    # A padding entry may be another request's block, and must not count for row 0.
    is_finite = mass.isfinite()
    counts = is_finite & (mapping.sum(0)[:, None] > 0)
    peak = torch.where(counts, peak, _MASKED)
    row_peak = peak.new_full((rows, heads), _MASKED).index_reduce(0, owners, peak, "amax")
    if sinks is not None:
        row_peak = torch.maximum(row_peak, sinks.float())
    rescale = torch.where(counts, (peak - row_peak.index_select(0, owners)).exp(), 0)
    row_mass = mapping @ torch.where(counts, rescale * mass, 0)
    if sinks is not None:
        row_mass = row_mass + (sinks.float() - row_peak).exp()
    # A row of padding has no mass.
    share = rescale / row_mass.index_select(0, owners).clamp(min=0.5)
    # Each part is summed by itself, since joining the partial outputs would copy them.
    sums, start = [], 0
    for _, _, partial in parts:
        own, start = slice(start, start + len(partial)), start + len(partial)
        partial = torch.where(counts[own, :, None], partial * share[own, :, None].to(partial.dtype), 0)
        sums.append(mapping[:, own].to(partial.dtype) @ partial.flatten(1))
    output = sum(sums[1:], sums[0]).view(rows, heads, head_dim)
    return torch.where((mapping @ (~is_finite).float())[..., None] > 0, prepared.nan, output)
