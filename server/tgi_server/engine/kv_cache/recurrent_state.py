"""A request's entries in the pool of recurrent states, and the states that it saves for the prefix cache.

A state cannot be cut back to an earlier token, so a prefix is a hit only where a state was saved. To save
one, a request ends a chunk there, and writes its later chunks to another entry. Nothing is copied.
"""

from collections.abc import Callable, Iterable

from tgi_server.engine.kv_cache.block_pool import BlockPool
from tgi_server.engine.step import NO_STATE


class RecurrentState:
    """Steps run in the order in which they are scheduled, so an entry is free once its last reader is."""

    def __init__(self, pool: BlockPool, source: int, save_points: Iterable[int]) -> None:
        """`source` is `NO_STATE`, or a saved state whose reference passes to this object.

        `save_points` are numbers of tokens.
        """
        self._pool = pool
        self._source = source
        self._target = pool.allocate()
        self._save_points = sorted(save_points)
        self._unrecorded: dict[int, int] = {}  # by save point, the entries that steps in flight are writing

    def tokens_until_save(self, start: int) -> int | None:
        return next((point - start for point in self._save_points if point > start), None)

    def next_chunk(self, end: int) -> tuple[int, int]:
        """Returns the entries that the chunk up to `end` reads and writes."""
        source, target = self._source, self._target
        if source != target:
            self._pool.free(self._held_source())
        self._source = target
        if end in self._save_points and self._pool.num_free:
            self._pool.share([target])
            self._unrecorded[end], self._target = target, self._pool.allocate()
        return source, target

    def record(self, end: int, prefix_hash: Callable[[], bytes]) -> None:
        """Offers the state after `end` tokens to the prefix cache, if it was saved."""
        if (entry := self._unrecorded.pop(end, None)) is not None:
            self._pool.cache(entry, prefix_hash())
            self._pool.free([entry])

    def free(self) -> None:
        self._pool.free([*{*self._held_source(), self._target}, *self._unrecorded.values()])

    def _held_source(self) -> list[int]:
        return [] if self._source == NO_STATE else [self._source]
