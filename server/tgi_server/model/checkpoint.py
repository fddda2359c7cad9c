"""A model's files, as transformers reads them."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from tgi_protocol.config import Config
from tgi_protocol.errors import StartupError
from tgi_server.adapters.sources import fetch_adapters
from tgi_server.model.repository import Repository, first_line, read_json
from tgi_server.model.rope import scale_rope
from tgi_server.model.weight_reader import WeightReader


class Checkpoint(Repository):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model_config = self._load(transformers.AutoConfig, "config.json", self.folder)
        if getattr(self.model_config, "quantization_config", None):
            raise StartupError(f"{config.model_id} is quantized, which is not supported: use the original.")
        scale_rope(self.model_config, config)
        self.adapters = fetch_adapters(config)

    def tokenizer(self) -> Any:
        return self._load(transformers.AutoTokenizer, "tokenizer", self.tokenizer_folder)

    def eos_ids(self, tokenizer: Any) -> frozenset[int]:
        """Chat models name their end-of-turn token in any one of three files."""
        generation = read_json(self.folder / "generation_config.json")
        ids: set[int] = set()
        for value in (
            generation.get("eos_token_id"),
            getattr(self.model_config, "eos_token_id", None),
            tokenizer.eos_token_id,
        ):
            ids.update([value] if isinstance(value, int) else value or [])
        return frozenset(ids)

    def weights(self) -> WeightReader:
        return WeightReader(self.weight_files().paths)

    def _load(self, auto_class: Any, what: str, source: Path) -> Any:
        try:
            with _readable_copy(source) as folder:
                return auto_class.from_pretrained(folder, trust_remote_code=self._settings.trust_remote_code)
        except Exception as error:
            hint = " Give --trust-remote-code to run it." if "trust_remote_code" in str(error) else ""
            raise StartupError(
                f"Cannot read the {what} of {self._settings.model_id}: {first_line(error)}{hint}"
            ) from None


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
