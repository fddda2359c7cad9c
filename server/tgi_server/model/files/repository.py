"""Locates and reads a model's files, in a folder or on the Hub. Nothing here imports torch."""

import codecs
import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tgi_server.config.config import Config
from tgi_server.model.artifacts.manifest import is_artifact, read_manifest
from tgi_server.model.files.snapshot import (
    Snapshot,
    matching,
    names_in,
    open_snapshot,
    show_download_progress,
    without_progress_bars,
)
from tgi_server.model.files.weight_files import (
    INDEX_SUFFIX,
    PICKLE,
    SAFETENSORS,
    WeightFiles,
    other_weights,
    standard_weights,
)
from tgi_server.protocol.adapters import CONFIG_NAME, WEIGHTS_NAMES, AdapterFiles
from tgi_server.protocol.errors import StartupError, ValidationError

logger = logging.getLogger(__name__)

ADDITIONAL_TEMPLATES = "additional_chat_templates/*.jinja"
_MODULE_FILES = "[0-9]*_*/*.json"  # of sentence-transformers, such as 1_Pooling/config.json
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", ADDITIONAL_TEMPLATES, _MODULE_FILES]
VOCABULARY_FILES = ("tokenizer.*json", "vocab*", "tekken*.json", "*.model", "*.tiktoken")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer*", "merges.txt", "*tokens*.json", "chat_template.*", ADDITIONAL_TEMPLATES),
)
# Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")
_LFS_POINTER = b"version https://git-lfs"


