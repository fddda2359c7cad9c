"""Buckets: the fixed tensor shapes that steps are padded to.

Each bucket costs a compilation at warmup, so there are few. `bucket_design` chooses them, unless the operator
lists them with --prefill-buckets and --decode-buckets.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from tgi_server.config.config import Config
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError

MAX_MODEL_BUCKETS = 96  # prefill and decode buckets together
# For requests with common prefixes, a decode bucket gathers one of these shares of its list, and has room for
# one of these numbers of shared tokens.
GATHERED_SHARES, SHARED_TOKENS = (0, 1 / 4, 1 / 2, 1), (0, 512, 4096)

# The fallback runner copies its rows out of the KV cache. This limits the copy to a fraction of the cache.
_FALLBACK_POOL_DIVISOR = 2

BucketKind = Literal["prefill", "decode", "sample"]


class Bucket(Struct, frozen=True, order=True):
    """The padded size of one step.

    - prefill: `tokens` packed from any number of prompts, after `blocks` of cached context. With no
      blocks, it holds one prompt from its start, which needs no mask.
    - decode: `tokens` rows of one token each, and the `blocks` of all their contexts in one flat list. The
      first `sliced` entries of the list are the first blocks of the cache, which are read where they lie.
      The `shared` blocks with the most readers are left out of the list, and read once for all the rows.
      With `drafts`, a request may have that many more rows, which all read its one list of blocks.
    - sample: `tokens` rows through the LM head and the sampler.

    For the fallback runner, a prefill has one prompt, and `blocks` is the width of each row, including its
    new tokens.
    """

    kind: BucketKind
    tokens: int
    blocks: int = 0
    sliced: int = 0
    shared: int = 0
    drafts: int = 0  # only flat attention has such buckets

    @property
    def gathered(self) -> int:
        """The blocks that are copied out of the cache. Each further reader of a listed block takes one."""
        return self.blocks - self.sliced

    def holds(self, step: "Bucket") -> bool:
        """Returns whether a step of the same kind, and of that unpadded size, fits in this bucket."""
        return (
            self.tokens >= step.tokens
            and self.blocks >= step.blocks
            and self.gathered >= step.gathered
            and self.shared >= step.shared
            and self.drafts == step.drafts
        )

    def __str__(self) -> str:
        if self.kind == "sample":
            return f"sample {self.tokens}"
        sliced = f" ({self.sliced} sliced)" if self.sliced else ""
        shared = f" + {self.shared} shared" if self.shared else ""
        kind = "verify" if self.drafts else self.kind
        return f"{kind} {self.tokens} x {self.blocks} blocks{sliced}{shared}"


class Buckets(Struct, frozen=True, kw_only=True):
    """A plan's buckets. Each list is sorted, and its last bucket holds every step that the limits allow."""

    prefill: tuple[Bucket, ...]
    decode: tuple[Bucket, ...]
    sample: tuple[Bucket, ...]
    prompt_rows_multiple: int
    verify: tuple[Bucket, ...] = ()  # the decode buckets with `drafts`

    @property
    def all(self) -> tuple[Bucket, ...]:
        return self.prefill + self.decode + self.verify + self.sample

    @property
    def max_tokens(self) -> int:
        return max(self.prefill[-1].tokens, self.decode[-1].tokens)


def sorted_buckets(buckets: Iterable[Bucket]) -> tuple[Bucket, ...]:
    """Sorts buckets by size, with the one that gathers all of its blocks last."""
    return tuple(
        sorted(buckets, key=lambda bucket: (bucket.tokens, bucket.blocks, bucket.gathered, -bucket.shared))
    )


def decode_bucket(
    rows: int, blocks: int, limits: Limits, gathered_share: float = 0, shared_tokens: int = 0
) -> Bucket:
    """Returns a decode bucket that gathers a share of its blocks, or all where the cache is not compacted.

    It gathers a few at least, so that new blocks can wait until there are enough to move in one copy.
    """
    gathered = max(math.ceil(blocks * gathered_share), limits.compaction_blocks or blocks)
    shared = min(ceil_div(shared_tokens, limits.block_size), limits.max_blocks_per_request)
    return Bucket(
        "decode", rows, blocks, max(blocks - gathered, 0), shared if limits.compaction_blocks else 0
    )


def bucket_sizes(limit: int, multiple: int, spacing: int) -> list[int]:
    """Returns ascending multiples of `multiple` that are below `limit`, and then `limit` itself.

    A larger `spacing` gives fewer sizes. From 1 up, each size is 2**spacing times the one before. 0 gives two
    sizes in each doubling (4, 6, 8 ...), and -1 gives four (4, 5, 6, 7, 8, 10 ...).
    """
    powers = [1 << exponent for exponent in range(0, limit.bit_length(), max(spacing, 1))]
    mantissas = range(1, 2 << (1 - spacing)) if spacing < 1 else [1]
    factors = sorted({mantissa * power for mantissa in mantissas for power in powers})
    return [factor * multiple for factor in factors if factor * multiple < limit] + [limit]


