"""How a feature joins an engine."""

from collections.abc import Iterable

from tgi_protocol.messages import Status


class Plugin:
    """The defaults do nothing. All is called on the engine's thread."""

    def held_ids(self) -> Iterable[int]:
        """Of requests that have ended, for which it keeps something until they are cancelled."""
        return ()

    def cancel(self, request_id: int) -> None:
        """For any request."""

    def waits_for_others(self) -> bool:
        """If so, an engine that has requests and takes no step has not stalled."""
        return False

    def report(self, status: Status) -> Status:
        return status
