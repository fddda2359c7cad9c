"""Keeps secrets out of what is meant to be attached to a public bug."""

import re
from collections.abc import Mapping
from typing import Any

from tgi_protocol.config import HIDDEN

_SECRET_NAME = re.compile(r"TOKEN(?!S|IZER)|KEY|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
# A Hub token, and the user and password of a URL.
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s]+(?=@)")
# Shorter values, such as `true`, also occur by chance.
_SHORTEST_SECRET = 6


def redact(value: Any, variables: Mapping[str, str]) -> Any:
    """Of JSON data. An error's text may quote a secret, so the values of secret variables are sought too."""
    secrets = [
        text
        for name, text in variables.items()
        if _SECRET_NAME.search(name) and len(text) >= _SHORTEST_SECRET
    ]
    return _redact(value, sorted(secrets, key=len, reverse=True))


def _redact(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            name: HIDDEN if isinstance(each, str) and _SECRET_NAME.search(name) else _redact(each, secrets)
            for name, each in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_redact(each, secrets) for each in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, HIDDEN)
    return _SECRET_TEXT.sub(HIDDEN, value)
