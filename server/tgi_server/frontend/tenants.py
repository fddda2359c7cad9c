"""A tenant's limits and usage. A tenant is the name of one or more API keys."""

import math
import time

from tgi_server.protocol.errors import OverloadedError, ValidationError
from tgi_server.protocol.messages import DEFAULT_TENANT


class Tenant:
    """Counts what one tenant uses, and refuses what its limits do not allow.

    The limit on tokens is a token bucket that holds a minute's worth. An answer's length is not known in
    advance, so a request starts while the bucket is not empty, and later ones wait until its debt is paid.
    """

    def __init__(self, name: str = DEFAULT_TENANT) -> None:
        self.name = name
        self.max_concurrent_requests: int | None = None
        self.tokens_per_minute: int | None = None
        self.running = 0
        self.requests = self.rate_limited = self.prompt_tokens = self.generated_tokens = 0
        self._spent = 0.0  # what the bucket lacked at `_spent_at`
        self._spent_at = time.monotonic()

    def set_limits(self, max_concurrent_requests: int | None, tokens_per_minute: int | None) -> None:
        self._spend(0)  # the time so far refills at the old rate
        self.max_concurrent_requests, self.tokens_per_minute = max_concurrent_requests, tokens_per_minute

    def check_concurrency(self, count: int) -> None:
        """Refuses `count` more requests if the tenant may not have so many in progress."""
        if (limit := self.max_concurrent_requests) is None or self.running + count <= limit:
            return
        if count > limit:  # trying again would never help
            raise ValidationError(
                f"the prompts times `n` or `best_of` must be at most {limit} "
                f"(`max_concurrent_requests` of the API key `{self.name}`). Given: {count}"
            )
        raise OverloadedError(
            f"Rate limit reached: the API key `{self.name}` may have {limit} requests in progress; "
            "try again when one has ended"
        )

    def check_tokens(self) -> None:
        """Refuses a request while the bucket is empty, and says when it no longer is."""
        if (limit := self.tokens_per_minute) is None or (debt := self._spend(0) - limit + 1) <= 0:
            return
        seconds = math.ceil(60 * debt / limit)
        raise OverloadedError(
            f"Rate limit reached: the API key `{self.name}` may use {limit} tokens a minute; "
            f"try again in {seconds} s",
            retry_after=seconds,
        )

    def charge(self, prompt_tokens: int = 0, generated_tokens: int = 0) -> None:
        self.prompt_tokens += prompt_tokens
        self.generated_tokens += generated_tokens
        if self.tokens_per_minute is not None:
            self._spend(prompt_tokens + generated_tokens)

    def _spend(self, tokens: int) -> float:
        """Refills the bucket for the time that has passed, takes the tokens, and returns what it lacks."""
        now, limit = time.monotonic(), self.tokens_per_minute
        left = 0 if limit is None else max(self._spent - (now - self._spent_at) * limit / 60, 0)
        self._spent, self._spent_at = left + tokens, now
        return self._spent
