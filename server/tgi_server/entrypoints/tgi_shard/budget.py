"""The limits agreed with the router, and how much of its token budget a batch uses."""

import time
from collections.abc import Sequence

from tgi_server.entrypoints.tgi_shard.batches import Member
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.shard_wire import Version

# How long a failed request may wait for its batch to empty before the router is made to let it.
FAILURE_PATIENCE_SECONDS = 30
_ANY_BUDGET = 2**32 - 1


class Budget:
    def __init__(self, limits: Limits) -> None:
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

    def used_by(self, members: Sequence[Member], version: Version) -> int:
        overdue = time.monotonic() - FAILURE_PATIENCE_SECONDS
        if any(member.failed_at is not None and member.failed_at <= overdue for member in members):
            return _ANY_BUDGET
        if version == "v2":
            # tgi-gaudi's router charges this for a request, and with less overruns its own batch size.
            return min(len(members) * self.max_total_tokens, _ANY_BUDGET)
        requests = [member.answer.valid.request for member in members if member.answer and not member.error]
        block_size = self._limits.block_size
        used = block_size * sum(
            ceil_div(len(request.prompt_ids) + request.max_new_tokens, block_size) for request in requests
        )
        has_free_slot = len(requests) < self._limits.max_batch_size
        return used if has_free_slot else max(used, self.max_batch_total_tokens)
