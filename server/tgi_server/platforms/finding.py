"""The result type of the `doctor` command's checks."""

from typing import Literal

from msgspec import Struct

Verdict = Literal["pass", "warn", "fail", "info"]


class Finding(Struct, frozen=True):
    """The result of one check: its name, its verdict, what was found and how to fix it."""

    check: str
    verdict: Verdict  # "info" marks a measurement that has no pass or fail threshold
    detail: str
    fix: str = ""  # set for warnings and failures, unless `detail` already names the fix
