"""Limits the work in progress. Work that would exceed a limit is refused at once, and never queued."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator

from msgspec import Struct, field

from tgi_server.frontend.tenants import Tenant
from tgi_server.frontend.usage import Usage
from tgi_server.protocol.errors import DeadlineError, OverloadedError, ValidationError
from tgi_server.protocol.messages import DEFAULT_TENANT


class Budget:
    """Counts how much of something is in use, and refuses more than `limit`.

    One tenant may use all of it. Another still gets an equal share then, and the total stays above the limit
    until enough of the first one's work has ended: nothing that was admitted is thrown out.
    """

    def __init__(self, limit: int = sys.maxsize, unit: str = "") -> None:
        self.limit = limit
        self.taken = 0
        self._unit = unit
        self._taken_by: dict[str, int] = {}

    def take(self, count: int, tenant: str = DEFAULT_TENANT) -> None:
        held = self._taken_by.get(tenant, 0)
        # A tenant's first piece of work may be larger than its share, or it could never start.
        share = self.limit // len(self._taken_by) if held else self.limit
        if self.taken + count > self.limit and held + count > share:
            raise OverloadedError(
                f"Model is overloaded: it takes {self.limit} {self._unit} at once; try again later"
            )
        self._add(count, tenant)

    def release(self, count: int, tenant: str = DEFAULT_TENANT) -> None:
        self._add(-count, tenant)

    def _add(self, count: int, tenant: str) -> None:
        self.taken += count
        if held := self._taken_by.pop(tenant, 0) + count:
            self._taken_by[tenant] = held


class RequestContext(Struct, frozen=True, kw_only=True):
    """What an entry point adds to a request. The defaults set no limit."""

    tenant: Tenant = field(default_factory=Tenant)
    usage: Usage = field(default_factory=Usage)  # the request adds to it
    slots: Budget = field(default_factory=Budget)  # each answer takes one while it runs
    image_bytes: Budget = field(default_factory=Budget)
    is_in_batch: bool = False  # of requests that succeed or fail together
    timeout: int | None = None  # in seconds
    body_bytes: int = 0  # a large request is tokenized apart from the small ones
    traceparent: str | None = None  # of the span that the engine's spans belong to
    # Waits until the client has left, and returns the exception that the request then ends with.
    watch_client: Callable[[], Awaitable[Exception]] | None = None
    # Is set on each output or error. A caller that waits for many requests gives them all the same one.
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    """What one request holds of the server's and its tenant's limits.

    Call `admit`, then `charge_prompt` once the request is tokenized, and `close` however it ends.
    """

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._tenant = context.tenant
        self._slots = self._image_bytes = 0
        self._watcher: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def admit(self, slots: int, abort: Callable[[Exception], None]) -> None:
        """Takes slots, or raises. `abort` is called if the client leaves or the deadline passes."""
        context, tenant = self._context, self._tenant
        tenant.requests += 1
        if slots > context.slots.limit:  # trying again would never help
            raise ValidationError(
                f"the prompts times `n` or `best_of` must be at most {context.slots.limit} "
                f"(--max-concurrent-requests). Given: {slots}"
            )
        with self._counting_refusal():
            tenant.check_tokens()
            tenant.check_concurrency(slots)
            context.slots.take(slots, tenant.name)
        tenant.running += slots
        self._slots = slots
        if context.watch_client is not None:
            self._watcher = asyncio.create_task(_abort_on(context.watch_client, abort))
        if context.timeout is not None:
            late = DeadlineError(f"The request did not finish within {context.timeout} s (--request-timeout)")
            self._deadline = asyncio.get_running_loop().call_later(context.timeout, abort, late)

    def charge_images(self, count: int) -> None:
        with self._counting_refusal():
            self._context.image_bytes.take(count, self._tenant.name)
        self._image_bytes += count

    def charge_prompt(self, tokens: int) -> None:
        """Charges the tenant, or raises: requests that were admitted together may have used up its tokens."""
        if not self._context.is_in_batch:  # or a batch larger than the bucket would fail on every try
            with self._counting_refusal():
                self._tenant.check_tokens()
        self._tenant.charge(prompt_tokens=tokens)
        self._context.usage.add_prompt(tokens)

    def release_slots(self) -> None:
        """Frees the slots and ends the deadline, once the engine has no more to do for the request."""
        if self._deadline is not None:
            self._deadline.cancel()
        self._context.slots.release(self._slots, self._tenant.name)
        self._tenant.running -= self._slots
        self._slots = 0

    def close(self) -> None:
        self.release_slots()
        if self._watcher is not None:
            self._watcher.cancel()
        self._context.image_bytes.release(self._image_bytes, self._tenant.name)
        self._image_bytes = 0

    @contextlib.contextmanager
    def _counting_refusal(self) -> Iterator[None]:
        try:
            yield
        except OverloadedError:
            self._tenant.rate_limited += 1
            raise


async def _abort_on(wait: Callable[[], Awaitable[Exception]], abort: Callable[[Exception], None]) -> None:
    abort(await wait())
