"""Applies the patches in the order of the series file, reversibly."""

import importlib
import logging
from functools import cache
from importlib.resources import files
from typing import Any

from tgi_patches.fingerprint import installed_release, is_recorded, read_records
from tgi_patches.patch import Edits, Patch, Setting
from tgi_patches.probe import probe

logger = logging.getLogger(__name__)


class PatchError(Exception):
    """The model needs a patch that does not fit the installed transformers."""


@cache
def read_series() -> dict[str, Patch]:
    lines = files("tgi_patches").joinpath("series").read_text(encoding="utf-8-sig").splitlines()
    names = filter(None, (line.partition("#")[0].strip() for line in lines))
    return {name: importlib.import_module(f"tgi_patches.{name}").PATCH for name in names}


def apply_series(model: Any, setting: Setting, *, log_level: int = logging.INFO) -> Edits:
    """The model needs no weights yet. Fused operators are set for its whole family, in this process."""
    edits = Edits()
    try:
        for name, patch in read_series().items():
            parts = patch.find(model, setting) if patch.covers(installed_release()) else []
            if parts and _fits(name, patch, model):
                for part in parts:
                    patch.apply(model, part, setting, edits)
                logger.log(log_level, "Patch %s is applied: %s.", name, patch.reason)
    except BaseException:
        edits.undo()
        raise
    return edits


def _fits(name: str, patch: Patch, model: Any) -> bool:
    drifted = [str(target) for target in patch.targets if target.bears_on(model) and not is_recorded(target)]
    return not drifted or _passes_probe(name, model.config.model_type, ", ".join(drifted))


@cache
def _passes_probe(name: str, family: str, drifted: str) -> bool:
    patch = read_series()[name]
    outcome = probe(patch, family)
    finding = (
        f"transformers {installed_release()} has changed {drifted}, so patch {name} was probed: {outcome}"
    )
    if outcome.is_needed and outcome.fault and not patch.only_for_speed:
        raise PatchError(f"{finding}. Install transformers {' or '.join(read_records())}")
    fits = outcome.is_needed and not outcome.fault
    logger.warning("%s. It is %s.", finding, "applied" if fits else "left out")
    return fits
