"""Multimodal RoPE (M-RoPE), in which a token has a position in time, in height and in width."""

import numpy as np
from numpy.typing import NDArray

from tgi_server.engine.step import Step

AXES = ("time", "height", "width")


def grid_positions(step: Step, positions: NDArray[np.int32]) -> NDArray[np.int32]:
    """Returns [axes, tokens], given each token's index in its request.

    A text token has one position on all the axes. An image's tokens share the next one in time, and add their
    row and their column to it. The text then goes on after the image's longer side.
    """
    result = np.tile(positions, (len(AXES), 1))
    for chunk, first_row in zip(step.chunks, step.first_rows(), strict=True):
        for grid in chunk.grids:
            rows, size = slice(first_row, first_row + len(chunk.token_ids)), grid.rows * grid.columns
            index = positions[rows] - grid.start
            within = np.stack([np.zeros_like(index), *np.divmod(index, grid.columns)]) - index
            after = max(grid.rows, grid.columns) - size
            result[:, rows] += np.where(index < 0, 0, np.where(index < size, within, after))
    return result
