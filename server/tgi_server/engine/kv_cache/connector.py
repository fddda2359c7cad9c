"""A prompt's cache blocks, passed from the replica that read it to the one that answers it.

The first keeps them when its request ends, until that is cancelled. The second admits the request as any
other, and leaves it out of its steps while they arrive. What does not arrive, it computes.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec.structs import replace

from tgi_server.engine.guide import GrammarMatcher
from tgi_server.engine.plugin import Plugin
from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.sequence import Sequence
from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import ExportRequest, Request, Status


class Blocks(Protocol):
    piece: int  # the most that one call takes
    layout: str  # equal where the bytes mean the same

    def read(self, blocks: list[int]) -> list[bytes]: ...

    def write(self, blocks: list[int], parts: tuple[bytes, ...]) -> None: ...


class Handover(Plugin):
    fetch: Callable[["Import"], None]  # starts one, on another thread

    def __init__(self, scheduler: Scheduler, blocks: Blocks) -> None:
        self.blocks = blocks
        self.imports: set[Import] = set()
        self.imported = self.recomputed = 0
        self._pool = scheduler.pool
        self._kept: dict[int, list[int]] = {}
        scheduler.make_sequence = self._make_sequence

    def keep(self, request_id: int, blocks: list[int]) -> None:
        self._pool.share(blocks)
        self._kept[request_id] = list(blocks)

    def read(self, wanted: ExportRequest, first: int) -> list[bytes]:
        if wanted.layout != self.blocks.layout or wanted.request_id not in self._kept:
            raise GenerationError("the blocks are gone, or are of another layout")
        return self.blocks.read(self._kept[wanted.request_id][first : wanted.end_block][: self.blocks.piece])

    def held_ids(self) -> Iterable[int]:
        return self._kept

    def cancel(self, request_id: int) -> None:
        self._pool.release(self._kept.pop(request_id, []))

    def waits_for_others(self) -> bool:
        return bool(self._kept or self.imports)

    def report(self, status: Status) -> Status:
        return replace(status, imported_blocks=self.imported, recomputed_blocks=self.recomputed)

    def _make_sequence(self, request: Request, block_size: int, guide: GrammarMatcher | None) -> Sequence:
        if request.keeps_blocks or request.source is not None:
            return (_Giver if request.keeps_blocks else _Taker)(self, request, block_size, guide)
        return Sequence(request, block_size, guide)


class _Party(Sequence):
    def __init__(
        self, handover: Handover, request: Request, block_size: int, guide: GrammarMatcher | None
    ) -> None:
        super().__init__(request, block_size, guide)
        self._handover = handover


class _Giver(_Party):
    """It ends with its first token."""

    def append(self, token_id: int) -> None:
        super().append(token_id)
        self._handover.keep(self.request.id, self.blocks)


class _Taker(_Party):
    arriving: "Import | None" = None

    @property
    def outstanding(self) -> int:
        return 0 if self.arriving else super().outstanding

    def start(self, slot: int, blocks: list[int], reused_blocks: int) -> None:
        super().start(slot, blocks, reused_blocks)
        self.arriving, handover = None, self._handover
        end = ceil_div(len(self.token_ids) - 1, self._block_size)
        if self.has_output:  # it was preempted, and the other replica has let go
            handover.recomputed += end - reused_blocks
        elif end > reused_blocks:
            self.arriving = Import(handover, self, reused_blocks, end)
            handover.imports.add(self.arriving)
            handover.fetch(self.arriving)

    def skip_to(self, block: int) -> None:
        self.scheduled = min(block * self._block_size, len(self.token_ids) - 1)


class Import:
    def __init__(self, handover: Handover, sequence: _Taker, first: int, end: int) -> None:
        assert sequence.request.source is not None
        self.address = sequence.request.source.address
        self.wanted = ExportRequest(
            request_id=sequence.request.source.request_id,
            first_block=first,
            end_block=end,
            layout=handover.blocks.layout,
        )
        self._handover = handover
        self._sequence = sequence
        self._next = first

    @property
    def is_wanted(self) -> bool:
        """A sequence that was cancelled or preempted has no blocks, or others."""
        return self._sequence.arriving is self and bool(self._sequence.blocks)

    def write(self, parts: tuple[bytes, ...]) -> None:
        if self.is_wanted:
            handover = self._handover
            blocks = self._sequence.blocks[self._next : self.wanted.end_block][: handover.blocks.piece]
            handover.blocks.write(blocks, parts)
            handover.imported += len(blocks)
            self._next += len(blocks)

    def finish(self) -> None:
        self._handover.imports.discard(self)
        if self.is_wanted:
            self._handover.recomputed += self.wanted.end_block - self._next
            self._sequence.skip_to(self._next)
            self._sequence.arriving = None
