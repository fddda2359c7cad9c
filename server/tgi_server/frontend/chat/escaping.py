"""Escapes control tokens, so that a user's text cannot open or close a turn of a chat.

A control token is escaped by putting `ESCAPE` after its first character. The tokenizer then does not
recognize the token, removes `ESCAPE` as it normalizes the text, and encodes what is left as ordinary text.
"""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

# Templates trim text and write it as JSON, and letters and digits pass through both unchanged.
ESCAPE = f"esc{secrets.token_hex(6)}"

_UNLIKELY_SCORE = -1e9


class Escaper:
    """Escapes one set of control tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        trie: dict[str, Any] = {}
        for token in tokens:
            if len(token) > 1:
                node = trie
                for character in token:
                    node = node.setdefault(character, {})
                node[""] = {}
        self._complete = _first_character_pattern(trie, "")
        self._complete_or_partial = _first_character_pattern(trie, r"|\s*\Z")  # templates trim text

    def escape(self, value: Any) -> Any:
        """Returns a JSON value with the control tokens in all its strings escaped."""
        if isinstance(value, str):
            return self._complete.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def escape_content(self, text: str) -> str:
        """Escapes a message's text, including a partial token at its end, which later text could complete."""
        return self._complete_or_partial.sub(rf"\g<0>{ESCAPE}", text)

    def drop_needless_escapes(self, text: str) -> str:
        """Returns the text without its escapes if none of them breaks a control token, or else unchanged."""
        if ESCAPE not in text:
            return text
        plain = unescape(text)
        return plain if len(self._complete.findall(plain)) == len(self._complete.findall(text)) else text


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def tokenizer_for_escapes(tokenizer_json: str) -> str:
    """Returns the same tokenizer, changed so that an escaped token becomes ordinary text."""
    tokenizer = json.loads(tokenizer_json)
    removal = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
    normalizers = [removal, *filter(None, [tokenizer["normalizer"]])]
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    for token in tokenizer["added_tokens"]:
        token["normalized"] = False  # or it would be matched after the escape is removed
    # Vocabularies that come from sentencepiece also hold the added tokens as pieces of ordinary text.
    model, added = tokenizer["model"], {token["content"] for token in tokenizer["added_tokens"]}
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in added]
    elif model["type"] == "Unigram":
        model["vocab"] = [
            (piece, _UNLIKELY_SCORE if piece in added else score) for piece, score in model["vocab"]
        ]
    return json.dumps(tokenizer)


def _first_character_pattern(trie: dict[str, Any], early_end: str) -> re.Pattern[str]:
    """Returns a pattern for the first character of each token. A trie keeps it fast for many tokens."""

    def rest(node: dict[str, Any]) -> str:
        if "" in node:
            return ""
        return f"(?:{'|'.join(re.escape(first) + rest(child) for first, child in node.items())}{early_end})"

    return re.compile(
        "|".join(f"{re.escape(first)}(?={rest(node)})" for first, node in trie.items()) or "(?!)"
    )
