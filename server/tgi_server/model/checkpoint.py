"""A model's files: found on the Hub or in a folder, and read one tensor at a time."""

import codecs
import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from safetensors import SafetensorError, safe_open

from tgi_protocol.config import Config
from tgi_protocol.errors import StartupError
from tgi_server.model.hub_cache import find_hub_cache

logger = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


class Checkpoint:
    """Opening one fetches no weights, so that a plan can be refused before they download."""

    def __init__(self, config: Config) -> None:
        self._settings = config
        self._is_local = Path(config.model_id).expanduser().is_dir()
        self.sha: str | None = None
        if self._is_local:
            self.folder = Path(config.model_id).expanduser()
        else:
            self._cache = find_hub_cache(config)
            with _without_progress_bars():
                self.folder = self._download(_SMALL_FILES + ["*.py"] * config.trust_remote_code)
            self.sha = self.folder.name
        if not (self.folder / "config.json").is_file():
            raise StartupError(f"{config.model_id} has no config.json: name a transformers model.")
        self.model_config = self._load(transformers.AutoConfig, "config.json")
        if getattr(self.model_config, "quantization_config", None):
            raise StartupError(f"{config.model_id} is quantized, which is not supported: use the original.")

    def tokenizer(self) -> Any:
        return self._load(transformers.AutoTokenizer, "tokenizer")

    def eos_ids(self, tokenizer: Any) -> frozenset[int]:
        """Chat models name their end-of-turn token in any one of three files."""
        generation = self._read_json("generation_config.json")
        ids: set[int] = set()
        for value in (
            generation.get("eos_token_id"),
            getattr(self.model_config, "eos_token_id", None),
            tokenizer.eos_token_id,
        ):
            ids.update([value] if isinstance(value, int) else value or [])
        return frozenset(ids)

    def weights(self) -> "WeightReader":
        shards = sorted(set(self._read_json(_WEIGHTS_INDEX).get("weight_map", {}).values())) or [_WEIGHTS]
        if not self._is_local and not all((self.folder / name).is_file() for name in shards):
            logger.info("Downloading the weights of %s.", self._settings.model_id)
            self._download(shards)
        for name in shards:
            if not (self.folder / name).is_file():
                raise StartupError(
                    f"{self._settings.model_id} has no {name}. Only safetensors weights are read: "
                    "save_pretrained writes them."
                )
        return WeightReader([self.folder / name for name in shards])

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON ({error}): repair or replace it.") from None

    def _load(self, auto_class: Any, what: str) -> Any:
        try:
            with _readable_copy(self.folder) as folder:
                return auto_class.from_pretrained(folder, trust_remote_code=self._settings.trust_remote_code)
        except Exception as error:
            hint = " Give --trust-remote-code to run it." if "trust_remote_code" in str(error) else ""
            raise StartupError(
                f"Cannot read the {what} of {self._settings.model_id}: {_first_line(error)}{hint}"
            ) from None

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
            raise StartupError(f"Cannot get {settings.model_id}: {_explain(error)}") from None


class WeightReader:
    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    self._files.update(dict.fromkeys(file.keys(), path))
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is damaged ({error}): delete it and fetch it again.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str) -> torch.Tensor:
        # Opened anew each time: a mapping that stayed open would keep every page read so far resident.
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextlib.contextmanager
def _readable_copy(folder: Path) -> Iterator[Path]:
    """The folder itself, or a copy without the byte-order marks that transformers rejects."""
    marked = {path for path in folder.glob("*") if path.suffix in (".json", ".jinja") and _has_bom(path)}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path in marked:
                Path(scratch, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def _has_bom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _explain(error: Exception) -> str:
    if isinstance(error, hub_errors.GatedRepoError):
        return "it is gated. Accept its terms on the Hub, and set HF_TOKEN."
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return "it has no such revision. Check --revision."
    if isinstance(error, (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError)):
        return "it is neither a folder nor a Hub model. Check --model-id; a private model needs HF_TOKEN."
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        return "it is not in the cache, and the Hub did not supply it. Check --model-id and HF_HUB_OFFLINE."
    return _first_line(error)


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
