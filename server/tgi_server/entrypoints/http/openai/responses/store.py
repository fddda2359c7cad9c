"""Keeps recent responses in memory, within a limit in bytes, apart for each tenant."""

import re
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tgi_server.entrypoints.http.errors import NotStoredError, PreviousResponseError
from tgi_server.entrypoints.http.openai.responses.schema import Item, ResponseObject
from tgi_server.protocol.errors import ValidationError

MAX_STORED_BYTES = 256 * 2**20
# What one request may read from the store. A short body could otherwise refer to a large item many times.
MAX_HISTORY_BYTES = 32 * 2**20

# Python's own memory for a record, and for each of its items.
_RECORD_OVERHEAD = 512
_ITEM_OVERHEAD = 64
_ITEM_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_(in)?([0-9]{1,9})")
_GONE = (
    "was made with `store: false` or another tenant's API key, was deleted, or has given way to newer ones. "
    "A restart also empties the store"
)

_decode_item = msgspec.json.Decoder(Item).decode


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def item_id(response_id: str, kind: str | None, index: int, *, is_input: bool = False) -> str:
    """Returns an id that says where the item is stored, so that items need no index of their own."""
    return f"{_ITEM_PREFIXES[kind or '']}_{response_id.removeprefix('resp_')}_{'in' * is_input}{index}"


class _Record(Struct, frozen=True, gc=False):
    """A response in JSON. It has only its own items, so a conversation takes space linear in its length."""

    response: bytes
    previous_id: str | None
    inputs: tuple[bytes, ...]
    outputs: tuple[bytes, ...]

    @property
    def size(self) -> int:
        items = self.inputs + self.outputs
        return _RECORD_OVERHEAD + len(self.response) + sum(map(len, items)) + _ITEM_OVERHEAD * len(items)


class ResponseStore:
    """The responses of all owners. When it is full, the owner with the most loses its least recently used.

    It belongs to one event loop.
    """

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._records: dict[str, OrderedDict[str, _Record]] = {}  # by owner, least recently used first
        self._bytes: dict[str, int] = {}  # by owner

    @property
    def used_bytes(self) -> int:
        return sum(self._bytes.values())

    def add(self, owner: str, response: ResponseObject, inputs: Sequence[Item]) -> None:
        encode = msgspec.json.encode
        numbered = (
            replace(item, id=item_id(response.id, item.type, index, is_input=True))
            for index, item in enumerate(inputs)
        )
        record = _Record(
            encode(response),
            response.previous_response_id,
            tuple(map(encode, numbered)),
            tuple(map(encode, response.output)),
        )
        self._records.setdefault(owner, OrderedDict())[response.id] = record
        self._bytes[owner] = self._bytes.get(owner, 0) + record.size
        self._chain(owner, response.id)
        while self.used_bytes > self._max_bytes:
            largest = max(self._bytes, key=self._bytes.__getitem__)
            self.delete(largest, next(iter(self._records[largest])))

    def response(self, owner: str, response_id: str) -> bytes:
        return self._record(owner, response_id).response

    def delete(self, owner: str, response_id: str) -> None:
        size = self._record(owner, response_id).size
        self._bytes[owner] -= size
        del self._records[owner][response_id]

    def input_items(self, owner: str, response_id: str) -> list[Item]:
        """Returns the items that a response was generated from, as far back as they are still stored."""
        last = self._record(owner, response_id)
        items = _items(self._chain(owner, response_id))
        return list(map(_decode_item, items[: len(items) - len(last.outputs)]))

    def history(self, owner: str, response_id: str) -> list[Item]:
        """Returns all items of the conversation that ends with a response."""
        chain = self._chain(owner, response_id)
        if not chain or chain[0].previous_id is not None:
            which = "follows a response that is no longer stored" if chain else "names no stored response"
            raise PreviousResponseError(
                f"`previous_response_id` {which}: send the whole history as `input`. That response {_GONE}"
            )
        items = _items(chain)
        _check_history(sum(map(len, items)))
        return list(map(_decode_item, items))

    def item_finder(self, owner: str) -> Callable[[str], Item | None]:
        """Returns a function that looks up the items which one request refers to."""
        total = 0

        def find(wanted: str) -> Item | None:
            nonlocal total
            if (match := _ITEM_ID.fullmatch(wanted)) is None:
                return None
            records, response_id, index = self._records.get(owner), f"resp_{match[1]}", int(match[3])
            if records is None or (record := records.get(response_id)) is None:
                return None
            if index >= len(items := record.inputs if match[2] else record.outputs):
                return None
            records.move_to_end(response_id)
            _check_history(total := total + len(items[index]))
            return _decode_item(items[index])

        return find

    def _record(self, owner: str, response_id: str) -> _Record:
        if owner not in self._records or response_id not in self._records[owner]:
            raise NotStoredError(f"No such response: it never existed, {_GONE}")
        return self._records[owner][response_id]

    def _chain(self, owner: str, last_id: str) -> list[_Record]:
        """Returns the stored responses that lead to one, oldest first, and marks them as used.

        The oldest is marked last, so that a response outlives all those that depend on it.
        """
        records, chain = self._records.get(owner, OrderedDict()), []
        response_id: str | None = last_id
        while response_id is not None and response_id in records:
            records.move_to_end(response_id)
            chain.append(records[response_id])
            response_id = chain[-1].previous_id
        return chain[::-1]


def _items(chain: Sequence[_Record]) -> list[bytes]:
    return [item for record in chain for item in record.inputs + record.outputs]


def _check_history(size: int) -> None:
    if size > MAX_HISTORY_BYTES:
        raise ValidationError(
            f"the stored items that a request refers to must have at most {MAX_HISTORY_BYTES} bytes: "
            "start a new conversation, or send images by their URLs"
        )
