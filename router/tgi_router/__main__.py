"""The router process, as the launcher starts it."""

import os
import signal

from tgi_protocol.child import ABANDON_SIGNAL, Assignment, run_child


def main(assignment: Assignment) -> None:
    # Imported late, so that a SIGTERM during these imports already ends the process cleanly.
    from tgi_router.lifecycle import serve

    serve(assignment)


if __name__ == "__main__":
    for number in (signal.SIGTERM, ABANDON_SIGNAL):
        signal.signal(number, lambda *_: os._exit(0))
    run_child(main)
