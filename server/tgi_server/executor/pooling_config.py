"""Plans an engine whose --model-id is a pooling model, and the pooling models beside any other.

This module imports torch.
"""

from collections.abc import Callable, Sequence

from tgi_server.config.compatibility import refuse_settings
from tgi_server.config.config import SETTING_GROUPS, Config, flag_name
from tgi_server.config.parallel import ParallelLayout
from tgi_server.config.pooling import SIDE_MODELS
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.pooling.checkpoint import PoolingCheckpoint
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.planner import make_pooling_only_plan
from tgi_server.planner.pooling import PoolingPlan, plan_pooling
from tgi_server.planner.specs import ModelSpec
from tgi_server.platforms.interface import Device
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.pooling import PoolingTask

_GENERATOR_GROUPS = ("lora", "training")
_GENERATOR_SETTINGS = (
    *("enable_expert_parallel", "prefill_replicas", "speculate", "decode_buckets", "kv_cache_dtype"),
    *("max_batch_total_tokens", "quant_config", "rope_scaling", "rope_factor", "chat_template"),
    "kv_offload_size",
)


def plan_side_models(
    config: Config, models: Sequence[PoolingCheckpoint], device: Device
) -> tuple[PoolingPlan, ...]:
    specs = (model.spec for model in models)
    return tuple(plan_pooling(config, spec, device.side_spec(spec.model), is_alone=False) for spec in specs)


def pooling_engine_config(
    config: Config, checkpoint: Checkpoint, task: PoolingTask, open_device: Callable[[ModelSpec], Device]
) -> EngineConfig:
    """Returns the configuration of an engine that generates nothing."""
    _refuse_generator_settings(config, task)
    own, others = PoolingCheckpoint(config, checkpoint, task), checkpoint.pooling_models
    checkpoint.pooling_models = [own, *others]
    device = open_device(own.spec.model)
    plans = (
        plan_pooling(config, own.spec, device.spec, is_alone=True),
        *plan_side_models(config, others, device),
    )
    structure = ModelStructure.without_decoder(own.spec.model, checkpoint.full_config.model_type)
    return EngineConfig(config, checkpoint, structure, device, make_pooling_only_plan(config, plans))


def _refuse_generator_settings(config: Config, task: PoolingTask) -> None:
    model_id, given = config.model.model_id, config.non_default_settings()
    if ParallelLayout.of(config).replica_size > 1:
        raise ConfigError(
            f"--num-shard and --pipeline-parallel-size cannot be honoured: {model_id} generates no text, and "
            "such a model runs on one device. For several, give --data-parallel-size."
        )
    unused = (
        name for name in given if name in _GENERATOR_SETTINGS or SETTING_GROUPS[name] in _GENERATOR_GROUPS
    )
    refuse_settings(dict.fromkeys(map(flag_name, unused), True), f"{model_id} generates no text")
    same_task = {flag_name(name): name in given for name, each in SIDE_MODELS.items() if each == task}
    refuse_settings(same_task, f"{model_id} has that task already")
