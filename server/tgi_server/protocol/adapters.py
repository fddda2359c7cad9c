"""A LoRA adapter's two files, and TGI's way of listing adapters."""

import hashlib
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from tgi_server.protocol.errors import ValidationError

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
NOT_AN_ADAPTER = f"it is not a folder with {CONFIG_NAME} and {WEIGHTS_NAMES[0]}"
FINE_TUNED_PREFIX = "ft:"  # of the name of a job's result, which never stands for the base model


class AdapterFiles(Struct, frozen=True):
    config: bytes
    weights: bytes

    def by_name(self) -> dict[str, bytes]:
        return {CONFIG_NAME: self.config, WEIGHTS_NAMES[0]: self.weights}

    def version(self) -> str:
        """Returns a digest of the content, which means the same to every engine and after any restart."""
        digest = hashlib.sha256(self.config)
        digest.update(self.weights)
        return digest.hexdigest()[:24]

    @classmethod
    def read(cls, folder: Path, within: Path | None = None) -> "AdapterFiles":
        try:
            weights = next((folder / name for name in WEIGHTS_NAMES if (folder / name).is_file()), None)
            if weights is None and len(others := list(folder.glob("*.safetensors"))) == 1:
                [weights] = others  # TGI takes a file of any name
            paths = [(folder / CONFIG_NAME).resolve(), (weights or folder).resolve()]
            if within is not None and not all(path.is_relative_to(within.resolve()) for path in paths):
                raise ValidationError("it lies outside --adapter-dir")
            if weights is None or not paths[0].is_file():
                raise ValidationError(NOT_AN_ADAPTER)
            return cls(*(path.read_bytes() for path in paths))
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or "no such path can exist"
            raise ValidationError(f"it cannot be read ({cause})") from None


class AdapterSource(NamedTuple):
    name: str
    path: str  # a folder, or a Hub id
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "AdapterSource":
        named, _, revision = (part.strip() for part in text.partition("@"))
        name, is_placed, path = (part.strip() for part in named.partition("="))
        if not name or (is_placed and not path) or text.count("=") > 1 or text.count("@") > 1:
            raise ValueError("expected a list of ID, ID=PATH or either with @REVISION")
        return cls(name, path or name, revision or None)


def names_adapter(model: str, served: Container[str]) -> bool:
    """Says whether a request's `model` asks for an adapter: one that is served, or any job's result."""
    return model in served or model.startswith(FINE_TUNED_PREFIX)
