"""Reads the files in which sentence-transformers says how a checkpoint's results are made."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from tgi_server.model.files.repository import Repository, read_json
from tgi_server.protocol.errors import StartupError

T = TypeVar("T")
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# The flags of earlier releases, in the order in which their results are joined.
_MODE_BY_FLAG: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
_PLAIN_TASKS = ("feature-extraction", "sequence-classification")
_EMBEDDING = "sentence_embedding"


class Dense(Struct, frozen=True):
    """A linear layer and an activation, after the pooling."""

    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    module_input_name: str = _EMBEDDING
    use_residual: bool = False
    weights: str = ""  # the file, within the repository


class SentenceSettings(Struct, frozen=True, kw_only=True):
    """The settings of the whole model and of its first module. Each field has the name that its file has."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None
    transformer_task: str = _PLAIN_TASKS[0]
    modality_config: dict[str, Any] = {}
    model_type: str = "SentenceTransformer"


class SentenceFiles(Struct, frozen=True, kw_only=True):
    """What a checkpoint's modules do after the transformer. Without such files, `modes` is empty."""

    settings: SentenceSettings = SentenceSettings()
    modes: tuple[PoolingMode, ...] = ()
    pools_prompt: bool = True
    layers: tuple[Dense | None, ...] = ()  # None normalizes
    normalizes: bool = False  # at the end, which is not among `layers`


class _Module(Struct):
    type: str
    path: str = ""


class _Pooling(Struct):
    pooling_mode: PoolingMode | tuple[PoolingMode, ...] | None = None
    include_prompt: bool = True


def read_sentence_files(repository: Repository) -> SentenceFiles:
    """Returns what the files say, or refuses a module that would not be run."""
    folder = repository.folder
    stored = read_json(folder / "config_sentence_transformers.json") | read_json(
        folder / "sentence_bert_config.json"
    )
    settings = _convert(stored, SentenceSettings, folder / "sentence_bert_config.json")
    if settings.transformer_task not in _PLAIN_TASKS or "message" in settings.modality_config:
        raise _unsupported(
            repository, f"its inputs or its task `{settings.transformer_task:.40}` are not plain text's"
        )
    if settings.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise _unsupported(
            repository, f"it is a {settings.model_type:.40}, which gives no single dense vector"
        )
    modes: tuple[PoolingMode, ...] = ()
    layers: list[Dense | None] = []
    pools_prompt = True
    for module in _read_modules(folder / "modules.json"):
        kind = module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else ""
        if kind == "Pooling" and not modes:
            modes, pools_prompt = _read_pooling(_config_path(repository, module))
        elif kind == "Dense" and modes:
            layers.append(_read_dense(repository, module))
        elif kind == "Normalize" and modes:
            layers.append(None)
        elif not (kind == "Dropout" or (kind == "Transformer" and module.path in ("", "."))):
            raise _unsupported(
                repository, f"its modules.json has `{module.type:.100}`, which is not run here"
            )
    normalizes = layers[-1:] == [None]
    return SentenceFiles(
        settings=settings,
        modes=modes,
        pools_prompt=pools_prompt,
        layers=tuple(layers[: len(layers) - normalizes]),
        normalizes=normalizes,
    )


def fetch_sentence_files(repository: Repository) -> list[Path]:
    """Returns the path of each of these files that the checkpoint has, with its dense layers' weights."""
    names = ["modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"]
    for module in _read_modules(repository.folder / "modules.json"):
        names += [f"{module.path}/config.json", _weights_name(repository, module)]
    return [repository.fetch_file(name) for name in names if repository.has_file(name)]


def _weights_name(repository: Repository, module: _Module) -> str:
    return next(filter(repository.has_file, (f"{module.path}/{name}" for name in _WEIGHT_NAMES)), "")


def _read_modules(path: Path) -> list[_Module]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Module]) if path.is_file() else []
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"{path} cannot be read ({error}): repair or replace it.") from None


def _read_pooling(path: Path) -> tuple[tuple[PoolingMode, ...], bool]:
    content = read_json(path)
    pooling = _convert(content, _Pooling, path)
    flagged = tuple(mode for flag, mode in _MODE_BY_FLAG.items() if content.get(flag))
    modes = (pooling.pooling_mode,) if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    return modes or flagged or ("mean",), pooling.include_prompt


def _read_dense(repository: Repository, module: _Module) -> Dense:
    path = _config_path(repository, module)
    dense = _convert(read_json(path) | {"weights": _weights_name(repository, module)}, Dense, path)
    if dense.module_input_name != _EMBEDDING or dense.use_residual:
        raise _unsupported(repository, f"its module {module.path:.40} is not a plain layer on the embedding")
    return dense


def _config_path(repository: Repository, module: _Module) -> Path:
    if not repository.has_file(name := f"{module.path}/config.json"):
        raise StartupError(
            f"{repository.source_name} has no {name:.100}, which modules.json names: copy the whole model."
        )
    return repository.fetch_file(name)


def _convert(content: dict[str, Any], kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} cannot be used ({error}): repair or replace it.") from None


def _unsupported(repository: Repository, cause: str) -> StartupError:
    return StartupError(f"{repository.source_name} cannot be served: {cause}. Choose another model.")
