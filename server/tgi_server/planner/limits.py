"""The token limits: the operator's where set, and otherwise what follows from them and the model."""

from msgspec import Struct

from tgi_server.config.config import Config
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError

DEFAULT_CONTEXT = 4096
DEFAULT_MAX_BATCH_SIZE = 256
# Guesses fill a step up to this many rows. Beyond that a row costs about as much as a token gains.
DRAFT_ROWS = 32
_DEFAULT_ROOM_AFTER_LONG_INPUT = 1024


class Limits(Struct, frozen=True, kw_only=True):
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_batch_size: int
    block_size: int
    pool_blocks: int
    draft_tokens: int = 0  # for each request in a step

    @property
    def decode_rows(self) -> int:
        return min(rows_with_drafts(self.max_batch_size, self.draft_tokens), self.pool_blocks)

    @property
    def blocks_per_request(self) -> int:
        # A request's last token is sampled and never fed back, so it takes no place in the cache.
        return ceil_div(self.max_total_tokens - 1, self.block_size)

    def row_width(self, blocks: int) -> int:
        """In the fallback runner. A model may have no more positions than a request."""
        return min(blocks * self.block_size, self.max_total_tokens - 1)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def rows_with_drafts(requests: int, draft_tokens: int) -> int:
    return max(requests, min(requests * (1 + draft_tokens), DRAFT_ROWS))


def wanted_context(config: Config, model: ModelSpec) -> int:
    """The total limit if memory is no object."""
    positions = model.max_positions
    if positions is not None and (config.scheduler.max_total_tokens or 0) > positions:
        raise ConfigError(
            f"--max-total-tokens is {config.scheduler.max_total_tokens}, "
            f"but the model has {positions} positions: "
            f"set it to {positions} or less."
        )
    if positions is not None and (config.scheduler.max_input_tokens or 0) >= positions:
        raise ConfigError(
            f"--max-input-tokens is {config.scheduler.max_input_tokens}, "
            f"but the model has {positions} positions "
            f"for prompt and answer: set it to {positions - 1} or less."
        )
    if config.scheduler.max_total_tokens is not None:
        return config.scheduler.max_total_tokens
    context = DEFAULT_CONTEXT
    if config.scheduler.max_input_tokens is not None and config.scheduler.max_input_tokens >= context:
        context = config.scheduler.max_input_tokens + _DEFAULT_ROOM_AFTER_LONG_INPUT
    return min(context, positions or context)


def wanted_batch_size(config: Config) -> int:
    return config.scheduler.max_batch_size or min(
        config.server.max_concurrent_requests, DEFAULT_MAX_BATCH_SIZE
    )


def smallest_budget(config: Config) -> int:
    """The least KV cache, in tokens, that honours the limits that the operator has set."""
    return max(2, config.scheduler.max_total_tokens or 0, (config.scheduler.max_input_tokens or 0) + 1)


def derive_limits(config: Config, model: ModelSpec, device: DeviceSpec, budget: int) -> Limits:
    """The limits with a KV cache of `budget` tokens, which is at least `smallest_budget`."""
    block_size = config.cache.block_size or device.default_block_size
    total = min(wanted_context(config, model), budget)
    # Whole blocks within the budget, unless that would cut into one request's own allowance.
    pool_blocks = max(budget // block_size, ceil_div(total - 1, block_size))
    batch_size = min(wanted_batch_size(config), pool_blocks)
    prefill = config.scheduler.max_batch_prefill_tokens or device.default_prefill_tokens
    if model.runner == "optimum-habana":
        if config.scheduler.max_batch_prefill_tokens is not None and prefill < total - 1:
            raise ConfigError(
                "--max-batch-prefill-tokens cannot be honoured: optimum-habana's models read a prompt in one "
                f"step. Remove it, or lower --max-total-tokens to {prefill + 1}."
            )
        prefill = total - 1
    return Limits(
        max_input_tokens=config.scheduler.max_input_tokens or total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=min(prefill, budget, pool_blocks * block_size, batch_size * (total - 1)),
        max_batch_total_tokens=budget,
        max_batch_size=batch_size,
        block_size=block_size,
        pool_blocks=pool_blocks,
        draft_tokens=config.scheduler.speculate,
    )
