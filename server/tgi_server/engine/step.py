"""The plain, serialisable records between the scheduler and whatever runs the model."""

from typing import Any, Protocol

from msgspec import Struct

from tgi_server.planner.buckets import Bucket
from tgi_server.protocol.messages import Sampling, ScoredToken

# Stands for the token that an earlier step, still in flight, samples for the same slot.
PENDING = -1


class History(Struct, frozen=True):
    """What a slot's penalty counts start from."""

    prompt_ids: tuple[int, ...]
    generated_ids: tuple[int, ...]


class ImagePart(Struct, frozen=True):
    """Of an image, the tokens from its `first` on, which lie at these offsets in a chunk."""

    data: bytes
    first: int
    offsets: tuple[int, ...]


class Chunk(Struct, frozen=True, kw_only=True, gc=False):
    """One request's part of a step."""

    request_id: int
    slot: int  # its row in the state that stays on the device between steps
    start: int  # tokens already in the cache
    token_ids: tuple[int, ...]
    block_ids: tuple[int, ...]  # from its first token to the last of this chunk
    sampling: Sampling | None = None  # set when the chunk ends in a new token
    top_n_tokens: int = 0
    score_ids: tuple[int, ...] = ()  # prompt tokens to score, from position `score_start` on
    score_start: int = 0
    history: History | None = None
    adapter: str = ""
    allowed: bytes | None = None  # one bit for each token that may be sampled; None allows all
    images: tuple[ImagePart, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Step(Struct, frozen=True, kw_only=True):
    bucket: Bucket
    chunks: tuple[Chunk, ...]
    sample_rows: int  # padded; 0 when no chunk samples
    score_rows: int = 0  # padded; prompt tokens are scored this many at a time

    @property
    def padding_tokens(self) -> int:
        return self.bucket.tokens - sum(len(chunk.token_ids) for chunk in self.chunks)


class ChunkResult(Struct, frozen=True, kw_only=True, gc=False):
    token: ScoredToken | None = None
    prompt_scores: tuple[ScoredToken, ...] = ()
    error: str | None = None


class Runner(Protocol):
    """Steps run, and are collected, in the order of their submission."""

    def submit(self, step: Step) -> Any:
        """Starts a step, and returns a ticket for it."""

    def collect(self, ticket: Any) -> list[ChunkResult]:
        """Waits for a step: one result for each of its chunks."""

    def warm(self, shape: Bucket) -> None:
        """Runs a shape on padding alone, which touches no request's state."""

    def compilations(self) -> int:
        """How often the device's compiler has run so far."""

    def cpu_fallbacks(self) -> int:
        """How many operators the device has handed back to the host so far."""


class RunnerWrapper:
    """A runner around another, for a feature to add to."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def submit(self, step: Step) -> Any:
        return self._runner.submit(step)

    def collect(self, ticket: Any) -> list[ChunkResult]:
        return self._runner.collect(ticket)

    def warm(self, shape: Bucket) -> None:
        self._runner.warm(shape)

    def compilations(self) -> int:
        return self._runner.compilations()

    def cpu_fallbacks(self) -> int:
        return self._runner.cpu_fallbacks()
