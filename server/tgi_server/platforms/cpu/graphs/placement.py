"""Gives each value a place, which a later value takes over once nothing reads it any more."""

from collections import defaultdict
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from tgi_server.platforms.cpu.graphs.program import Arithmetic, Program, Span

_LINE_FLOATS = 16


class Space(IntEnum):
    """As in kernels/replay.cpp."""

    FRAME = 0  # one for each token
    SCRATCH = 1  # one for each thread: what lives only between two kernels never leaves its cache
    CONSTANTS = 2


class Placement(NamedTuple):
    places: dict[int, tuple[Space, int]]  # by value
    sizes: dict[Space, int]

    def of(self, span: Span) -> tuple[Space, int]:
        space, offset = self.places[span.value]
        return space, offset + span.start


def place(program: Program) -> Placement:
    mentions = [
        [feed.span for feed in program.feeds],
        *((*node.reads, *node.writes) for node in program.nodes),
        [program.result],
    ]
    is_kernel = [True, *(not isinstance(node, Arithmetic) for node in program.nodes), True]
    kernels_before = list(accumulate(is_kernel, initial=0))
    last = {span.value: time for time, spans in enumerate(mentions) for span in spans}

    placement = Placement({}, dict.fromkeys(Space, 0))
    free: dict[tuple[Space, int], list[int]] = defaultdict(list)
    for time, spans in enumerate(mentions):
        sizes = {span.value: -(-program.sizes[span.value] // _LINE_FLOATS) * _LINE_FLOATS for span in spans}
        for value, size in sizes.items():
            if value in placement.places:
                continue
            meets_kernel = kernels_before[last[value] + 1] > kernels_before[time]
            space = Space.FRAME if meets_kernel else Space.SCRATCH
            space = Space.CONSTANTS if value in program.constants else space
            if not free[space, size]:
                free[space, size].append(placement.sizes[space])
                placement.sizes[space] += size
            placement.places[value] = space, free[space, size].pop()
        for value, size in sizes.items():
            if last[value] == time and value not in program.constants:
                space, offset = placement.places[value]
                free[space, size].append(offset)
    # An odd number of cache lines, or the rows of a tile would compete for one set of the cache.
    placement.sizes[Space.FRAME] |= _LINE_FLOATS
    return placement
