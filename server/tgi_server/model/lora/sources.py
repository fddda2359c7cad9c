"""The adapters that the launch names, and the slots that they call for."""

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
    found = {}
    for name, path, revision in map(AdapterSource.parse, config.lora.lora_adapters):
        try:
            found[name] = AdapterFiles.read(adapter_folder(config, path, revision))
        except ValidationError as error:
            raise _unfit(name, error) from None
    return found


@contextlib.contextmanager
def given_at_start(name: str) -> Iterator[None]:
    """Turns the refusal of an adapter into a start-up error that names it."""
    try:
        yield
    except ValidationError as error:
        raise _unfit(name, error) from None


def plan_adapters(config: Config, model: ModelSpec, given: dict[str, AdapterFiles]) -> LoRASpec:
    """If none can come later, the slots are no more and no larger than these need."""
    names, rank = set[str](), 0
    for name, files in given.items():
        with given_at_start(name):
            lora = read_lora(files, model.linears_by_name)
        names, rank = names | {*lora.layers}, max(rank, lora.rank)
        if lora.rank > (config.lora.max_lora_rank or lora.rank):
            raise ConfigError(f"The adapter {name} has rank {lora.rank}: raise --max-lora-rank to that.")
    if config.lora.adapter_dir is None:
        return LoRASpec(min(config.lora.max_loras, len(given)), rank, frozenset(names))
    rank = config.lora.max_lora_rank or max(rank, _DEFAULT_RANK)
    every = frozenset(linear.name for linear in model.linears)
    length = min(
        config.training.max_training_tokens, model.max_positions or config.training.max_training_tokens
    )
    return LoRASpec(
        config.lora.max_loras,
        rank,
        every,
        length * config.training.fine_tuning,
        config.training.training_shares_passes,
    )


def _unfit(name: str, error: ValidationError) -> ConfigError:
    return ConfigError(f"The adapter {name} cannot be used: {error}.")
