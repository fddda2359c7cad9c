"""Returns freed heap memory to the operating system."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_free_memory() -> None:
    """Trims glibc's heap, which otherwise keeps freed memory that counts against a container's limit."""
    if _trim is not None:
        _trim(0)
