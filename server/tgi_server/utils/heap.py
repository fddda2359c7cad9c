"""glibc keeps what a burst has freed, which looks like a leak and counts against a container's limit."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_free_memory() -> None:
    if _trim is not None:
        _trim(0)
