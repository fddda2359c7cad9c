"""Changes to single tokens' logits, which the host works out: biases, the watermark and grammar masks."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.messages import MAX_BIASED_TOKENS, Sampling

_WORD_BITS = 32
# This is TGI's key, after Kirchenbauer et al. (2023), so that the same detectors find the watermark.
_WATERMARK_KEY = 15485863


def watermark_mask(previous_id: int, vocab_size: int, gamma: float) -> bytes:
    """Returns one bit for each token of the green list. It is drawn on the host, so all devices agree."""
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous_id)
    with torch.inference_mode(False):  # inference mode marks the device's part of a step
        order = torch.randperm(vocab_size, generator=generator).numpy()
    flags = np.zeros(vocab_size, np.bool_)
    flags[order[: int(gamma * vocab_size)]] = True
    return np.packbits(flags, bitorder="little").tobytes()


def pack_masks(
    masks: Sequence[bytes | None], rows: int, vocab_size: int, *, invert: bool
) -> NDArray[np.int32]:
    """Returns [rows, words] with one bit for each token. A row without a mask has no bit set."""
    table = np.zeros((rows, ceil_div(vocab_size, _WORD_BITS) * _WORD_BITS // 8), np.uint8)
    for row, mask in zip(table, masks, strict=False):
        if mask is not None:
            row[: len(mask)] = np.frombuffer(mask, np.uint8)[: len(row)]
            if invert:
                np.invert(row, out=row)
    return table.view(np.int32)


def shift_masked(logits: Tensor, words: Tensor, amount: Tensor) -> Tensor:
    """Adds `amount` to the logits of the tokens whose bits are set."""
    places = torch.arange(_WORD_BITS, dtype=words.dtype, device=words.device)
    flags = torch.bitwise_right_shift(words[..., None], places).bitwise_and(1).flatten(1)
    return torch.where(flags[:, : logits.shape[1]] > 0, logits + amount, logits)


def pack_biases(samplings: Sequence[Sampling], rows: int) -> NDArray[np.float32]:
    """Returns token ids and their biases, as [2, rows, MAX_BIASED_TOKENS]. Padding adds 0 to token 0."""
    table = np.zeros((2, rows, MAX_BIASED_TOKENS), np.float32)
    for row, sampling in enumerate(samplings):
        table[:, row, : len(sampling.bias_ids)] = sampling.bias_ids, sampling.biases
    return table


def add_biases(logits: Tensor, table: Tensor) -> Tensor:
    token_ids, biases = table.unbind()
    return logits.scatter_add(1, token_ids.long(), biases)
