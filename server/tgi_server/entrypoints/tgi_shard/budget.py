"""The limits agreed with the router, and how much of its token budget a batch uses."""

import time
from collections.abc import Sequence

from tgi_server.entrypoints.tgi_shard.batches import BatchEntry
from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.messages import EngineInfo
from tgi_server.protocol.shard_wire import Version

# A failed request gets its error once it is alone in its batch. After this long, the batch claims the whole
# budget, so that the router admits no more requests and the batch empties.
FAILURE_WAIT_SECONDS = 30
_WHOLE_BUDGET = 2**32 - 1


class TokenBudget:
    """The token limits that the shard reports to the router. `limits` are the engine's own."""

    def __init__(self, limits: EngineInfo, block_size: int) -> None:
        self._block_size = block_size
        self._limits = limits
        self.max_input_tokens = limits.max_input_tokens
        self.max_total_tokens = limits.max_total_tokens
        self.max_batch_total_tokens = limits.max_batch_total_tokens

    def agree(self, max_input_tokens: int, max_total_tokens: int, max_prefill_tokens: int) -> None:
        """Takes the router's limits, of which 0 leaves the choice to the shard."""
        ours = self._limits
        if max_input_tokens > ours.max_input_tokens or max_total_tokens > ours.max_total_tokens:
            total = max_total_tokens or max(ours.max_total_tokens, max_input_tokens + 1)
            raise ConfigError(
                f"The router's limits exceed the shard's, which are {ours.max_input_tokens} input and "
                f"{ours.max_total_tokens} total tokens: lower the router's, or start the shard with "
                f"MAX_INPUT_TOKENS={max_input_tokens or total - 1} MAX_TOTAL_TOKENS={total}."
            )
        self.max_total_tokens = max_total_tokens or ours.max_total_tokens
        self.max_input_tokens = max_input_tokens or min(ours.max_input_tokens, self.max_total_tokens - 1)
        # The router insists that its prefill budget fit the total one. The engine queues what does not fit.
        self.max_batch_total_tokens = max(ours.max_batch_total_tokens, max_prefill_tokens)

    def used_by(self, entries: Sequence[BatchEntry], version: Version) -> int:
        """Returns the tokens of the router's budget that a batch takes."""
        overdue = time.monotonic() - FAILURE_WAIT_SECONDS
        if any(entry.error and (entry.failed_at or 0) <= overdue for entry in entries):
            return _WHOLE_BUDGET
        if version == "v2":
            # tgi-gaudi's router charges this for a request, and with less overruns its own batch size.
            return min(len(entries) * self.max_total_tokens, _WHOLE_BUDGET)
        requests = [
            entry.generation.requests[0].request for entry in entries if entry.generation and not entry.error
        ]
        block_size = self._block_size
        used = block_size * sum(
            ceil_div(len(request.prompt_ids) + request.max_new_tokens, block_size) for request in requests
        )
        has_free_slot = len(requests) < self._limits.max_batch_size
        return used if has_free_slot else max(used, self.max_batch_total_tokens)