class Repository:
    """The files of --model-id. If that is a LoRA adapter, these are its base model's, with `merged_adapter`
    set.

    Opening a repository fetches none of the model's weights, so that a plan can be refused before they
    download.
    """

    def __init__(self, config: Config) -> None:
        self._open(config)
        if self._snapshot.commit is None and config.model.revision is not None:
            logger.info("--revision has no effect: %s is a folder.", config.model.model_id)
        self.sha = self._snapshot.commit  # the commit of --model-id, even if that is an adapter
        self.merged_adapter: AdapterFiles | None = None
        self.tokenizer_folder = self.folder
        if self._is_adapter():
            self._open_adapter(config)
        if config.model.tokenizer_override is not None:
            self.tokenizer_folder = _tokenizer_folder(config, config.model.tokenizer_override)
        if not (self.folder / "config.json").is_file():
            raise StartupError(
                f"{self._settings.model.model_id} has no config.json: name a transformers model."
            )
        self.weights_folder = Path(config.model.weights_cache_override or self.folder).expanduser()
        if not self.weights_folder.is_dir():
            raise StartupError(f"--weights-cache-override {self.weights_folder} is not a folder: name one.")

    def has_file(self, name: str) -> bool:
        return name in self._snapshot.names

    def fetch_file(self, name: str) -> Path:
        """Returns the path of one of the model's files, and downloads it if necessary."""
        with without_progress_bars():
            self._snapshot.fetch([name])
        return self.folder / name

    @property
    def source_name(self) -> str:
        """The model's Hub id or path. For an artifact, it is that of the model that was exported."""
        folder = Path(self._settings.model.model_id).expanduser()
        if is_artifact(folder):
            return read_manifest(folder).source.partition("@")[0]
        return self._settings.model.model_id

    def config_json(self) -> dict[str, Any]:
        """Returns the content of config.json, with --config-override applied."""
        override = json.loads(self._settings.model.config_override or "{}")
        return read_json(self.folder / "config.json") | override

    def quantization(self) -> Any:
        """Returns the quantization settings in transformers' form, from any place that it or TGI reads."""
        config = self.config_json()
        text_config = config.get("text_config")
        settings = (
            config.get("quantization_config")
            or (text_config.get("quantization_config") if isinstance(text_config, dict) else None)
            or config.get("compression_config")
        )
        for name in QUANTIZATION_FILES if not settings else ():
            # Other tools use these file names too.
            if (content := read_json(self.folder / name)).keys() & {"bits", "w_bit"}:
                return _with_quant_method(content)
        return _with_quant_method(settings) if isinstance(settings, dict) else settings

    @property
    def is_stored_in_fp8(self) -> bool:
        settings = self.quantization()
        return isinstance(settings, dict) and (
            settings.get("quant_method") in ("fp8", "fbgemm_fp8")
            or settings.get("format") == "float-quantized"
        )

    def weight_files(self, formats: tuple[str, ...] = (SAFETENSORS, PICKLE)) -> WeightFiles:
        """Returns the weights in the first of `formats` that is complete on disk, or else downloads them."""
        override = self._settings.model.weights_cache_override
        names = self._snapshot.names if override is None else names_in(self.weights_folder)
        choices = []
        for files in self._weight_choices(names, formats):
            if not files.missing:
                return self._accept(files)
            choices.append(files)
        for files in choices:
            if self._snapshot.commit is not None and names.issuperset(files.names):
                logger.info("Downloading the weights of %s.", self._settings.model.model_id)
                bars = not self._settings.observability.json_output
                with show_download_progress(files.paths, self.folder.parents[1], bars=bars):
                    self._snapshot.fetch(files.names)
                return self._accept(files)
        source_name = (
            self._settings.model.model_id if override is None else f"--weights-cache-override {override}"
        )
        absent = [name for files in choices for name in files.names if name not in names]
        advice = "give weights as transformers' save_pretrained writes them"
        if self._snapshot.is_from_cache and override is None:
            advice = "fetch them with `text-generation-server download-weights`, where the Hub can be reached"
        raise StartupError(f"{source_name} has no {absent[0] if absent else ' or '.join(formats)}: {advice}.")

    def _accept(self, files: WeightFiles) -> WeightFiles:
        if files.folder == self.folder:
            self._snapshot.mark_complete()
        return files

    def _open(self, config: Config) -> None:
        self._settings = config
        self._snapshot = open_snapshot(config, _small_files(config))
        self.folder = self._snapshot.folder

    def _is_adapter(self) -> bool:
        """Returns whether the snapshot is a LoRA adapter. Trainers often save a config.json beside one."""
        names = self._snapshot.names
        return CONFIG_NAME in names and ("config.json" not in names or not names.isdisjoint(WEIGHTS_NAMES))

    def _open_adapter(self, config: Config) -> None:
        adapter, adapter_config = self._snapshot, read_json(self.folder / CONFIG_NAME)
        try:
            self.merged_adapter = AdapterFiles.read(_fetch_adapter(adapter))
        except ValidationError as error:
            raise StartupError(f"The adapter {config.model.model_id} cannot be used: {error}.") from None
        # As in transformers, a local folder that has a whole model beside the adapter is its own base.
        if adapter.commit is None and "config.json" in adapter.names and other_weights(adapter.names):
            logger.warning(
                "%s holds both a model and an adapter, which is merged into it. "
                "If those weights include the adapter already, remove %s.",
                config.model.model_id,
                CONFIG_NAME,
            )
            return
        if not isinstance(base := adapter_config.get("base_model_name_or_path"), str) or not base.strip():
            raise StartupError(
                f"{config.model.model_id} is an adapter that names no base: give it in --lora-adapters."
            )
        logger.info("%s is an adapter, and is merged into %s.", config.model.model_id, base)
        try:
            self._open(config.with_settings(model_id=base, revision=adapter_config.get("revision")))
        except StartupError as error:
            raise StartupError(
                f"{config.model.model_id} is an adapter, and its base is not available. {error} "
                "Or name the base in --model-id, and the adapter in --lora-adapters."
            ) from None
        if self._is_adapter():
            raise StartupError(
                f"The base of {config.model.model_id}, {base}, is an adapter too: merge it with PEFT."
            )
        if not matching(adapter.names, VOCABULARY_FILES):
            self.tokenizer_folder = self.folder

    def _weight_choices(self, names: frozenset[str], formats: tuple[str, ...]) -> Iterator[WeightFiles]:
        """Yields the standard files of each format or, failing those, weight files with other names."""
        named = read_json(self.folder / "config.json").get("transformers_weights")
        if _is_inside_folder(named) and (files := standard_weights(names, [str(named)], self._shards)):
            yield WeightFiles(self.weights_folder, files)
            return
        has_standard_files = False
        suffixes = {PurePosixPath(name).suffix for name in names}
        for name in (each for each in formats if PurePosixPath(each).suffix in suffixes):
            if files := standard_weights(names, (name, name + INDEX_SUFFIX), self._shards):
                has_standard_files = True
                yield WeightFiles(self.weights_folder, files)
        if has_standard_files:
            return
        # AutoGPTQ records which of a folder's files its settings belong to.
        stem = read_json(self.folder / QUANTIZATION_FILES[0]).get("model_file_base_name")
        with_stem = [name for name in names if Path(name).stem == stem]
        if files := other_weights(with_stem) or other_weights(names):
            yield WeightFiles(self.weights_folder, files, is_guess=True)

    def _shards(self, index_name: str) -> list[str]:
        # A folder that overrides the weights may hold the shards alone.
        for index in (self.weights_folder / index_name, self.folder / index_name):
            if shards := read_json(index).get("weight_map"):
                if not (isinstance(shards, dict) and all(map(_is_inside_folder, shards.values()))):
                    raise StartupError(f"{index} does not map weights to its folder's files: replace it.")
                return sorted({PurePosixPath(name).as_posix() for name in shards.values()})
        return []


