"""Tunes Python's garbage collector for a command's process."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def collect_rarely() -> None:
    """Keeps the collector from searching the million lasting objects of torch and transformers so often.

    With the default settings, it searches them repeatedly during the imports and again at exit.
    """
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
