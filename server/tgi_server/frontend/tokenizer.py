"""The tokenizer: encodes text as token ids, and maps each token id to its bytes."""

import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from tgi_server.frontend.chat.escaping import ESCAPE, tokenizer_for_escapes, unescape
from tgi_server.protocol.errors import ValidationError, require_unicode

REPLACEMENT_CHARACTER = "\ufffd"

_COARSE_TRUNCATION_TOKENS = 4096
# A text up to this length is always tokenized whole, so that a refusal states its exact count.
_ALWAYS_COUNTED_CHARACTERS = 2**17
_AMPLE_CHARACTERS_PER_TOKEN = 8
_TOKENS_THAT_A_CUT_MAY_ADD = 256
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenSpan(NamedTuple):
    """A token and the part of the text that it came from. The offsets count UTF-8 bytes."""

    id: int
    text: str
    start: int
    stop: int


class TextTokenizer:
    """A thread-safe wrapper of a `tokenizers.Tokenizer`, which encodes escaped control tokens as text."""

    def __init__(self, tokenizer_json: str) -> None:
        self._backend = Tokenizer.from_str(tokenizer_json)
        # A tokenizer file may carry the settings of a training run.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._escape_backend: Tokenizer | None = None
        self._lock = threading.Lock()
        self.special_tokens: dict[int, str] = {
            token_id: token.content
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.special
        }
        self._bytes_by_id = {token_id: name.encode() for token_id, name in self.special_tokens.items()}
        # Decoders treat both ends of a text specially, so a token is decoded between two plain ones.
        self._anchor: list[int] = self.encode("a", add_special_tokens=False)[-1:]
        self._length_before = len(self._backend.decode(self._anchor))
        self._length_after = len(self._backend.decode(self._anchor * 2)) - self._length_before

    def encode(self, text: str, *, add_special_tokens: bool = True, truncate: int | None = None) -> list[int]:
        """Returns the ids of the text. `truncate` keeps that many, from the end of the text.

        The tokens that the tokenizer adds, such as a start token, count among them and are always kept.
        """
        backend = self._backend_for(text)
        # Only the batch calls release the GIL, which other threads need meanwhile.
        if truncate is None:
            return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        encoding = backend.encode_batch_fast([text], add_special_tokens=False)[0]
        max_length = max(
            truncate - (backend.num_special_tokens_to_add(False) if add_special_tokens else 0), 0
        )
        # Truncation keeps the overflow in pieces of the new length, so a coarse pass bounds their number.
        for length in (max(max_length, _COARSE_TRUNCATION_TOKENS), max_length):
            encoding.truncate(length, direction="left")
        return backend.post_process(encoding, add_special_tokens=add_special_tokens).ids

    def encode_within(self, text: str) -> list[int]:
        """Returns the ids of part of a text, without the space that some tokenizers put at a start."""
        ids = self.encode(text, add_special_tokens=False)
        return ids[1:] if ids and self.token_bytes(ids[0]) == b" " and not text.startswith(" ") else ids

    def encode_with_offsets(
        self, text: str, *, add_special_tokens: bool = True
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the ids, and the range of characters that each covers in the text without its escapes."""
        encoding = self._backend_for(text).encode_batch([text], add_special_tokens=add_special_tokens)[0]
        escape_ends = [match.end() for match in re.finditer(ESCAPE, text)]

        def unescaped(offset: int) -> int:
            return offset - len(ESCAPE) * bisect_right(escape_ends, offset)

        return encoding.ids, [(unescaped(start), unescaped(stop)) for start, stop in encoding.offsets]

    def spans(self, text: str, *, add_special_tokens: bool = True) -> list[TokenSpan]:
        ids, offsets = self.encode_with_offsets(text, add_special_tokens=add_special_tokens)
        text = unescape(text)
        byte_offsets = [0, *accumulate(len(character.encode()) for character in text)]
        return [
            TokenSpan(token_id, text[start:stop], byte_offsets[start], byte_offsets[stop])
            for token_id, (start, stop) in zip(ids, offsets, strict=True)
        ]

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that the token adds in the middle of a text, which may be part of a character.

        An id that exists only in the model's padded vocabulary has no bytes.
        """
        data = self._bytes_by_id.get(token_id)
        if data is None:
            data = self._bytes_by_id[token_id] = self._decode_token(token_id)
        return data

    def first_token_bytes(self, token_id: int) -> bytes:
        """Returns the token's bytes at the start of a text, where sentencepiece drops a leading space."""
        text = self._backend.decode([token_id])
        return self.token_bytes(token_id) if REPLACEMENT_CHARACTER in text else text.encode()

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _backend_for(self, text: str) -> Any:
        require_unicode(text)
        if ESCAPE not in text:
            return self._backend
        # Most servers never see an escape, and a large vocabulary takes a second to load.
        with self._lock:
            if self._escape_backend is None:
                self._escape_backend = Tokenizer.from_str(tokenizer_for_escapes(self._backend.to_str()))
            return self._escape_backend

    def _decode_token(self, token_id: int) -> bytes:
        decoded = self._backend.decode([*self._anchor, token_id, *self._anchor])
        text = decoded[self._length_before : len(decoded) - self._length_after]
        if REPLACEMENT_CHARACTER in text:
            token = str(self._backend.id_to_token(token_id))
            if match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_BY_CHARACTER for character in token):
                return bytes(_BYTE_BY_CHARACTER[character] for character in token)
        return text.encode()


def count_if_far_too_long(text: str, limit: int, encode: Callable[[str], list[int]]) -> int | None:
    """Returns a lower bound on a huge text's tokens, if its start alone has more than `limit`.

    Tokenizing all of it would take seconds.
    """
    length = max(_ALWAYS_COUNTED_CHARACTERS // 2, _AMPLE_CHARACTERS_PER_TOKEN * limit)
    if len(text) <= 2 * length:
        return None
    count = len(encode(text[:length])) - _TOKENS_THAT_A_CUT_MAY_ADD
    return count if count > limit else None


def _byte_level_alphabet() -> dict[str, int]:
    """Returns byte-level BPE's alphabet: a visible byte is itself, and the others count up from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


_BYTE_BY_CHARACTER = _byte_level_alphabet()


_ID = re.compile(r"\s*([0-9]{1,10})\s*")
_QUOTED_CHARACTERS = 20


def parse_ids(text: str, field: str) -> list[int]:
    ids: list[int] = []
    for item in text.split(","):
        if (match := _ID.fullmatch(item)) is None:
            raise ValidationError(
                f"`{field}` must be comma-separated token ids, such as 12,345, as SKIP_TOKENIZER_IN_TGI "
                f"is set. Given: {item[:_QUOTED_CHARACTERS]!a} as item {len(ids) + 1}"
            )
        ids.append(int(match[1]))
    return ids


def format_ids(ids: Iterable[int]) -> str:
    return ",".join(map(str, ids))
