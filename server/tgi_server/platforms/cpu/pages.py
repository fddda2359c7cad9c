"""Large buffers of zeros. Their pages are taken a little later, as that would cost a start seconds."""

import contextlib
import ctypes
import math
import mmap
import threading
import weakref

import torch
from torch import Tensor

# Linux 5.14's MADV_POPULATE_WRITE. It changes no content. Without it, a page is taken at its first use.
_POPULATE = 23
_DELAY_SECONDS = 5
_LARGE_BYTES = 2**23

_one_at_a_time = threading.Lock()


def zeros(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if (length := math.prod(size) * dtype.itemsize) < _LARGE_BYTES:
        return torch.zeros(size, dtype=dtype)
    memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    timer = threading.Timer(_DELAY_SECONDS, _take_pages, [weakref.ref(memory)])
    timer.daemon = True
    timer.start()
    return torch.frombuffer(memory, dtype=dtype).view(size).detach()  # no view, for the compiler


def _take_pages(reference: "weakref.ref[mmap.mmap]") -> None:
    with _one_at_a_time:
        if (memory := reference()) is not None:
            start = ctypes.byref(ctypes.c_char.from_buffer(memory))
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(len(memory)), _POPULATE)
