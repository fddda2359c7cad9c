"""optimum-habana's model classes, for the fallback runner on a card."""

import importlib
import importlib.metadata
import logging

from tgi_server.planner.specs import RunnerKind
from tgi_server.platforms.hpu import bridge
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)

# Its classes differ in how they are called and how they lay out their cache. These two are tested;
# its Bloom, CodeGen and GPT-J have other ways, and so transformers' own serve those.
FAMILIES = ("falcon", "mpt")


def choose_fallback(family: str) -> RunnerKind:
    """Its patch changes transformers for the whole process, and would disconnect the paged attention."""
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
