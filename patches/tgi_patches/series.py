"""Applies the patches in the order of the series file, reversibly."""

import importlib
import logging
import sys
from collections.abc import Callable
from functools import reduce
from importlib.resources import files
from typing import Any

from tgi_patches.patch import FusedOperators, Patch

logger = logging.getLogger(__name__)


def read_series() -> dict[str, Patch]:
    lines = files("tgi_patches").joinpath("series").read_text(encoding="utf-8-sig").splitlines()
    names = filter(None, (line.partition("#")[0].strip() for line in lines))
    return {name: importlib.import_module(f"tgi_patches.{name}").PATCH for name in names}


def apply_series(operators: FusedOperators) -> Callable[[], None]:
    """Patches the families that are imported, for the whole process. Returns the function that undoes it."""
    originals: list[tuple[Any, str, Any]] = []
    for name, patch in read_series().items():
        for target in patch.targets:
            if (module := sys.modules.get(target.module)) is None:
                continue
            *path, attribute = target.attribute.split(".")
            owner = reduce(getattr, path, module)
            originals.append((owner, attribute, getattr(owner, attribute)))
            setattr(owner, attribute, patch.make_replacement(operators))
            logger.info(
                "Patch %s replaces %s of %s: %s.", name, target.attribute, target.family, patch.reason
            )

    def undo() -> None:
        while originals:
            setattr(*originals.pop())

    return undo
