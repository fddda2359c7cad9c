"""What the host adds to a row's logits: its biases, its watermark and its grammar's mask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.messages import MAX_BIASED_TOKENS, Sampling
from tgi_server.worker.sampling.stages import WORD_BITS

# TGI's, after Kirchenbauer et al. (2023), so that the same detectors find the mark.
_HASH_KEY = 15485863


class Watermark(NamedTuple):
    gamma: float = 0.5
    delta: float = 2.0

    def favoured(self, previous_id: int, vocab_size: int) -> bytes:
        """One bit for each token. It is drawn on the host, so that every device gives the same."""
        generator = torch.Generator().manual_seed(_HASH_KEY * previous_id)
        with torch.inference_mode(False):  # which marks the device's part of a step
            order = torch.randperm(vocab_size, generator=generator).numpy()
        flags = np.zeros(vocab_size, np.bool_)
        flags[order[: int(self.gamma * vocab_size)]] = True
        return np.packbits(flags, bitorder="little").tobytes()


def bit_rows(masks: Sequence[bytes | None], rows: int, vocab_size: int, *, invert: bool) -> NDArray[np.int32]:
    """[rows, words], 32 times smaller to upload than logits. A row with no mask has no bit set."""
    table = np.zeros((rows, ceil_div(vocab_size, WORD_BITS) * WORD_BITS // 8), np.uint8)
    for row, mask in zip(table, masks, strict=False):
        if mask is not None:
            row[: len(mask)] = np.frombuffer(mask, np.uint8)[: len(row)]
            if invert:
                np.invert(row, out=row)
    return table.view(np.int32)


def bias_rows(samplings: Sequence[Sampling], rows: int) -> NDArray[np.float32]:
    """[2, rows, MAX_BIASED_TOKENS]: ids, then biases. Padding adds zero to token 0."""
    table = np.zeros((2, rows, MAX_BIASED_TOKENS), np.float32)
    for row, sampling in enumerate(samplings):
        table[:, row, : len(sampling.bias_ids)] = sampling.bias_ids, sampling.biases
    return table
