"""A model's files, as transformers reads them."""

import codecs
import contextlib
import copy
import functools
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers

from tgi_protocol.config import Config
from tgi_protocol.errors import ConfigError, StartupError
from tgi_server.adapters.sources import fetch_adapters
from tgi_server.model.repository import Repository, first_line, read_json
from tgi_server.model.rope import scale_rope
from tgi_server.model.weight_reader import WeightReader
from tgi_server.quantized.reader import DequantizingReader
from tgi_server.quantized.schemes import Scheme, read_scheme
from tgi_server.vision.families import TEXT_ONLY, TOWERS

logger = logging.getLogger(__name__)

DTYPE_KEYS = ("dtype", "torch_dtype")
# transformers 5 still reads these, and keeps them under other names.
_OLDER_KEYS = ("rope_scaling", "rope_theta", "torch_dtype")


class Checkpoint(Repository):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        whole = self.whole_config = self._read_config(json.loads(config.config_override or "{}"))
        self.scheme = self._read_scheme(vars(whole).pop("quantization_config", None))
        self.vision_config = whole if whole.model_type in TOWERS else None
        self.model_config = whole
        if self.vision_config or whole.model_type in TEXT_ONLY:
            self.model_config = copy.deepcopy(whole.text_config)
            vars(self.model_config).update(
                {key: vars(whole)[key] for key in DTYPE_KEYS if vars(whole).get(key)}
            )
        scale_rope(self.model_config, config)
        self.adapters = fetch_adapters(config)

    def tokenizer(self) -> Any:
        return self._load(transformers.AutoTokenizer, "tokenizer", self.tokenizer_folder)

    @functools.cached_property
    def processor(self) -> Any:
        """Of a vision model."""
        return self._load(transformers.AutoProcessor, "image processor", self.folder)

    def image_token(self, tokenizer: Any) -> str:
        return (
            tokenizer.convert_ids_to_tokens(self.vision_config.image_token_id) if self.vision_config else ""
        )

    def eos_ids(self, tokenizer: Any) -> frozenset[int]:
        """Chat models name their end-of-turn token in any one of three files."""
        generation = read_json(self.folder / "generation_config.json")
        ids: set[int] = set()
        for value in (
            generation.get("eos_token_id"),
            *(getattr(each, "eos_token_id", None) for each in (self.whole_config, self.model_config)),
            tokenizer.eos_token_id,
        ):
            ids.update([value] if isinstance(value, int) else value or [])
        return frozenset(ids)

    def weights(self) -> WeightReader | None:
        """None, if they are to be random."""
        if self._settings.random_weights:
            logger.warning("The weights are random, as --random-weights asks: the answers mean nothing.")
            return None
        paths = self.weight_files().paths
        return WeightReader(paths) if self.scheme is None else DequantizingReader(paths, self.scheme)

    def _read_config(self, changes: dict[str, Any]) -> Any:
        """Changes go into the file, so that all that follows from a value is worked out anew."""
        stock = self._load(transformers.AutoConfig, "config.json", self.folder)
        if not changes:
            return stock
        stored = read_json(self.folder / "config.json")
        for key in changes.keys() - stored.keys():
            if not hasattr(stock, key) and key not in _OLDER_KEYS:
                raise ConfigError(
                    f"--config-override cannot set {key!r}: a {stock.model_type} config has none."
                )
        edited = {"config.json": json.dumps(stored | changes).encode()}
        return self._load(
            transformers.AutoConfig, "config.json, with --config-override,", self.folder, edited
        )

    def _read_scheme(self, settings: Any) -> Scheme | None:
        if not settings:
            return None
        try:
            scheme = read_scheme(settings)
        except (ValueError, TypeError, AttributeError) as error:
            raise StartupError(
                f"{self._settings.model_id} is quantized in a way that cannot be read: {error}. "
                "Use the original."
            ) from None
        logger.info("The checkpoint is in %s, and its weights are widened as they load.", scheme.method)
        return scheme

    def _load(self, auto_class: Any, what: str, source: Path, edited: Mapping[str, bytes] = {}) -> Any:
        try:
            with _readable_copy(source, edited) as folder:
                return auto_class.from_pretrained(folder, trust_remote_code=self._settings.trust_remote_code)
        except Exception as error:
            hint = " Give --trust-remote-code to run it." if "trust_remote_code" in str(error) else ""
            raise StartupError(
                f"Cannot read the {what} of {self._settings.model_id}: {first_line(error)}{hint}"
            ) from None


@contextlib.contextmanager
def _readable_copy(folder: Path, edited: Mapping[str, bytes]) -> Iterator[Path]:
    """The folder itself, or a copy with edits, and without the byte-order marks that transformers rejects."""
    marked = (path for path in folder.glob("*") if path.suffix in (".json", ".jinja") and _has_bom(path))
    changed = {path.name: path.read_bytes().removeprefix(codecs.BOM_UTF8) for path in marked} | dict(edited)
    if not changed:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path.name in changed:
                Path(scratch, path.name).write_bytes(changed[path.name])
            else:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def _has_bom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
