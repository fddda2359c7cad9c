"""Settings that a model or a device cannot honour. Each is refused by name, before the weights download."""

from collections.abc import Mapping

from tgi_protocol.config import Config
from tgi_protocol.errors import ConfigError
from tgi_server.plan.facts import ModelFacts


def refuse_settings(given: Mapping[str, object], cause: str) -> None:
    for name in filter(given.__getitem__, given):
        raise ConfigError(f"{name} cannot be honoured: {cause}. Remove it.")


def sharing_settings(config: Config) -> dict[str, object]:
    """Those that reach into a model's layers or its cache from outside a step."""
    return {
        "--num-shard": (config.num_shard or 1) > 1,
        "--pipeline-parallel-size": config.pipeline_parallel_size > 1,
        "--prefill-replicas": config.prefill_replicas,
        "--lora-adapters": config.lora_adapters,
        "--adapter-dir": config.adapter_dir,
    }


def check_model(config: Config, model: ModelFacts) -> None:
    if model.vision:
        refuse_settings({"--fine-tuning": config.fine_tuning}, "a vision model cannot be trained here")
    if model.is_dense:
        given = sharing_settings(config) | {
            "--speculate": config.speculate,
            "--kv-cache-dtype": config.kv_cache_dtype,
            "--prefill-buckets": config.prefill_buckets,
            "--decode-buckets": config.decode_buckets,
            "--minimal-buckets": config.minimal_buckets,
            "--execution compile": config.execution == "compile",
            "QUANT_CONFIG": config.quant_config,
        }
        refuse_settings(given, f"the model runs on {model.runner_reason}")
