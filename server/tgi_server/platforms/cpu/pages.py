"""Allocates large zero-filled buffers lazily, because faulting their pages in would slow startup."""

import contextlib
import ctypes
import math
import mmap
import threading
import time
import weakref

import torch
from torch import Tensor

# This is MADV_POPULATE_WRITE (Linux 5.14), which faults pages in without changing their content. On older
# kernels, each page is faulted in at its first use.
_MADV_POPULATE_WRITE = 23
_DELAY_SECONDS = 5
_LARGE_BYTES = 2**23
_CHUNK_BYTES = 2**22
_BUSY_SHARE = 0.2  # of one core
_RETRY_SECONDS = 0.2

_populate_lock = threading.Lock()


def zeros(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns a tensor of zeros. If it is large, its pages are faulted in once the process is idle."""
    if (length := math.prod(size) * dtype.itemsize) < _LARGE_BYTES:
        return torch.zeros(size, dtype=dtype)
    memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    timer = threading.Timer(_DELAY_SECONDS, _populate, [weakref.ref(memory), length])
    timer.daemon = True
    timer.start()
    return torch.frombuffer(memory, dtype=dtype).view(size).detach()  # torch.compile must not see a view


def _populate(reference: "weakref.ref[mmap.mmap]", length: int) -> None:
    """Faults the pages in between requests.

    In a virtual machine that takes seconds, and a step would wait for the thread whose core it has taken.
    """
    with _populate_lock:
        for offset in range(0, length, _CHUNK_BYTES):
            started = _clocks()
            if not _populate_chunk(reference(), offset):
                return
            while _was_busy_since(*started):
                started = _clocks()
                time.sleep(_RETRY_SECONDS)


def _populate_chunk(memory: mmap.mmap | None, offset: int) -> bool:
    if memory is None:
        return False
    # mmap.madvise would hold the GIL.
    start, size = ctypes.c_char.from_buffer(memory, offset), min(_CHUNK_BYTES, len(memory) - offset)
    return not ctypes.CDLL(None).madvise(ctypes.byref(start), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)


def _clocks() -> tuple[float, float]:
    """Returns the time, and the processor time of the process's other threads."""
    return time.monotonic(), time.process_time() - time.thread_time()


def _was_busy_since(start: float, work_at_start: float) -> bool:
    now, work = _clocks()
    return work - work_at_start > _BUSY_SHARE * (now - start) + 1e-3
