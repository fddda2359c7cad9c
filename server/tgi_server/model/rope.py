"""--rope-scaling and --rope-factor, as a change to the model's configuration."""

import logging
from typing import Any

from tgi_server.config.config import Config
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")


def scale_rope(model_config: Any, config: Config) -> None:
    """As in TGI, either flag alone will do, and the model's own scaling is replaced."""
    if config.model.rope_scaling is None and config.model.rope_factor is None:
        return
    factor = float(config.model.rope_factor or 1)
    scaling = {"rope_type": "linear", "factor": factor}
    own = getattr(model_config, "rope_parameters", None) or {}
    if "rope_theta" in own:
        model_config.rope_parameters = {key: own[key] for key in _UNSCALED_KEYS if key in own} | scaling
    elif not own and hasattr(model_config, "rope_theta") and hasattr(model_config, "rope_scaling"):
        own = model_config.rope_scaling or {}  # transformers 4
        model_config.rope_scaling = scaling | {"type": "linear"}
    else:
        raise ConfigError(
            f"--rope-scaling and --rope-factor cannot be honoured: a {model_config.model_type} model "
            "has no RoPE that all its layers share. Remove them."
        )
    if (kind := own.get("rope_type", own.get("type", "default"))) != "default":
        logger.warning("--rope-scaling replaces the %s scaling that the model was trained with.", kind)
    trained = own.get("original_max_position_embeddings") or model_config.max_position_embeddings
    model_config.max_position_embeddings = int(trained * factor)
