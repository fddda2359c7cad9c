"""Limits each HTTP connection. uvicorn has no limit on the size of a request's head, and none on time."""

import asyncio
import math
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tgi_server.entrypoints.http.errors import ErrorBody
from tgi_server.entrypoints.http.request_log import ID_HEADER, record_of

MAX_HEAD_BYTES = 2**16
# At most this many clients may have unread bytes in this process, beyond what the kernel holds for them.
MAX_BACKLOGS = 1024
_SWEEP_SECONDS = 0.5


class _HeadTooLargeError(Exception):
    pass


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, with those limits. It uses uvicorn's internals, so that has an upper bound."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.backlog_since = math.inf
        self._backlog = 0
        self._backlog_shrank_at = math.inf
        self._opened_at = self.loop.time()
        self._arriving_since = math.inf
        self._unparsed = 0  # the parser keeps a line until it ends, however long that is
        self._head_bytes = 0
        self._is_in_body = False

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEAD_BYTES:
            self._head_bytes = self._unparsed
            self.send_400_response("")

    def on_message_begin(self) -> None:
        self._arriving_since, self._opened_at, self._head_bytes = self.loop.time(), math.inf, 0
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        self._count(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count(len(name) + len(value))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._is_in_body = True

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._arriving_since, self._unparsed, self._is_in_body = math.inf, 0, False
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(431, f"The URL and the headers must have at most {MAX_HEAD_BYTES} bytes")
        else:
            self._refuse(400, "The request is not valid HTTP")

    def check(self, now: float, timeout: float) -> None:
        """Ends the connection if its client has been too slow to send or to read."""
        backlog = self.transport.get_write_buffer_size()
        if not backlog:
            self.backlog_since = self._backlog_shrank_at = math.inf
        elif backlog < self._backlog or not self._backlog:
            self.backlog_since, self._backlog_shrank_at = min(self.backlog_since, now), now
        self._backlog = backlog
        if now - self._backlog_shrank_at > timeout or now - self._opened_at > self.timeout_keep_alive:
            self.transport.abort()
        elif self.pipeline or self._is_answering_an_earlier_request():
            self._arriving_since = max(self._arriving_since, now)  # it is not being read
        elif now - self._arriving_since > timeout:
            self._refuse(408, f"The request must arrive within {timeout} s (--client-timeout)")

    def _is_answering_an_earlier_request(self) -> bool:
        return not (self._is_in_body or self.cycle is None or self.cycle.response_complete)

    def _count(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _HeadTooLargeError

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        has_reply = self._is_in_body and self.cycle.response_started
        if not (has_reply or self.pipeline or self._is_answering_an_earlier_request()):
            body = msgspec.json.encode(ErrorBody(message, "validation"))
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            head += f"{ID_HEADER}: {self._record_refusal(status)}\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode())
            self.transport.write(body)
        self.transport.close()

    def _record_refusal(self, status: int) -> str:
        """Returns the request's id. Once its head has been read, the application logs it as it ends."""
        is_arriving = self._arriving_since < math.inf
        scope: Any = self.scope if is_arriving else {"headers": []}
        record = record_of(scope)
        record.status = status
        record.fail("validation")
        if not self._is_in_body:
            record.log(scope)
        return record.id


async def sweep(groups: Iterable[set[Any]], timeout: float) -> None:
    """Checks all connections on one timer, as a timer for each would cost time for every token."""
    loop = asyncio.get_running_loop()
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        now, connections = loop.time(), [connection for group in groups for connection in group]
        for connection in connections:
            connection.check(now, timeout)
        behind = [connection for connection in connections if connection.backlog_since <= now]
        for connection in sorted(behind, key=lambda each: each.backlog_since)[:-MAX_BACKLOGS]:
            connection.transport.abort()
