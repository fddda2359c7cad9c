"""Parses and formats token ids as text, such as `15496,11,995`, for SKIP_TOKENIZER_IN_TGI."""

import re
from collections.abc import Iterable

from tgi_server.protocol.errors import ValidationError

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
