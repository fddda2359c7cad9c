"""The only module that touches the process's environment."""

import os
from collections.abc import Mapping
from pathlib import Path


def variables() -> dict[str, str]:
    """A blank value counts as unset, as `-e NAME=` and Helm templates mean it."""
    return {name: value.strip() for name, value in os.environ.items() if value.strip()}


def export(values: Mapping[str, str], *, override: bool = True) -> None:
    """For libraries that take settings only from the environment, as they are imported."""
    for name, value in values.items():
        if override or name not in os.environ:
            os.environ[name] = value


def default_cache_folder() -> Path:
    return Path(variables().get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tgi-hpu"


def cxx_compiler() -> str | None:
    return variables().get("CXX")
