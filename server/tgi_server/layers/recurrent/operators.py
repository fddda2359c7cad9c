"""The arithmetic of recurrent layers, in float32 and on static shapes.

A scan keeps a matrix S for each head. For each token, S becomes decay * S + key^T * written, and the output
is query * S. Mamba writes the token's value. The delta rule writes `beta` times the difference between the
value and what S already holds for the key. The decay is one number for a head, or one for each row of S.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tgi_server.layers.recurrent.metadata import StateMetadata


class ScanInputs(NamedTuple):
    query: Tensor  # [tokens, heads or 1, key_dim], like the next
    key: Tensor
    value: Tensor  # [tokens, heads, value_dim]
    log_decay: Tensor  # [tokens, heads, 1 or key_dim]
    beta: Tensor | None  # [tokens, heads, 1]; only the delta rule has it


class Recurrence(Protocol):
    """What a layer's recurrent functions are given in the place of a cache."""

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Applies a causal convolution of [channels, taps] to each channel of [tokens, channels]."""

    def scan(self, inputs: ScanInputs) -> Tensor:
        """Returns the outputs as [tokens, heads, value_dim]."""


class PooledRecurrence:
    """One call of a layer. Each operator takes the layer's next pool of states, and updates it in place."""

    def __init__(self, pools: Sequence[Tensor], metadata: StateMetadata) -> None:
        self._pools = list(pools)
        self._metadata = metadata

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        pool, metadata, history = self._pools.pop(0), self._metadata, weight.shape[1] - 1
        rows = torch.cat([pool.index_select(0, metadata["sources"]).flatten(0, 1), inputs])
        kept = rows.index_select(0, metadata[f"kept_{history}"]).unflatten(0, (-1, history))
        pool.index_copy_(0, metadata["targets"].long(), kept)
        taps = rows.index_select(0, metadata[f"taps_{history}"]).unflatten(0, (history + 1, -1))
        return (taps * weight.t()[:, None]).sum(0)

    def scan(self, inputs: ScanInputs) -> Tensor:
        pool, metadata = self._pools.pop(0), self._metadata
        if "tile_tokens" in metadata:
            output, states = _scan_tiles(inputs, pool, metadata)
        else:
            output, states = _scan_one_token(inputs, pool.index_select(0, metadata["sources"]))
        pool.index_copy_(0, metadata["targets"].long(), states)
        return output


def _scan_one_token(inputs: ScanInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    """Advances each row's state, of which it is given a copy, and reads that copy only twice."""
    query, key, written, log_decay, beta = inputs
    decay = log_decay.exp()
    if beta is None:
        earlier = ((query * decay)[:, :, None] @ states).squeeze(2)
    else:
        earlier, held = (torch.stack([query * decay, key * decay], 2) @ states).unbind(2)
        written = beta * (written - held)
    output = earlier + (query * key).sum(-1, keepdim=True) * written
    return output, states.mul_(decay[..., None]).addcmul_(key[..., None], written[:, :, None])


def _scan_tiles(inputs: ScanInputs, pool: Tensor, metadata: StateMetadata) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each chunk's last state."""
    tiles = len(metadata["tile_sources"])

    def tiled(values: Tensor) -> Tensor:
        """Returns [tiles, heads, length, width]. A token of zeros fills the gaps, and changes no state."""
        filled = torch.cat([values, torch.zeros_like(values[:1])]).index_select(0, metadata["tile_tokens"])
        return filled.unflatten(0, (tiles, -1)).transpose(1, 2)

    query, key, written, log_decay = (tiled(each) for each in inputs[:4])
    order = torch.arange(key.shape[2], device=key.device)
    is_earlier = (order[:, None] >= order).float()
    total = is_earlier @ log_decay  # from the start of the tile
    held_keys = None
    if inputs.beta is not None:
        # What a token writes depends on what those before it wrote, which is a triangular system.
        scaled_keys = (beta := tiled(inputs.beta)) * key
        inverse = _inverse_of_unit_triangle(_decayed_products(scaled_keys, key, total, is_earlier), order)
        written, held_keys = inverse @ (beta * written), inverse @ (scaled_keys * total.exp())
    scores = None
    if held_keys is not None or log_decay.shape[3] == 1:
        within = (scores := _decayed_products(query, key, total, is_earlier)) @ written
    else:
        within = _scan_each_tile(query, key, written, log_decay.exp())
    queries = query * total.exp()
    if scores is not None and held_keys is not None:
        queries = queries - scores @ held_keys
    keys = (key * (total[:, :, -1:] - total).exp()).transpose(2, 3)
    tile_decays = total[:, :, -1, :, None].exp()
    initial, is_first = pool.index_select(0, metadata["tile_sources"]), metadata["is_first_tile"] > 0
    state, outputs, states = initial[0], [], []
    for tile in range(tiles):
        state = torch.where(is_first[tile : tile + 1], initial[tile], state)
        values = written[tile] if held_keys is None else written[tile] - held_keys[tile] @ state
        outputs.append(queries[tile] @ state)
        states.append(state := state * tile_decays[tile] + keys[tile] @ values)
    output = (
        (torch.stack(outputs) + within)
        .transpose(1, 2)
        .flatten(0, 1)
        .index_select(0, metadata["token_places"])
    )
    return output, torch.stack(states).index_select(0, metadata["last_tiles"])


def _decayed_products(rows: Tensor, key: Tensor, total: Tensor, is_earlier: Tensor) -> Tensor:
    """Returns the product of each token's row with each key up to its own, decayed over the tokens between.

    The decays are taken as differences, since a key's own factor, exp(-total), could overflow.
    """
    if total.shape[3] == 1:
        return rows @ key.transpose(2, 3) * ((total - total.transpose(2, 3)) * is_earlier).exp() * is_earlier
    columns = [
        (rows * key[:, :, at, None] * (total - total[:, :, at, None]).clamp(max=0).exp()).sum(-1)
        for at in range(key.shape[2])
    ]
    return torch.stack(columns, -1) * is_earlier


def _scan_each_tile(query: Tensor, key: Tensor, written: Tensor, decay: Tensor) -> Tensor:
    """Returns the outputs that each tile would give from a state of zeros, one token after another.

    Mamba 1 has thousands of heads with tiny states, which cost less than the products of pairs of tokens.
    """
    state, outputs = torch.zeros_like(decay[:, :, 0, :, None]), []
    for at in range(key.shape[2]):
        state = state * decay[:, :, at, :, None] + key[:, :, at, :, None] * written[:, :, at, None]
        outputs.append((query[:, :, at, :, None] * state).sum(2))
    return torch.stack(outputs, 2)


def _inverse_of_unit_triangle(matrix: Tensor, order: Tensor) -> Tensor:
    """Inverts the identity plus the part of `matrix` below its diagonal, with only matrix products.

    It joins the inverses of blocks of twice the size in each round. A power series would need as few
    products, but its terms overflow when the keys are alike.
    """
    inverse, size = (order[:, None] == order).float(), 1
    while size < len(order):
        block = (order.float() / size).floor()
        pair = (block / 2).floor()
        is_corner = (pair[:, None] == pair) & (block[:, None] > block)
        inverse, size = inverse - inverse @ (matrix * is_corner.float()) @ inverse, 2 * size
    return inverse
