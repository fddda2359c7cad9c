"""The token limits: those that the operator set, and defaults derived from them and from the model."""

from msgspec import Struct

from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.planner.specs import DeviceSpec, KVCacheSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError

# The default context where the model's own does not apply.
SHORT_CONTEXT = 4096
_DEFAULT_MAX_BATCH_SIZE = 256
# Draft tokens fill a decode step up to this many rows. Beyond that, a row costs about what it gains.
_MAX_VERIFY_ROWS = 64
_NEW_TOKENS_AFTER_LONG_INPUT = 1024
# A sliding window's pool is sized for requests whose mean length is the longest request's divided by this.
_LONGEST_OVER_MEAN = 32
# One copy compacts this many tokens' blocks, and the free places for it add at most 1/32 to the cache.
_COMPACTION_TOKENS, _COMPACTION_DIVISOR = 1024, 32
# By default, recurrent states take at most half of the free memory, and a third of them are saved prefixes.
_STATE_MEMORY_DIVISOR, _SAVED_STATE_DIVISOR, _MIN_SAVED_STATES = 2, 3, 4


class Limits(Struct, frozen=True, kw_only=True):
    """The resolved limits of one replica. Each `max_*` field is the value of the flag of that name."""

    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_batch_size: int
    block_size: int
    num_kv_blocks: int  # the KV cache blocks that requests can use
    draft_tokens: int = 0  # the most that one request may have in a step
    frees_window_blocks: bool = False  # a request gives back the blocks that its sliding windows have left
    compaction_blocks: int = 0  # that one copy moves to the start of the cache; 0 if decode slices nothing
    num_states: int = 0  # recurrent states, of running requests and of saved prefixes

    @property
    def max_decode_rows(self) -> int:
        """The most rows that a decode step can have, including draft tokens."""
        return max(self.max_batch_size, self.max_verify_rows)

    @property
    def max_verify_rows(self) -> int:
        """The most rows of a decode step that has draft tokens."""
        rows = min(self.max_batch_size * (1 + self.draft_tokens), _MAX_VERIFY_ROWS, self.num_kv_blocks)
        return rows if self.draft_tokens else 0

    @property
    def max_blocks_per_request(self) -> int:
        # A request's last token is sampled but never fed back, so it needs no slot in the cache.
        return ceil_div(self.max_total_tokens - 1, self.block_size)

    def visible_blocks(self, group: KVCacheSpec) -> int:
        """Returns the most blocks that one token attends to in a layer group."""
        if group.window is None:
            return self.max_blocks_per_request
        return min(ceil_div(group.window - 1, self.block_size) + 1, self.max_blocks_per_request)

    def request_blocks(self, group: KVCacheSpec) -> int:
        """Returns the most blocks of a layer group that a request holds while it decodes."""
        longest = self.max_blocks_per_request
        return min(self.visible_blocks(group) + 1, longest) if self.frees_window_blocks else longest

    def pool_blocks(self, group: KVCacheSpec) -> int:
        """Returns the blocks that requests can use in a layer group. A sliding window may need fewer."""
        if (request := self.request_blocks(group)) == self.max_blocks_per_request:
            return self.num_kv_blocks
        chunks = 2 * ceil_div(self.max_batch_prefill_tokens, self.block_size)  # one runs, and one is queued
        typical = ceil_div(self.num_kv_blocks * request * _LONGEST_OVER_MEAN, self.max_blocks_per_request)
        full_batch = self.max_decode_rows * (request + 1) + chunks
        return min(max(min(typical, full_batch), request + chunks), self.num_kv_blocks)

    def cache_blocks(self, group: KVCacheSpec) -> int:
        """Returns the blocks of a layer's cache: its pool, one for padding, and the room for compaction."""
        return self.pool_blocks(group) + 1 + self.compaction_blocks

    def row_width(self, blocks: int) -> int:
        """Returns the tokens in a fallback runner's row. The cap keeps it within the model's positions."""
        return min(blocks * self.block_size, self.max_total_tokens - 1)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def requested_context(config: Config, model: ModelSpec) -> int:
    """Returns --max-total-tokens, or its default, before the memory is taken into account."""
    positions = model.max_positions
    max_total, max_input = config.scheduler.max_total_tokens, config.scheduler.max_input_tokens
    if positions is not None and (max_total or 0) > positions:
        raise ConfigError(
            f"--max-total-tokens is {max_total}, but the model has {positions} positions: "
            f"set it to {positions} or less."
        )
    if positions is not None and (max_input or 0) >= positions:
        raise ConfigError(
            f"--max-input-tokens is {max_input}, but the model has {positions} positions "
            f"for prompt and answer: set it to {positions - 1} or less."
        )
    if max_total is not None:
        return max_total
    if model.long_context is not None and not _has_token_limit(config):
        return model.long_context
    context = SHORT_CONTEXT
    if max_input is not None and max_input >= context:
        context = max_input + _NEW_TOKENS_AFTER_LONG_INPUT
    return min(context, positions or context)


