"""Fetches the adapters of --lora-adapters, and sizes the LoRA slots."""

import contextlib
from collections.abc import Iterator

from tgi_server.config.config import Config
from tgi_server.model.files.repository import adapter_folder
from tgi_server.model.lora.peft_format import read_lora
from tgi_server.planner.specs import LoRASpec, ModelSpec
from tgi_server.protocol.adapters import AdapterFiles, AdapterSource
from tgi_server.protocol.errors import ConfigError, ValidationError

_DEFAULT_RANK = 16


def fetch_adapters(config: Config) -> dict[str, AdapterFiles]:
    """Returns the files of each adapter of --lora-adapters, downloading them if need be."""
    adapters = {}
    for name, path, revision in map(AdapterSource.parse, config.lora.lora_adapters):
        with adapter_startup_errors(name):
            adapters[name] = AdapterFiles.read(adapter_folder(config, path, revision))
    return adapters


@contextlib.contextmanager
def adapter_startup_errors(name: str) -> Iterator[None]:
    """Turns the refusal of an adapter into a start-up error that names it."""
    try:
        yield
    except ValidationError as error:
        raise ConfigError(f"The adapter {name} cannot be used: {error}.") from None


def plan_adapters(config: Config, model: ModelSpec, adapters: dict[str, AdapterFiles]) -> LoRASpec:
    """Sizes the LoRA slots. If no adapter can be added later, they fit just these."""
    names, rank = set[str](), 0
    for name, files in adapters.items():
        with adapter_startup_errors(name):
            lora = read_lora(files, model.linears_by_name)
        names, rank = names | {*lora.layers}, max(rank, lora.rank)
        if lora.rank > (config.lora.max_lora_rank or lora.rank):
            raise ConfigError(f"The adapter {name} has rank {lora.rank}: raise --max-lora-rank to that.")
    if config.lora.adapter_dir is None and not config.lora.enable_lora:
        return LoRASpec(min(config.lora.max_loras, len(adapters)), rank, frozenset(names))
    training = config.training
    training_tokens = min(training.max_training_tokens, model.max_positions or training.max_training_tokens)
    return LoRASpec(
        config.lora.max_loras,
        config.lora.max_lora_rank or max(rank, _DEFAULT_RANK),
        frozenset(linear.name for linear in model.linears),
        training_tokens if training.fine_tuning else 0,
        training.training_shares_passes,
    )
