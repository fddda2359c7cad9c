"""Keeps secrets out of what is meant to be attached to a public bug."""

import re
from collections.abc import Mapping
from typing import Any

from tgi_server.config.config import HIDDEN
from tgi_server.config.logs import without_secrets

_SECRET_NAME = re.compile(r"TOKEN(?!S|IZER)|KEY|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)


def redact(value: Any, variables: Mapping[str, str]) -> Any:
    """Of JSON data. An error's text may quote a secret, so the values of secret variables are sought too."""
    return _redact(value, [text for name, text in variables.items() if _SECRET_NAME.search(name)])


def _redact(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            name: HIDDEN if isinstance(each, str) and _SECRET_NAME.search(name) else _redact(each, secrets)
            for name, each in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_redact(each, secrets) for each in value]
    return without_secrets(value, secrets) if isinstance(value, str) else value
