"""Where a model's files are: in a folder, or on the Hub and in its cache. Nothing here needs torch."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors as hub_errors
from msgspec.structs import replace

from tgi_protocol.adapters import CONFIG_NAME, WEIGHTS_NAMES, AdapterFiles
from tgi_protocol.config import Config
from tgi_protocol.errors import StartupError, ValidationError, is_full_disk
from tgi_server.artifacts.manifest import model_folder
from tgi_server.model.download_progress import show_progress, without_progress_bars
from tgi_server.model.hub_cache import find_hub_cache

logger = logging.getLogger(__name__)

SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


class WeightFiles(NamedTuple):
    folder: Path
    names: list[str]

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]

    @property
    def missing(self) -> list[str]:
        return [name for name in self.names if not (self.folder / name).is_file()]


class Repository:
    """Opening one fetches no weights, so that a plan can be refused before they download."""

    def __init__(self, config: Config) -> None:
        self._open(config)
        self.sha = self._commit  # of what the user named
        self.merged_adapter: AdapterFiles | None = None
        self.tokenizer_folder = self.folder
        if not (self.folder / "config.json").is_file() and (self.folder / CONFIG_NAME).is_file():
            self._open_base(config)
        if config.tokenizer_override is not None:
            self.tokenizer_folder = _tokenizer_folder(config, config.tokenizer_override)
        if not (self.folder / "config.json").is_file():
            raise StartupError(f"{self._settings.model_id} has no config.json: name a transformers model.")
        self.weights_folder = Path(config.weights_cache_override or self.folder).expanduser()
        if not self.weights_folder.is_dir():
            raise StartupError(f"--weights-cache-override {self.weights_folder} is not a folder: name one.")

    @property
    def answers_questions(self) -> bool:
        """Whether it is an encoder that finds spans."""
        return "ForQuestionAnswering" in str(read_json(self.folder / "config.json").get("architectures"))

    def _open(self, config: Config) -> None:
        self._settings = config
        self._commit: str | None = None
        if Path(config.model_id).expanduser().is_dir():
            self.folder = model_folder(Path(config.model_id).expanduser())
            if config.revision is not None:
                logger.info("--revision has no effect: %s is a folder.", config.model_id)
        else:
            with without_progress_bars():
                self.folder = _download(config, SMALL_FILES + ["*.py"] * config.trust_remote_code)
            self._commit = self.folder.name

    def _open_base(self, config: Config) -> None:
        described = read_json(self.folder / CONFIG_NAME)
        if not isinstance(base := described.get("base_model_name_or_path"), str) or not base.strip():
            raise StartupError(
                f"{config.model_id} is an adapter that names no base: give it in --lora-adapters."
            )
        try:
            folder = adapter_folder(config, config.model_id, self._commit)
            self.merged_adapter = AdapterFiles.read(folder)
        except ValidationError as error:
            raise StartupError(f"The adapter {config.model_id} cannot be used: {error}.") from None
        logger.info("%s is an adapter, and is merged into %s.", config.model_id, base)
        self._open(replace(config, model_id=base, revision=described.get("revision")))
        if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model")):
            self.tokenizer_folder = self.folder

    def weight_files(self, formats: tuple[str, ...] = (SAFETENSORS, PICKLE)) -> WeightFiles:
        """In the first format that is all here, or else in the first that the Hub has."""
        choices = [self._files_of(name) for name in formats]
        for files in choices:
            if not files.missing:
                return files
        override = self._settings.weights_cache_override
        if self._commit is not None and override is None:
            logger.info("Downloading the weights of %s.", self._settings.model_id)
            for files in choices:
                with show_progress(files.paths, self.folder.parents[1], bars=not self._settings.json_output):
                    _download(self._settings, files.names, self._commit)
                if not files.missing:
                    return files
        owner = self._settings.model_id if override is None else f"--weights-cache-override {override}"
        raise StartupError(
            f"{owner} has no {' or '.join(files.missing[0] for files in choices)}: "
            "give weights as transformers' save_pretrained writes them."
        )

    def _files_of(self, single_name: str) -> WeightFiles:
        # A folder that overrides the weights may hold the shards alone.
        for folder in (self.weights_folder, self.folder):
            index = folder / f"{single_name}.index.json"
            if shards := read_json(index).get("weight_map"):
                if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
                    raise StartupError(f"{index} does not map weights to files: repair or replace it.")
                return WeightFiles(self.weights_folder, sorted(set(shards.values())))
            if (self.weights_folder / single_name).is_file():
                break
        return WeightFiles(self.weights_folder, [single_name])


def _tokenizer_folder(config: Config, path: str) -> Path:
    if Path(path).expanduser().is_dir():
        return Path(path).expanduser()
    with without_progress_bars():
        patterns = SMALL_FILES + ["*.py"] * config.trust_remote_code
        return _download(replace(config, model_id=path, revision=None), patterns, flag="--tokenizer-override")


def adapter_folder(config: Config, path: str, revision: str | None) -> Path:
    if Path(path).expanduser().is_dir():
        return Path(path).expanduser()
    settings = replace(config, model_id=path, revision=revision)
    with without_progress_bars():
        folder = _download(settings, [CONFIG_NAME, WEIGHTS_NAMES[0]], flag="--lora-adapters")
        return (
            folder
            if (folder / WEIGHTS_NAMES[0]).is_file()
            else _download(settings, [WEIGHTS_NAMES[1]], folder.name)
        )


def _download(settings: Config, patterns: list[str], commit: str | None = None, flag: str = "") -> Path:
    cache = find_hub_cache(settings)
    try:
        return Path(
            huggingface_hub.snapshot_download(
                settings.model_id,
                revision=commit or settings.revision,
                cache_dir=cache.folder,
                local_files_only=cache.is_frozen,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
            )
        )
    except Exception as error:
        full = f"the disk of {cache.folder} is full. Free some space, or set HF_HOME."
        cause = full if is_full_disk(error) else _explain(error)
        cause = cause.replace("--model-id", flag).replace("--revision", flag) if flag else cause
        raise StartupError(f"Cannot get {settings.model_id}: {cause}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}): check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({error}): repair or replace it.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object: repair or replace it.")
    return content


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _explain(error: Exception) -> str:
    if isinstance(error, hub_errors.GatedRepoError):
        return "it is gated. Accept its terms on the Hub, and set HF_TOKEN."
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "it has no such revision. Check --revision."
    if isinstance(error, (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError)):
        return "it is neither a folder nor a Hub model. Check --model-id; a private model needs HF_TOKEN."
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        return "it is not in the cache, and the Hub did not supply it. Check --model-id and HF_HUB_OFFLINE."
    return first_line(error)