def training_lengths(model: ModelSpec, device: DeviceSpec) -> list[int]:
    """Returns the padded lengths of training micro-batches. There are few where each must be compiled."""
    multiple, spacing = (16, -1) if device.attends_in_place else (128, 1)
    max_tokens = model.adapters.training_tokens
    return bucket_sizes(max_tokens, multiple, spacing) if max_tokens else []


def bucket_multiples(config: Config, limits: Limits) -> tuple[int, int]:
    """Returns the multiples that a prefill's tokens and a decode's rows are rounded up to."""
    token_multiple = config.buckets.pad_sequence_to_multiple_of or min(limits.block_size, 32)
    return token_multiple, config.buckets.batch_bucket_size or 1


def max_context_blocks(limits: Limits, rows: int) -> int:
    """Returns the most blocks that the contexts of `rows` requests can take together."""
    return min(rows * limits.max_blocks_per_request, limits.num_kv_blocks)


def largest_verify_bucket(limits: Limits, rows: int | None = None) -> Bucket:
    """Returns the verify bucket that holds every step of `rows`, of which at least half are draft tokens."""
    rows = rows or limits.max_verify_rows
    blocks = max_context_blocks(limits, min(rows // 2, limits.max_batch_size))
    return Bucket("decode", rows, blocks, drafts=limits.draft_tokens)


def max_fallback_blocks(limits: Limits) -> int:
    """Returns the most blocks that one step of the fallback runner may copy, including padding."""
    return max(
        max_context_blocks(limits, limits.max_decode_rows) // _FALLBACK_POOL_DIVISOR,
        limits.max_blocks_per_request,
    )


def replace_buckets(buckets: Buckets, replacements: Sequence[Bucket], limits: Limits) -> Buckets:
    """Replaces all but the largest prefill and decode buckets.

    `replacements` may come from a launch with other limits, so each is clamped to the largest.
    """

    def within(largest: Bucket) -> tuple[Bucket, ...]:
        fitting = {largest}
        for kind, tokens, blocks, sliced, shared, *_ in map(astuple, replacements):
            if kind == largest.kind and tokens > 0 and blocks >= (kind == "decode"):
                bucket = Bucket(kind, min(tokens, largest.tokens), min(blocks, largest.blocks))
                if kind == "decode" and limits.compaction_blocks:
                    sliced = max(min(sliced, bucket.blocks - limits.compaction_blocks), 0)
                    bucket = replace(bucket, sliced=sliced, shared=max(shared, 0))
                fitting.add(bucket)
        return sorted_buckets(fitting)

    return replace(buckets, prefill=within(buckets.prefill[-1]), decode=within(buckets.decode[-1]))


def has_manual_buckets(config: Config) -> bool:
    options = config.buckets
    return bool(options.prefill_buckets or options.decode_buckets or options.minimal_buckets)


def apply_manual_buckets(planned: Buckets, config: Config, limits: Limits) -> Buckets:
    """Applies --prefill-buckets, --decode-buckets and --minimal-buckets.

    The largest bucket of each kind always stays, because it holds every step.
    """
    if not has_manual_buckets(config):
        return planned
    options, largest_prefill = config.buckets, planned.prefill[-1]
    prefill = list(_parse_buckets(options.prefill_buckets, largest_prefill, lambda _: largest_prefill.blocks))
    decode = list(
        _parse_buckets(options.decode_buckets, planned.decode[-1], partial(max_context_blocks, limits))
    )
    keeps_planned = not options.minimal_buckets
    chosen = replace_buckets(
        planned,
        [*(prefill or planned.prefill * keeps_planned), *(decode or planned.decode * keeps_planned)],
        limits,
    )
    if (count := len(chosen.prefill + chosen.decode)) > MAX_MODEL_BUCKETS:
        raise ConfigError(
            f"--prefill-buckets and --decode-buckets make {count} buckets with the planned ones, and "
            f"{MAX_MODEL_BUCKETS} is the most: give fewer, or add --minimal-buckets."
        )
    if not keeps_planned:
        chosen = replace(chosen, verify=planned.verify[-1:])
    if keeps_planned and not decode:
        return chosen
    rows = {bucket.tokens for bucket in (*chosen.decode, planned.sample[-1])}
    return replace(chosen, sample=tuple(Bucket("sample", count) for count in sorted(rows)))


def _parse_buckets(
    entries: tuple[str, ...], largest: Bucket, default_blocks: Callable[[int], int]
) -> Iterator[Bucket]:
    """Parses entries of the form `SIZE` or `SIZExBLOCKS`."""
    for entry in entries:
        size, _, blocks = entry.partition("x")
        bucket = Bucket(largest.kind, int(size), int(blocks) if blocks else default_blocks(int(size)))
        min_blocks = bucket.tokens if bucket.kind == "decode" else 0
        if bucket.tokens > largest.tokens or not min_blocks <= bucket.blocks <= largest.blocks:
            raise ConfigError(
                f"--{largest.kind}-buckets cannot have {entry}: the limits allow sizes up to "
                f"{largest.tokens}, with {min_blocks} to {largest.blocks} blocks."
            )
        yield bucket
