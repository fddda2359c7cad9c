"""Recorded replies of /generate, which a later reply must equal but for rounding."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("snapshots")


def record(name, reply):
    FOLDER.mkdir(exist_ok=True)
    rounded = json.loads(json.dumps(reply), parse_float=lambda text: round(float(text), 5))
    (FOLDER / f"{name}.json").write_text(json.dumps(rounded) + "\n")


def recorded(name):
    path = FOLDER / f"{name}.json"
    assert path.exists(), f"There is no {path.name} yet: record it with --update-snapshots."
    return json.loads(path.read_text())


def check(reply, wanted, tolerance):
    """Rounding may settle a near tie the other way. What comes after that cannot be compared."""
    pairs = zip(reply["details"]["tokens"], wanted["details"]["tokens"], strict=True)
    for place, (token, known) in enumerate(pairs):
        if token["id"] != known["id"]:
            assert token["logprob"] == pytest.approx(known["logprob"], abs=tolerance), (token, known)
            reply, wanted = _cut(reply, place), _cut(wanted, place)
            break
    assert reply == _loosened(wanted, tolerance)


def _cut(reply, count):
    return reply["details"] | {"tokens": reply["details"]["tokens"][:count]}


def _loosened(value, tolerance):
    if isinstance(value, dict):
        return {key: _loosened(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [_loosened(item, tolerance) for item in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value
