"""Checks that a runner computes what the stock model would compute for a request on its own.

The paged runner packs requests into one row, has no stock cache, and ignores the model's mask. The fallback
runner pads on the left. So the weightless model is called both the stock way and the runner's way, and every
value that it derives from positions and lengths must come out the same.
"""

import contextlib
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import eager_mask

from tgi_server.layers.recurrent.functions import STATE_IN_POOL
from tgi_server.model.hf_fallback import cache_argument, call_model
from tgi_server.model.probes import BYPASSES_ATTENTION_INTERFACE, KEEPS_STATE, UnsupportedError
from tgi_server.model.recurrent_layers import recording_states
from tgi_server.model.weightless import ConstantRecorder, skip_repeated_modules
from tgi_server.planner.specs import KVCacheSpec

_IMPLEMENTATION = "tgi_hpu_check"
_TOKENS = 3
_TOKEN_ID = 7  # not a usual padding token, which some models give no position
# A mask's last rows are built for at most this many keys, unless the served context is longer.
_MAX_KEYS = 2**20 - 1
_MASKED_BELOW = -1e3
_MASKS: ContextVar[list[Tensor | None]] = ContextVar("masks")

_NOT_CAUSAL = "its tokens attend to later tokens, so it is an encoder and cannot generate"
_OTHER_MASK = "its attention mask is not causal, a sliding window or chunks"
_OTHER_POSITIONS = "it computes with positions that do not come from position_ids"
# Config keys of features that depend on positions only after that many tokens. On transformers 4, no patch
# covers them.
_THRESHOLDS = {"floor_scale": "attention temperature"}


class ServedLengths(NamedTuple):
    """The most tokens that the model will see in one sequence, and in one step."""

    sequence: int
    step: int


class Window(NamedTuple):
    """The earlier tokens that a layer attends to."""

    size: int | None = None  # None for all of them
    is_chunked: bool = False


class PagedCheck(NamedTuple):
    """What the paged runner computes as the stock model does."""

    windows: list[Window]  # each layer's, read from its mask
    sequence: int  # the most tokens in a sequence for which that was shown


def check_paged(model: Any, positions: int | None, served: ServedLengths) -> PagedCheck:
    """Checks the model for the paged runner, at the greatest length that passes.

    A difference that appears only beyond the served lengths is harmless, so the check falls back to them.
    """
    _fill_position_buffers(model)
    model.config._attn_implementation = _IMPLEMENTATION
    longest = max(min(positions or 0, _MAX_KEYS), *served)
    thresholds = (getattr(model.config.get_text_config(), key, None) or 0 for key in _THRESHOLDS)
    shorter = {tokens - 1 for tokens in thresholds if max(served) < tokens <= longest}
    for length in (longest, *sorted(shorter, reverse=True)):
        with contextlib.suppress(UnsupportedError):
            return _check_lengths(model, ServedLengths(length, length))
    return _check_lengths(model, served)


def _check_lengths(model: Any, lengths: ServedLengths) -> PagedCheck:
    stock = _trace_stock(model, lengths.sequence)
    windows = _windows(model, stock.masks)
    if lengths.step > lengths.sequence:
        stock = _trace_stock(model, lengths.step)
    # The second pair shows that the model, left to itself, counts its positions from zero.
    pairs = (stock, max(lengths)), (_trace(model, _EmptyCache(0)), _TOKENS)
    if not all(_same_constants(trace, _trace_packed(model, length)) for trace, length in pairs):
        raise _other_positions(model)
    return PagedCheck(windows, lengths.sequence)


def check_fallback(model: Any, layers: Sequence[KVCacheSpec], served: ServedLengths) -> None:
    """Checks that the model is causal, and that the fallback runner's left padding does not affect it."""
    _fill_position_buffers(model)
    width = max(served.sequence, 2 * _TOKENS)
    padding = (width // 2 - 2) | 1  # odd, so that it is no multiple of a chunk
    past = width - padding - _TOKENS
    unpadded, padded = (_trace_padded(model, layers, past, each) for each in (0, padding))
    if not any(_hides_later_tokens(each, past) for each in unpadded):
        raise UnsupportedError(_NOT_CAUSAL)
    if len(unpadded) != len(padded) or not all(map(_equal_without_padding, unpadded, padded)):
        raise _other_positions(model)


class _Trace(NamedTuple):
    """What one forward pass computed from positions and lengths."""

    constants: ConstantRecorder
    masks: list[Tensor | None]  # by layer; None where no mask was given and attention is causal


class _EmptyCache(DynamicCache):  # type: ignore[misc]
    """A cache that reports a length but stores nothing. It refuses a state that our operators do not keep."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length
        self.updates = 0

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self._length

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self._length + _TOKENS, 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates += 1
        return keys, values

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> None:
        return None

    def get_recurrent_states_to_keep(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def update_recurrent_state(self, state: object, *args: Any, **kwargs: Any) -> None:
        if state is not STATE_IN_POOL:
            raise UnsupportedError(KEEPS_STATE)

    def get_conv_state(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(KEEPS_STATE)

    update_conv_state = get_conv_state


def _trace_stock(model: Any, length: int) -> _Trace:
    """Runs the last tokens of a sequence after a cache, as transformers' `generate` does."""
    past = max(length - _TOKENS, 0)
    return _trace(model, _EmptyCache(past), position_ids=past + torch.arange(_TOKENS)[None])


def _trace_packed(model: Any, length: int) -> _Trace:
    """Runs the same tokens as the paged runner does, with only `position_ids` to place them."""
    return _trace(model, _EmptyCache(0), position_ids=max(length - _TOKENS, 0) + torch.arange(_TOKENS)[None])


def _trace(model: Any, cache: _EmptyCache, **inputs: Tensor) -> _Trace:
    trace = _Trace(ConstantRecorder(), [])
    token_ids, reset_token = torch.full((1, _TOKENS), _TOKEN_ID), _MASKS.set(trace.masks)
    try:
        with skip_repeated_modules(model), recording_states(), trace.constants:
            model(input_ids=token_ids, use_cache=True, **inputs, **cache_argument(model, cache))
    finally:
        _MASKS.reset(reset_token)
    if cache.updates > len(trace.masks):
        raise UnsupportedError(BYPASSES_ATTENTION_INTERFACE)
    return trace


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """An attention function that records each layer's mask and computes nothing."""
    is_causal = options.get("is_causal")
    if attention_mask is None and not (
        getattr(module, "is_causal", True) if is_causal is None else is_causal
    ):
        attention_mask = torch.zeros(_TOKENS, _TOKENS)
    _MASKS.get().append(attention_mask)
    return query.new_empty((1, _TOKENS, query.shape[1], value.shape[-1])), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)


