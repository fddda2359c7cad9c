"""Applies the patches to a model, in the order of the `series` file."""

import importlib
import logging
from functools import cache
from importlib.resources import files
from typing import Any

from tgi_patches.fingerprint import installed_release, is_recorded, read_records
from tgi_patches.patch import Edits, Patch, PatchContext
from tgi_patches.probe import probe

logger = logging.getLogger(__name__)


class PatchError(Exception):
    """The model needs a patch that does not work with the installed transformers."""


@cache
def read_series() -> dict[str, Patch]:
    lines = files("tgi_patches").joinpath("series").read_text(encoding="utf-8-sig").splitlines()
    names = filter(None, (line.partition("#")[0].strip() for line in lines))
    return {name: importlib.import_module(f"tgi_patches.{name}").PATCH for name in names}


def apply_series(model: Any, context: PatchContext, *, log_level: int = logging.INFO) -> Edits:
    """Applies every patch that concerns the model, and returns the edits so that they can be undone.

    The model does not need weights yet. Fused operators are patched in for its whole family, in this process.
    """
    edits = Edits()
    try:
        for name, patch in read_series().items():
            modules = patch.find(model, context) if patch.covers(installed_release()) else []
            if modules and _should_apply(name, patch, model):
                for module in modules:
                    patch.apply(model, module, context, edits)
                logger.log(log_level, "Patch %s is applied: %s.", name, patch.reason)
    except BaseException:
        edits.undo()
        raise
    return edits


def _should_apply(name: str, patch: Patch, model: Any) -> bool:
    """Returns whether to apply a patch: either its targets are unchanged, or it passes its probe."""
    drifted = [
        str(target) for target in patch.targets if target.applies_to(model) and not is_recorded(target)
    ]
    return not drifted or _passes_probe(name, model.config.get_text_config().model_type, ", ".join(drifted))


@cache
def _passes_probe(name: str, family: str, drifted: str) -> bool:
    patch = read_series()[name]
    outcome = probe(patch, family)
    finding = (
        f"transformers {installed_release()} has changed {drifted}, so patch {name} was probed: {outcome}"
    )
    if outcome.is_needed and outcome.failure and not patch.is_optimization:
        raise PatchError(f"{finding}. Install transformers {' or '.join(read_records())}")
    should_apply = outcome.is_needed and not outcome.failure
    logger.warning("%s. It is %s.", finding, "applied" if should_apply else "skipped")
    return should_apply
