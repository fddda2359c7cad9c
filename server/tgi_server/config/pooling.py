"""The settings of the pooling models that a launch serves beside --model-id."""

from pathlib import Path

from tgi_server.config.config import Config
from tgi_server.protocol.pooling import PoolingTask

SIDE_MODELS: dict[str, PoolingTask] = {"embedding_model": "embed", "reranker_model": "rerank"}

# These say where files are and what may run, so they hold for every model of a launch.
_SHARED_SETTINGS = ("trust_remote_code", "huggingface_hub_cache", "random_weights", "json_output")


def side_model_config(config: Config, name: str) -> Config | None:
    """Returns the configuration that opens the model of a setting, given as a folder or as ID[@REVISION]."""
    settings = config.settings()
    if (source := settings[name]) is None:
        return None
    model_id, _, revision = (source, "", "") if Path(source).expanduser().is_dir() else source.partition("@")
    shared = {each: settings[each] for each in _SHARED_SETTINGS}
    return Config.from_settings(model_id=model_id, revision=revision or None, **shared)
