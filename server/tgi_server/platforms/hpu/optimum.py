"""Lets the fallback runner use optimum-habana's model classes on Gaudi."""

import importlib
import importlib.metadata
import logging

from tgi_server.planner.specs import RunnerKind
from tgi_server.platforms.hpu import bridge
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)

# optimum-habana's classes differ in their signatures and KV cache layouts. These two families are tested.
# Its Bloom, CodeGen and GPT-J follow other conventions, so those use transformers' own classes.
FAMILIES = ("falcon", "mpt")


def choose_fallback(family: str) -> RunnerKind:
    """Chooses whose model classes the fallback runner uses, and activates optimum-habana's if chosen.

    Call this only for a model that needs the fallback runner: optimum-habana patches transformers for the
    whole process, which would disconnect paged attention.
    """
    if not (bridge.is_in_use() and any(importlib.metadata.distributions(name="optimum-habana"))):
        return "dense"
    if family not in FAMILIES:
        logger.info("optimum-habana is used only for %s.", ", ".join(FAMILIES))
        return "dense"
    try:
        importlib.import_module("optimum.habana.transformers.modeling_utils").adapt_transformers_to_gaudi()
    except Exception as error:
        raise StartupError(
            f"optimum-habana is installed, and does not load ({type(error).__name__}: {error}): "
            'run `pip install ".[optimum-habana]"` in a new environment, or uninstall it.'
        ) from None
    return "optimum-habana"
