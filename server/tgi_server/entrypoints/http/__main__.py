"""The router process, as the launcher starts it."""

import os
import signal

from tgi_server.executor.supervision.child_main import ABANDON_SIGNAL, ChildArguments, run_child
from tgi_server.utils.memory import limit_malloc_arenas


def main(child_arguments: ChildArguments) -> None:
    # Imported late, so that a SIGTERM during these imports already ends the process cleanly.
    from tgi_server.entrypoints.http.lifecycle import serve

    serve(child_arguments)


if __name__ == "__main__":
    for number in (signal.SIGTERM, ABANDON_SIGNAL):
        signal.signal(number, lambda *_: os._exit(0))
    # With more arenas, the heap grows at each restart of an engine, though no more of it is in use.
    limit_malloc_arenas(2)
    run_child(main)
