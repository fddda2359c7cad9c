"""Keeps a tenant's stored uploads, together with those that are still arriving, within their limits."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from tgi_server.entrypoints.http.errors import BodyError

# Empty files add nothing to the total size, but each has a folder and a record.
MAX_FILES = 100_000


class UploadQuota:
    """Counts the uploads and their bytes. It is used on the event loop only, and so needs no lock."""

    def __init__(self, max_bytes: int, stored_sizes: Iterable[int]) -> None:
        sizes = list(stored_sizes)
        self._max_bytes = max_bytes
        self._bytes = sum(sizes)
        self._files = len(sizes)

    @contextlib.contextmanager
    def adding(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that sets the size of one upload, or refuses it. An error releases the upload."""
        if self._files >= MAX_FILES:
            raise BodyError(413, f"At most {MAX_FILES} files can be stored: delete some")
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            if size > reserved and (others := self._bytes - reserved) + size > self._max_bytes:
                raise BodyError(
                    413,
                    f"The uploads may total {self._max_bytes} bytes (--max-stored-bytes), and other files "
                    f"take {others}, which leaves no room for this one: delete some, or raise the limit",
                )
            self._bytes, reserved = self._bytes - reserved + size, size

        self._files += 1
        try:
            yield reserve
        except BaseException:
            self.release(reserved)
            raise

    def release(self, size: int) -> None:
        self._bytes, self._files = self._bytes - size, self._files - 1
