"""Decodes images on one thread, and keeps the recent ones within a bound, while images are in use."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from tgi_server.utils.memory import return_free_memory
from tgi_server.worker.vision.preprocessing import ProcessedImage

MAX_BYTES = 128 * 2**20
IDLE_SECONDS = 5.0


class ImageKey(NamedTuple):
    """Tenants share no entry, or the time of an answer would show that another has sent the same file."""

    data: bytes
    tenant: str


class ImageCache:
    """Keeps preprocessed images, which are read when a request is checked and again by each of its steps.

    It is safe to share between threads.
    """

    def __init__(self, decode: Callable[[bytes], ProcessedImage]) -> None:
        self._decode = decode
        # A decoder needs many times the size of its image, and glibc keeps freed memory for each thread.
        self._decoder = ThreadPoolExecutor(1, "image")
        self._lock = threading.Lock()
        # The least recently used comes first.
        self._entries: OrderedDict[ImageKey, Future[ProcessedImage]] = OrderedDict()
        self._in_use: set[ImageKey] = set()
        self._held: set[ImageKey] = set()  # those of them that were held since the last `release`
        self._used_at = 0.0
        self._timer: threading.Timer | None = None

    def read(self, key: ImageKey) -> ProcessedImage:
        with self._lock:
            entry = self._entry(key)
        return entry.result()

    def hold(self, key: ImageKey) -> "Future[ProcessedImage]":
        """Starts to read an image that a step needs, and keeps it, whatever the bound."""
        with self._lock:
            self._in_use.add(key)
            self._held.add(key)
            return self._entry(key)

    def release(self) -> None:
        """Gives up the images that were not held again since the last call."""
        with self._lock:
            self._in_use, self._held = self._held, set()

    def _entry(self, key: ImageKey) -> "Future[ProcessedImage]":
        self._used_at = time.monotonic()
        if self._timer is None:
            self._start_timer()
        if key not in self._entries:
            self._entries[key] = self._decoder.submit(self._decode_within_bound, key)
        self._entries.move_to_end(key)
        return self._entries[key]

    def _decode_within_bound(self, key: ImageKey) -> ProcessedImage:
        try:
            image = self._decode(key.data)
        except BaseException:
            with self._lock:
                if key not in self._in_use:  # or else the scheduler would wait for it for ever
                    del self._entries[key]
            raise
        with self._lock:
            sizes = {
                other: len(other.data) + (0 if entry.exception() else entry.result().nbytes)
                for other, entry in self._entries.items()
                if entry.done()
            }
            excess = len(key.data) + image.nbytes + sum(sizes.values()) - MAX_BYTES
            for other, size in sizes.items():
                if excess > 0 and other not in self._in_use:
                    del self._entries[other]
                    excess -= size
        return_free_memory()
        return image

    def _start_timer(self) -> None:
        self._timer = threading.Timer(self._used_at + IDLE_SECONDS - time.monotonic(), self._empty_if_idle)
        self._timer.daemon = True
        self._timer.start()

    def _empty_if_idle(self) -> None:
        with self._lock:
            if not all(entry.done() for entry in self._entries.values()):
                self._used_at = time.monotonic()
            if time.monotonic() < self._used_at + IDLE_SECONDS:
                self._start_timer()
                return
            self._entries.clear()
            self._in_use, self._held = set(), set()
            self._timer = None
        return_free_memory()