def _has_token_limit(config: Config) -> bool:
    given = config.scheduler
    return bool(
        given.max_total_tokens
        or given.max_input_tokens
        or given.max_batch_prefill_tokens
        or given.max_batch_total_tokens
    )


def requested_batch_size(config: Config) -> int:
    return config.scheduler.max_batch_size or min(
        config.server.max_concurrent_requests, _DEFAULT_MAX_BATCH_SIZE
    )


def min_cache_tokens(config: Config) -> int:
    """Returns the smallest KV cache, in tokens, that satisfies the limits that the operator has set."""
    return max(2, config.scheduler.max_total_tokens or 0, (config.scheduler.max_input_tokens or 0) + 1)


def derive_limits(config: Config, model: ModelSpec, device: DeviceSpec, cache_tokens: int) -> Limits:
    """Returns the limits for a KV cache of `cache_tokens`, which must be at least `min_cache_tokens`."""
    block_size = config.cache.block_size or device.default_block_size
    total = min(requested_context(config, model), cache_tokens)
    # The cache is rounded down to whole blocks, unless the longest request would then not fit.
    num_kv_blocks = max(cache_tokens // block_size, ceil_div(total - 1, block_size))
    batch_size = min(requested_batch_size(config), num_kv_blocks)
    batch_size, num_states = (
        _with_states(config, model, device, batch_size) if model.states else (batch_size, 0)
    )
    prefill = config.scheduler.max_batch_prefill_tokens or device.default_prefill_tokens
    if model.runner == "optimum-habana":
        if config.scheduler.max_batch_prefill_tokens is not None and prefill < total - 1:
            raise ConfigError(
                "--max-batch-prefill-tokens cannot be honoured: optimum-habana's models read a prompt in one "
                f"step. Remove it, or lower --max-total-tokens to {prefill + 1}."
            )
        prefill = total - 1
    layout = ParallelLayout.of(config)
    # A pipeline's steps take turns, and each would move the last one's blocks away.
    compacts = not (device.attends_in_place or model.uses_fallback or layout.pipeline > 1)
    copied = min(ceil_div(_COMPACTION_TOKENS, block_size), ceil_div(num_kv_blocks, _COMPACTION_DIVISOR))
    return Limits(
        max_input_tokens=config.scheduler.max_input_tokens or total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=min(
            prefill, cache_tokens, num_kv_blocks * block_size, batch_size * (total - 1)
        ),
        max_batch_total_tokens=cache_tokens,
        max_batch_size=batch_size,
        block_size=block_size,
        num_kv_blocks=num_kv_blocks,
        draft_tokens=config.scheduler.speculate,
        # The fallback runner reads a request's whole past, and a KV connector transfers it.
        frees_window_blocks=not (model.uses_fallback or layout.prefill_replicas),
        compaction_blocks=copied if compacts else 0,
        num_states=num_states,
    )


def _with_states(config: Config, model: ModelSpec, device: DeviceSpec, batch_size: int) -> tuple[int, int]:
    """Returns the batch size of a model with recurrent layers, and the number of its states."""
    room = (
        device.available_bytes - device.runtime_bytes - device.pooling_bytes - device.weight_bytes(model)
    ) // _STATE_MEMORY_DIVISOR
    count = min(room, device.default_cache_bytes or room) // model.state_bytes
    saved = count // _SAVED_STATE_DIVISOR if config.cache.prefix_caching else 0
    if config.scheduler.max_batch_size is None:
        batch_size = max(min(batch_size, count - saved), 1)
    saved = max(min(count - batch_size, batch_size), _MIN_SAVED_STATES) if config.cache.prefix_caching else 0
    return batch_size, batch_size + saved
