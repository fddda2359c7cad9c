"""The frozen configuration that every process of a launch shares."""

from typing import Any

import msgspec
from msgspec.structs import asdict, fields

from tgi_server.config.groups import (
    BLOCK_SIZE_MULTIPLE,
    BucketConfig,
    CacheConfig,
    GaudiConfig,
    LoRAConfig,
    ModelConfig,
    MultimodalConfig,
    ObservabilityConfig,
    ParallelConfig,
    PlatformConfig,
    SamplingConfig,
    SchedulerConfig,
    ServerConfig,
    SupervisionConfig,
    TrainingConfig,
)
from tgi_server.protocol.errors import ConfigError

HIDDEN = "[hidden]"


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """All the settings of a launch, by group. A setting's name is unique across the groups."""

    model: ModelConfig
    platform: PlatformConfig = PlatformConfig()
    parallel: ParallelConfig = ParallelConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    cache: CacheConfig = CacheConfig()
    buckets: BucketConfig = BucketConfig()
    sampling: SamplingConfig = SamplingConfig()
    lora: LoRAConfig = LoRAConfig()
    training: TrainingConfig = TrainingConfig()
    multimodal: MultimodalConfig = MultimodalConfig()
    server: ServerConfig = ServerConfig()
    supervision: SupervisionConfig = SupervisionConfig()
    observability: ObservabilityConfig = ObservabilityConfig()
    gaudi: GaudiConfig = GaudiConfig()

    @classmethod
    def from_settings(cls, **settings: Any) -> "Config":
        """Builds a configuration from settings by name, as flags and `LLM` arguments give them."""
        grouped = group_settings(settings)
        return cls(**{group.name: group.type(**grouped.get(group.name, {})) for group in fields(cls)})

    def settings(self) -> dict[str, Any]:
        """Returns every setting by name."""
        return {name: value for group in asdict(self).values() for name, value in asdict(group).items()}

    def with_settings(self, **changes: Any) -> "Config":
        """Returns a copy in which these settings are changed."""
        return self.from_settings(**self.settings() | changes)

    def __post_init__(self) -> None:
        if not self.model.model_id.strip():
            raise ConfigError("--model-id is empty: give a Hub id or a local folder.")
        if self.cache.block_size is not None and self.cache.block_size % BLOCK_SIZE_MULTIPLE:
            raise ConfigError(
                f"--block-size must be a multiple of 16, such as 128; got {self.cache.block_size}."
            )
        if self.scheduler.max_total_tokens == 1 or self.scheduler.max_batch_total_tokens == 1:
            raise ConfigError(
                "--max-total-tokens and --max-batch-total-tokens must be at least 2: "
                "one token in and one out."
            )
        if self.parallel.num_shard is not None and self.parallel.sharded == (self.parallel.num_shard == 1):
            raise ConfigError(
                f"--sharded {str(self.parallel.sharded).lower()} and --num-shard "
                f"{self.parallel.num_shard} are at odds: "
                "give only the second."
            )
        if self.training.fine_tuning and self.lora.adapter_dir is None:
            raise ConfigError("--fine-tuning needs a folder for its files and jobs: give --adapter-dir.")
        self._require_order("prefill_replicas", "data_parallel_size", strict=True)
        self._require_order("max_input_tokens", "max_total_tokens", strict=True)
        self._require_order("max_input_tokens", "max_batch_total_tokens", strict=True)
        self._require_order("max_total_tokens", "max_batch_total_tokens", strict=False)
        self._require_order("max_batch_prefill_tokens", "max_batch_total_tokens", strict=False)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.shown().items())})"

    @property
    def training_pause(self) -> float:
        given = self.training.training_pause_seconds
        return self.training.training_defer_seconds / 10 if given is None else given

    def shown(self) -> dict[str, Any]:
        """What differs from the defaults, fit for a log or a report."""
        changed = {name: value for name, value in self.settings().items() if value != _DEFAULTS[name]}
        return changed | {"api_key": HIDDEN} if self.server.api_key else changed

    def _require_order(self, lesser: str, greater: str, *, strict: bool) -> None:
        low, high = self.settings()[lesser], self.settings()[greater]
        if low is not None and high is not None and low + strict > high:
            raise ConfigError(
                f"{flag_name(lesser)} ({low}) must be {'below' if strict else 'at most'} "
                f"{flag_name(greater)} ({high}): lower the first or raise the second."
            )


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


# The group of each setting.
SETTING_GROUPS = {field.name: group.name for group in fields(Config) for field in fields(group.type)}
_DEFAULTS = {field.name: field.default for group in fields(Config) for field in fields(group.type)}


def group_settings(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Sorts settings into their groups, which is the form that `msgspec.convert` reads a Config from."""
    grouped: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        if name not in SETTING_GROUPS:
            raise TypeError(f"There is no setting named {name!r}.")
        grouped.setdefault(SETTING_GROUPS[name], {})[name] = value
    return grouped
