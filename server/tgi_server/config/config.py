"""The frozen configuration that every process of a launch shares, and the table of all its settings."""

from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, fields

from tgi_server.config import groups
from tgi_server.protocol.adapters import AdapterSource
from tgi_server.protocol.errors import ConfigError

HIDDEN = "[hidden]"


class Config(Struct, frozen=True, kw_only=True):
    """All the settings of a launch, by group. A setting's name is unique across the groups.

    It checks that the values agree with one another. `check_compatibility` checks that the features do.
    """

    model: groups.ModelConfig
    platform: groups.PlatformConfig = groups.PlatformConfig()
    parallel: groups.ParallelConfig = groups.ParallelConfig()
    scheduler: groups.SchedulerConfig = groups.SchedulerConfig()
    cache: groups.CacheConfig = groups.CacheConfig()
    buckets: groups.BucketConfig = groups.BucketConfig()
    sampling: groups.SamplingConfig = groups.SamplingConfig()
    lora: groups.LoRAConfig = groups.LoRAConfig()
    training: groups.TrainingConfig = groups.TrainingConfig()
    multimodal: groups.MultimodalConfig = groups.MultimodalConfig()
    pooling: groups.PoolingConfig = groups.PoolingConfig()
    server: groups.ServerConfig = groups.ServerConfig()
    supervision: groups.SupervisionConfig = groups.SupervisionConfig()
    observability: groups.ObservabilityConfig = groups.ObservabilityConfig()
    gaudi: groups.GaudiConfig = groups.GaudiConfig()

    @classmethod
    def from_settings(cls, **settings: Any) -> "Config":
        """Builds a configuration from parsed settings by name. `read_values` takes a user's values."""
        grouped = group_settings(settings)
        return cls(**{name: group(**grouped.get(name, {})) for name, group in GROUPS.items()})

    def settings(self) -> dict[str, Any]:
        """Returns every setting by name."""
        return {name: value for group in asdict(self).values() for name, value in asdict(group).items()}

    def with_settings(self, **changes: Any) -> "Config":
        """Returns a copy in which these settings are changed."""
        return self.from_settings(**self.settings() | changes)

    def non_default_settings(self) -> dict[str, Any]:
        """Returns the settings that differ from their defaults, with the API keys hidden."""
        changed = {name: value for name, value in self.settings().items() if value != SETTINGS[name].default}
        return changed | {"api_key": HIDDEN} if self.server.api_key else changed

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names under which the base model is served. Replies have the first."""
        return self.server.served_model_name or (self.model.model_id,)

    @property
    def training_pause(self) -> float:
        """The seconds for which training may pause a stream."""
        seconds = self.training.training_pause_seconds
        return self.training.training_defer_seconds / 10 if seconds is None else seconds

    def __repr__(self) -> str:
        return (
            f"Config({', '.join(f'{name}={value!r}' for name, value in self.non_default_settings().items())})"
        )

    def __post_init__(self) -> None:
        block_size, sharded, num_shard = self.cache.block_size, self.parallel.sharded, self.parallel.num_shard
        if not self.model.model_id.strip():
            raise ConfigError("--model-id is empty: give a Hub id or a local folder.")
        if block_size is not None and block_size % groups.BLOCK_SIZE_MULTIPLE:
            raise ConfigError(f"--block-size must be a multiple of 16, such as 128; got {block_size}.")
        if self.scheduler.max_total_tokens == 1 or self.scheduler.max_batch_total_tokens == 1:
            raise ConfigError(
                "--max-total-tokens and --max-batch-total-tokens must be at least 2: "
                "one token in and one out."
            )
        if num_shard is not None and sharded == (num_shard == 1):
            raise ConfigError(
                f"--sharded {str(sharded).lower()} and --num-shard {num_shard} are at odds: "
                "give only the second."
            )
        if self.cache.kv_offload_size and not self.cache.prefix_caching:
            raise ConfigError(
                "--kv-offload-size cannot be honoured with --prefix-caching false, as it holds only the "
                "prefix cache. Remove one of them."
            )
        if self.scheduler.draft_model == "":
            raise ConfigError("--draft-model is empty: give a Hub id, a local folder or mtp.")
        if self.scheduler.draft_model and not self.scheduler.speculate:
            raise ConfigError("--draft-model needs the number of draft tokens: give --speculate, such as 3.")
        if self.scheduler.draft_quantize and not self.scheduler.draft_model:
            raise ConfigError("--draft-quantize cannot be honoured without --draft-model. Remove it.")
        if self.training.fine_tuning and self.lora.adapter_dir is None:
            raise ConfigError("--fine-tuning needs a folder for its files and jobs: give --adapter-dir.")
        for name in self.server.served_model_name:
            if any(AdapterSource.parse(entry).name == name for entry in self.lora.lora_adapters):
                raise ConfigError(f"--served-model-name {name} is also an adapter's name: change one.")
        _require_order(self.parallel, "prefill_replicas", "data_parallel_size", strict=True)
        _require_order(self.scheduler, "max_input_tokens", "max_total_tokens", strict=True)
        _require_order(self.scheduler, "max_input_tokens", "max_batch_total_tokens", strict=True)
        _require_order(self.scheduler, "max_total_tokens", "max_batch_total_tokens", strict=False)
        _require_order(self.scheduler, "max_batch_prefill_tokens", "max_batch_total_tokens", strict=False)


def _require_order(group: Struct, lesser: str, greater: str, *, strict: bool) -> None:
    low, high = getattr(group, lesser), getattr(group, greater)
    if low is not None and high is not None and low + strict > high:
        raise ConfigError(
            f"{flag_name(lesser)} ({low}) must be {'below' if strict else 'at most'} "
            f"{flag_name(greater)} ({high}): lower the first or raise the second."
        )


class Setting(NamedTuple):
    """One field of one group."""

    name: str
    group: str
    type: Any
    default: Any
    option: groups.Option


GROUPS = {field.name: field.type for field in fields(Config)}
SETTINGS = {
    field.name: Setting(field.name, name, field.type, field.default, field.type.__metadata__[-1])
    for name, group in GROUPS.items()
    for field in fields(group)
}
SETTING_GROUPS = {name: setting.group for name, setting in SETTINGS.items()}


def settings_tagged(tag: groups.Tag) -> tuple[str, ...]:
    """Returns the names of the settings that have this tag."""
    return tuple(name for name, setting in SETTINGS.items() if tag in setting.option.tags)


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def group_settings(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Sorts settings into their groups, which is the form that `msgspec.convert` reads a Config from."""
    grouped: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        if name not in SETTINGS:
            raise TypeError(f"There is no setting named {name!r}.")
        grouped.setdefault(SETTING_GROUPS[name], {})[name] = value
    return grouped
