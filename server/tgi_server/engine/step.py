"""The scheduler's output and the workers' results: plain, serialisable records that hold no tensor."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.planner.buckets import Bucket
from tgi_server.protocol.messages import Sampling, ScoredToken
from tgi_server.protocol.pooling import Pooling, PoolingTask

# Stands for the token that an earlier step, still in flight, samples for the same slot.
PLACEHOLDER = -1
NO_LORA_SLOT = -1
NO_STATE = -1  # as a chunk's source, the recurrent state before the first token
NULL_BLOCK = -1  # in a block table, stands for a block that a sliding window has passed
DISK_POLL_SECONDS = 0.002  # the pause after a training unit of the kind "wait"

# The ids of a request's KV blocks in token order, with one table for each layer group.
BlockIds = tuple[tuple[int, ...], ...]


class History(Struct, frozen=True):
    """The tokens from which a slot's penalty counts are initialised."""

    prompt_ids: tuple[int, ...]
    generated_ids: tuple[int, ...]


class ImagePart(Struct, frozen=True):
    """The part of an image that falls within one chunk."""

    data: bytes  # the image's file
    first: int  # the index, among the image's tokens, of the first one in the chunk
    offsets: tuple[int, ...]  # where those tokens lie in the chunk
    tenant: str


class ImageGrid(Struct, frozen=True):
    """An image whose tokens have positions in height and in width (M-RoPE)."""

    start: int  # the index of its first token in the request
    rows: int
    columns: int


class Chunk(Struct, frozen=True, kw_only=True, gc=False):
    """One request's tokens in a step: a piece of its prompt, its next token, or one draft token."""

    request_id: int
    slot: int  # the request's row in the state that stays on the device between steps
    start: int  # the number of its tokens that are already in the cache
    token_ids: tuple[int, ...]
    block_tables: BlockIds  # these cover its tokens up to the end of this chunk
    sampling: Sampling | None = None  # set when a new token is sampled after the chunk
    top_n_tokens: int = 0
    score_ids: tuple[int, ...] = ()  # prompt tokens whose log-probabilities are wanted
    score_start: int = 0  # the position of the first of them
    history: History | None = None
    lora_slot: int = NO_LORA_SLOT
    token_mask: bytes | None = None  # one bit for each token that may be sampled; None allows all
    images: tuple[ImagePart, ...] = ()
    grids: tuple[ImageGrid, ...] = ()  # all the request's, since each shifts the positions after it
    is_draft: bool = False  # it follows its request's chunk, or that one's earlier draft tokens
    # For a draft head, whose tokens are one position ahead: the target's blocks, which hold the features.
    # With no blocks, it reads the feature that its last step predicted.
    feature_blocks: tuple[int, ...] | None = None
    state_source: int = NO_STATE  # the entry of the recurrent states that it reads
    state_target: int = NO_STATE  # and the one that it writes

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def sampled_position(self) -> int:
        """The position, in the request, of the token that is sampled after the chunk."""
        return self.end + (self.feature_blocks is not None)


def join_drafts(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Returns one chunk for each request, with its draft tokens, so that attention reads its context once."""
    joined: list[Chunk] = []
    for chunk in chunks:
        if chunk.is_draft:
            token_ids = joined[-1].token_ids + chunk.token_ids
            joined[-1] = replace(joined[-1], token_ids=token_ids, block_tables=chunk.block_tables)
        else:
            joined.append(chunk)
    return joined


class Step(Struct, frozen=True, kw_only=True):
    """One forward pass, padded to a bucket. vLLM calls this record the `SchedulerOutput`."""

    bucket: Bucket
    chunks: tuple[Chunk, ...]
    sample_rows: int  # the padded number of rows to sample; 0 when no chunk samples
    unpadded: Bucket | None = None  # the bucket that would hold the chunks exactly; None in warmup
    score_rows: int = 0  # the padded number of prompt tokens that are scored at a time
    decode_rows: int = 0  # in a prefill step, the last chunks that are not of prompts
    # Set when a token mask or a watermark depends on a token that is still in flight. The forward pass
    # starts at once, and sampling waits for `Executor.sample`.
    defers_sampling: bool = False
    shares_training_pass: bool = False  # a fine-tuning micro-batch goes through the layers with the chunks
    draft_count: int = 0  # the draft tokens that were asked for, for each request
    is_for_draft_model: bool = False

    @property
    def padding_tokens(self) -> int:
        return self.bucket.tokens - sum(len(chunk.token_ids) for chunk in self.chunks)

    def first_rows(self) -> list[int]:
        """Returns where each chunk's tokens begin among the step's packed tokens."""
        return list(accumulate((len(chunk.token_ids) for chunk in self.chunks), initial=0))[:-1]


class StepBudget(NamedTuple):
    """The most that the scheduler puts in one step, and the most steps that it keeps in flight."""

    requests: int
    prefill_tokens: int
    steps_in_flight: int


class ChunkResult(Struct, frozen=True, kw_only=True, gc=False):
    token: ScoredToken | None = None
    prompt_scores: tuple[ScoredToken, ...] = ()
    error: str | None = None


class BlockCopies(Struct, frozen=True):
    """Copies between the device and the host tier, in one direction."""

    to_host: bool
    # Pairs of a device block and a host block: for each layer group, and then for any recurrent states.
    blocks: tuple[tuple[tuple[int, int], ...], ...]


class PoolingStep(Struct, frozen=True):
    """One pass of a pooling model, on `rows` rows that are padded to `length` tokens."""

    task: PoolingTask
    rows: int
    length: int
    inputs: list[tuple[tuple[int, ...], Pooling]]  # each with its token ids


class PoolingResult(Struct, frozen=True):
    values: list[bytes | None]  # each input's, or None if it is not finite
    seconds: float  # that the device took


class TrainingUnit(Struct, frozen=True):
    """The work of a fine-tuning job between two chances to serve. Equal units run the same compiled code."""

    # "forward" and "backward" run one layer, and "head" computes the loss of some rows. "shared" is what
    # remains of a forward pass that a prefill step has run. "wait" checks if a checkpoint has been written.
    kind: Literal["start", "forward", "shared", "head", "backward", "update", "save", "wait"]
    tokens: int = 0  # the padded length of the micro-batch
    index: int = 0  # of the layer, or of the head's first row
    has_gradients: bool = False
