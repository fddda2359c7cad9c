"""The result of one of doctor's checks."""

from typing import Literal

from msgspec import Struct

Verdict = Literal["pass", "warn", "fail", "info"]


class Finding(Struct, frozen=True):
    check: str
    verdict: Verdict  # info: a measurement, which nothing is held against
    detail: str
    fix: str = ""  # every warning and failure has one, unless `detail` is an error that names its own
