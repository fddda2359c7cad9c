"""Parses and formats byte counts such as `96GiB`, and keeps glibc's heap from holding unused memory."""

import ctypes
import re

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*([a-z]*)", text.strip().lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError("expected a size such as 96GiB or 512MB")
    return int(float(match[1]) * _UNITS[match[2]])


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


_libc = ctypes.CDLL(None)
_trim = getattr(_libc, "malloc_trim", None)
_set_malloc_option = getattr(_libc, "mallopt", None)
_M_ARENA_MAX = -8  # from glibc's malloc.h


def limit_malloc_arenas(count: int) -> None:
    """Makes later threads share glibc's arenas, of which it would otherwise keep up to 8 for each core."""
    if _set_malloc_option is not None:
        _set_malloc_option(_M_ARENA_MAX, count)


def return_free_memory() -> None:
    """Trims glibc's heap, which otherwise keeps freed memory that counts against a container's limit."""
    if _trim is not None:
        _trim(0)
