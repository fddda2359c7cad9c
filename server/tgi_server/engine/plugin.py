"""How a feature joins an engine."""

from collections.abc import Callable, Iterable, Mapping

from tgi_server.protocol.messages import Output, Request, Status, Update

RemoteCalls = Mapping[str, Callable[[bytes], bytes]]


class Plugin:
    """The defaults do nothing. All but the remote calls run on the engine's thread."""

    # How a remote call gets there, and waits for it. The loop replaces this.
    between_steps: Callable[[Callable[[], None]], None] = staticmethod(lambda function: function())

    def remote_calls(self) -> RemoteCalls:
        return {}

    def check(self, request: Request) -> None:
        """May refuse it."""

    def take(self, request: Request) -> bool:
        """Says whether it sees to the request itself, through requests of its own."""
        return False

    def translate(self, outputs: list[Output]) -> list[Output]:
        """A step's outputs, with those of its own requests made into news of the ones that it took."""
        return outputs

    @property
    def is_busy(self) -> bool:
        """Whether it has work of its own."""
        return False

    @property
    def may_compile(self) -> bool:
        """Whether its next turn may compile, and so take longer than the stall timeout."""
        return False

    def take_turn(self) -> bool:
        """Does a little of that, if the requests can wait. Says whether it did."""
        return False

    def after_step(self, update: Update) -> None:
        """For each."""

    def held_ids(self) -> Iterable[int]:
        """Of requests outside the scheduler, for which it keeps something until they are cancelled."""
        return ()

    def cancel(self, request_id: int) -> None:
        """For any request."""

    def waits_for_others(self) -> bool:
        """If so, an engine that has requests and takes no step has not stalled."""
        return False

    def report(self, status: Status) -> Status:
        return status
