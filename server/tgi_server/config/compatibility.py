"""Settings that a model or a device cannot honour. Each is refused by name, before the weights download."""

from collections.abc import Mapping

from tgi_server.config.config import Config
from tgi_server.protocol.errors import ConfigError


def refuse_settings(given: Mapping[str, object], cause: str) -> None:
    for name in filter(given.__getitem__, given):
        raise ConfigError(f"{name} cannot be honoured: {cause}. Remove it.")


def sharing_settings(config: Config) -> dict[str, object]:
    """Those that reach into a model's layers or its cache from outside a step."""
    return {
        "--num-shard": (config.parallel.num_shard or 1) > 1,
        "--pipeline-parallel-size": config.parallel.pipeline_parallel_size > 1,
        "--prefill-replicas": config.parallel.prefill_replicas,
        "--lora-adapters": config.lora.lora_adapters,
        "--adapter-dir": config.lora.adapter_dir,
    }
