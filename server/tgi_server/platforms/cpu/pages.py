"""Allocates large zero-filled buffers lazily, because faulting their pages in would slow startup."""

import contextlib
import ctypes
import math
import mmap
import threading
import weakref

import torch
from torch import Tensor

# This is MADV_POPULATE_WRITE (Linux 5.14), which faults pages in without changing their content. On older
# kernels, each page is faulted in at its first use.
_MADV_POPULATE_WRITE = 23
_DELAY_SECONDS = 5
_LARGE_BYTES = 2**23

_populate_lock = threading.Lock()


def zeros(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns a tensor of zeros. If it is large, a background thread faults its pages in a little later."""
    if (length := math.prod(size) * dtype.itemsize) < _LARGE_BYTES:
        return torch.zeros(size, dtype=dtype)
    memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    timer = threading.Timer(_DELAY_SECONDS, _populate, [weakref.ref(memory)])
    timer.daemon = True
    timer.start()
    return torch.frombuffer(memory, dtype=dtype).view(size).detach()  # torch.compile must not see a view


def _populate(reference: "weakref.ref[mmap.mmap]") -> None:
    with _populate_lock:
        if (memory := reference()) is not None:
            start = ctypes.byref(ctypes.c_char.from_buffer(memory))
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(len(memory)), _MADV_POPULATE_WRITE)