def _same_constants(first: _Trace, second: _Trace) -> bool:
    ours, theirs = first.constants.tensors, second.constants.tensors
    return (
        first.constants.slices == second.constants.slices
        and len(ours) == len(theirs)
        and all(torch.equal(a.flatten(), b.flatten()) for a, b in zip(ours, theirs, strict=True))
    )


def _windows(model: Any, masks: list[Tensor | None]) -> list[Window]:
    distinct = {id(mask): mask for mask in masks}
    windows = {key: Window() if mask is None else _window(model, mask) for key, mask in distinct.items()}
    return [windows[id(mask)] for mask in masks]


def _window(model: Any, mask: Tensor) -> Window:
    """Returns the window of a mask that is causal, sliding or chunked. Refuses any other mask."""
    if mask.is_meta:
        raise UnsupportedError("its attention mask depends on its weights or on the text")
    is_visible = mask if mask.dtype == torch.bool else mask > _MASKED_BELOW
    if mask.is_floating_point() and mask[is_visible].any():
        raise UnsupportedError("its attention mask adds a bias to the scores")
    keys = mask.shape[-1]
    queries = torch.arange(keys - _TOKENS, keys)[:, None]
    distances = queries - torch.arange(keys)
    if (is_visible & (distances < 0)).any():
        raise UnsupportedError(_NOT_CAUSAL)
    window = int(is_visible.reshape(-1, keys)[-1].sum())
    if (is_visible == ((distances >= 0) & (distances < window))).all():
        return Window(window if window < keys else None)
    # A few rows show where a chunk starts but not its size, so they only confirm the config's.
    chunk = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    if chunk and (is_visible == ((distances >= 0) & (distances <= queries % chunk))).all():
        return Window(chunk, is_chunked=True)
    raise UnsupportedError(_OTHER_MASK)


def _trace_padded(model: Any, layers: Sequence[KVCacheSpec], past: int, padding: int) -> list[Tensor]:
    """Returns the constants of a left-padded call. Without padding, the model derives its own positions."""
    cached = [torch.empty(1, each.kv_heads, padding + past, each.head_dim, device="meta") for each in layers]
    pairs = [(each.to(model.dtype), each.to(model.dtype)) for each in cached]
    mask = (torch.arange(padding + past + _TOKENS) >= padding).long()[None]
    positions = past + torch.arange(_TOKENS)[None] if padding else None
    with skip_repeated_modules(model), ConstantRecorder() as constants:
        call_model(model, "dense", torch.full((1, _TOKENS), _TOKEN_ID), positions, mask, pairs)
    return constants.tensors


def _hides_later_tokens(constant: Tensor, past: int) -> bool:
    """Returns whether `constant` is a mask under which the first new token sees itself but not the next."""
    if constant.dim() < 2 or constant.shape[-2] != _TOKENS or constant.shape[-1] < past + _TOKENS:
        return False
    itself, later = constant[..., 0, past], constant[..., 0, past + 1]
    return bool((itself != later if constant.dtype == torch.bool else later < _MASKED_BELOW).all())


def _equal_without_padding(unpadded: Tensor, padded: Tensor) -> bool:
    """Compares two constants, ignoring the padding at the start of any axis that has it."""
    if unpadded.dim() != padded.dim():
        return False
    ends = (
        slice(padded_size - size, None)
        for size, padded_size in zip(unpadded.shape, padded.shape, strict=True)
    )
    return torch.equal(unpadded, padded[tuple(ends)])


def _fill_position_buffers(model: Any) -> None:
    """Restores the `position_ids` buffer of BERT-style models, which has no values on the meta device."""
    for module in model.modules():
        if (positions := module._buffers.get("position_ids")) is not None:
            module.position_ids = torch.arange(positions.shape[-1]).expand(positions.shape)


def _other_positions(model: Any) -> UnsupportedError:
    for key, feature in _THRESHOLDS.items():
        if tokens := getattr(model.config.get_text_config(), key, None):
            return UnsupportedError(
                f"{_OTHER_POSITIONS} ({feature}, from {key} {tokens}; a --max-total-tokens of at most "
                f"{tokens}, with a --max-batch-prefill-tokens below that, avoids it)"
            )
    return UnsupportedError(_OTHER_POSITIONS)
