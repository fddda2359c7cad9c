"""The router process, as the launcher starts it."""

import os
import signal

from tgi_server.executor.supervision.child_main import ABANDON_SIGNAL, ChildArguments, run_child


def main(child_arguments: ChildArguments) -> None:
    # Imported late, so that a SIGTERM during these imports already ends the process cleanly.
    from tgi_server.entrypoints.http.lifecycle import serve

    serve(child_arguments)


if __name__ == "__main__":
    for number in (signal.SIGTERM, ABANDON_SIGNAL):
        signal.signal(number, lambda *_: os._exit(0))
    run_child(main)
