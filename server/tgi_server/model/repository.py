"""Where a model's files are: in a folder, or on the Hub and in its cache. Nothing here needs torch."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tgi_protocol.config import Config
from tgi_protocol.errors import StartupError, is_full_disk
from tgi_server.model.download_progress import show_progress, without_progress_bars
from tgi_server.model.hub_cache import find_hub_cache

logger = logging.getLogger(__name__)

SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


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
        self._settings = config
        self.sha: str | None = None
        if Path(config.model_id).expanduser().is_dir():
            self.folder = Path(config.model_id).expanduser()
            if config.revision is not None:
                logger.info("--revision has no effect: %s is a folder.", config.model_id)
        else:
            self._cache = find_hub_cache(config)
            with without_progress_bars():
                self.folder = self._download(_SMALL_FILES + ["*.py"] * config.trust_remote_code)
            self.sha = self.folder.name
        if not (self.folder / "config.json").is_file():
            if (self.folder / "adapter_config.json").is_file():
                raise StartupError(f"{config.model_id} is an adapter: merge it into its base model first.")
            raise StartupError(f"{config.model_id} has no config.json: name a transformers model.")
        self.weights_folder = Path(config.weights_cache_override or self.folder).expanduser()
        if not self.weights_folder.is_dir():
            raise StartupError(f"--weights-cache-override {self.weights_folder} is not a folder: name one.")

    def weight_files(self, formats: tuple[str, ...] = (SAFETENSORS, PICKLE)) -> WeightFiles:
        """In the first format that is all here, or else in the first that the Hub has."""
        choices = [self._files_of(name) for name in formats]
        for files in choices:
            if not files.missing:
                return files
        override = self._settings.weights_cache_override
        if self.sha is not None and override is None:
            logger.info("Downloading the weights of %s.", self._settings.model_id)
            for files in choices:
                with show_progress(files.paths, self.folder.parents[1], bars=not self._settings.json_output):
                    self._download(files.names)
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

    def _download(self, patterns: list[str]) -> Path:
        settings = self._settings
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    settings.model_id,
                    revision=self.sha or settings.revision,
                    cache_dir=self._cache.folder,
                    local_files_only=self._cache.is_frozen,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                )
            )
        except Exception as error:
            full = f"the disk of {self._cache.folder} is full. Free some space, or set HF_HOME."
            cause = full if is_full_disk(error) else _explain(error)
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