def _is_inside_folder(name: object) -> bool:
    return isinstance(name, str) and not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _with_quant_method(settings: dict[str, Any]) -> dict[str, Any]:
    """Fills in `quant_method`, which early AutoGPTQ and AutoAWQ left out, and renames AutoAWQ's old keys."""
    if settings.get("quant_method") or not settings.keys() & {"bits", "w_bit"}:
        return settings
    version = str(settings.get("version")).lower()
    is_awq = settings.keys() & {"w_bit", "zero_point"} or version.startswith("gem")
    spellings = {"w_bit": "bits", "q_group_size": "group_size"}
    renamed = {spellings.get(key, key): value for key, value in settings.items()}
    return renamed | {"quant_method": "awq" if is_awq else "gptq"}


def _small_files(config: Config) -> list[str]:
    return SMALL_FILES + ["*.py"] * config.model.trust_remote_code


def _tokenizer_folder(config: Config, path: str) -> Path:
    settings = config.with_settings(model_id=path, revision=None)
    return open_snapshot(
        settings, _small_files(config), flag="--tokenizer-override", needs_weights=False
    ).folder


def adapter_folder(config: Config, path: str, revision: str | None) -> Path:
    """Returns the folder of a LoRA adapter, and downloads it if `path` is a Hub id."""
    settings = config.with_settings(model_id=path, revision=revision)
    return _fetch_adapter(open_snapshot(settings, [CONFIG_NAME], flag="--lora-adapters"))


def _fetch_adapter(snapshot: Snapshot) -> Path:
    weights = [name for name in WEIGHTS_NAMES if name in snapshot.names][:1]
    # TGI takes an adapter's safetensors file under any name.
    weights = weights or matching(snapshot.names, ["*.safetensors"])
    if CONFIG_NAME in snapshot.names and len(weights) == 1:
        with without_progress_bars():
            snapshot.fetch(weights)
        snapshot.mark_complete()
    return snapshot.folder


def read_json(path: Path) -> dict[str, Any]:
    """Returns the file's JSON object, or an empty one if there is no such file."""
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
    """Returns an error's first line, with the second if the first only introduces it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])


@contextlib.contextmanager
def explain_load_errors(what: str, folder: Path, patterns: Iterable[str]) -> Iterator[None]:
    """Turns a failure of transformers into a StartupError that names the faulty file, if there is one.

    `what` completes "Cannot read ...", and `patterns` match the files that the enclosed call reads.
    """
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
        hint = " Give --trust-remote-code to run it." if "trust_remote_code" in str(error) else ""
        cause = " ".join(filter(None, map(_diagnose_file, paths))) or first_line(error) + hint
        raise StartupError(f"Cannot read {what}: {cause}") from None


def _diagnose_file(path: Path) -> str | None:
    if not os.access(path, os.R_OK) or not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return (
            f"{path} starts with a byte-order mark (BOM), which transformers rejects: "
            "save it as UTF-8 without a BOM."
        )
    return f"{path} is only a Git LFS pointer: run `git lfs pull`." if start == _LFS_POINTER else None
