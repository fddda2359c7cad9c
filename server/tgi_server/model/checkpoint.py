"""A model's files, as transformers reads them."""

import copy
import functools
import json
import logging
from typing import Any

import transformers

from tgi_server.config.config import Config
from tgi_server.model.files.load_errors import explaining_failure
from tgi_server.model.files.repository import TOKENIZER_FILES, Repository, read_json
from tgi_server.model.files.weight_files import WeightFiles
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.lora.sources import fetch_adapters
from tgi_server.model.quantized.reader import DequantizingReader
from tgi_server.model.quantized.schemes import Scheme, read_scheme
from tgi_server.model.rope import scale_rope
from tgi_server.model.tokenizer import load_tokenizer
from tgi_server.model.vision.families import TEXT_ONLY, TOWERS
from tgi_server.protocol.errors import ConfigError, StartupError

logger = logging.getLogger(__name__)

DTYPE_KEYS = ("dtype", "torch_dtype")
# transformers 5 still reads these, and keeps them under other names.
_OLDER_KEYS = ("rope_scaling", "rope_theta", "torch_dtype")


class Checkpoint(Repository):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        whole = self.whole_config = self._read_config(json.loads(config.model.config_override or "{}"))
        self.scheme = self._read_scheme(self.quantization())
        # The weights are dequantized as they are read, so transformers must build plain layers.
        for part in (whole, getattr(whole, "text_config", None)):
            getattr(part, "__dict__", {}).pop("quantization_config", None)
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
        options: dict[str, Any] = {"trust_remote_code": self._settings.model.trust_remote_code}
        if self.tokenizer_folder == self.folder:
            # transformers chooses the tokenizer of some models by their Hub id, which a path would hide.
            options["config"] = self._stock_config()
            options["config"].name_or_path = self.source_name
        owner = self._settings.model.tokenizer_override or self._settings.model.model_id
        return load_tokenizer(self.tokenizer_folder, owner, options)

    @functools.cached_property
    def processor(self) -> Any:
        """Of a vision model."""
        what = f"the image processor of {self._settings.model.model_id}"
        with explaining_failure(what, self.folder, ("*processor*.json", *TOKENIZER_FILES)):
            return transformers.AutoProcessor.from_pretrained(
                self.folder, trust_remote_code=self._settings.model.trust_remote_code
            )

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
        if self._settings.model.random_weights:
            logger.warning("The weights are random, as --random-weights asks: the answers mean nothing.")
            return None
        files = self.weight_files()
        if files.is_guess:
            _require_one_model(files)
        paths = files.paths
        return WeightReader(paths) if self.scheme is None else DequantizingReader(paths, self.scheme)

    def _stock_config(self) -> Any:
        with explaining_failure(
            f"the config.json of {self._settings.model.model_id}", self.folder, ["config.json"]
        ):
            return transformers.AutoConfig.from_pretrained(
                self.folder, trust_remote_code=self._settings.model.trust_remote_code
            )

    def _read_config(self, changes: dict[str, Any]) -> Any:
        """Builds the config anew from the changed values, so that all that follows from them is derived."""
        stock = self._stock_config()
        if not changes:
            return stock
        stored, _ = stock.get_config_dict(self.folder)
        for key in changes.keys() - stored.keys():
            if not hasattr(stock, key) and key not in _OLDER_KEYS:
                raise ConfigError(
                    f"--config-override cannot set {key!r}: a {stock.model_type} config has none."
                )
        what = f"the config.json of {self._settings.model.model_id}, with --config-override"
        with explaining_failure(what, self.folder, ()):
            kind = changes.get("model_type", stock.model_type)
            config_class = type(
                stock if kind == stock.model_type else transformers.AutoConfig.for_model(kind)
            )
            values = stored | changes | {"model_type": kind}
            return config_class.from_dict(values, name_or_path=str(self.folder))

    def _read_scheme(self, settings: Any) -> Scheme | None:
        if not settings:
            return None
        try:
            scheme = read_scheme(settings)
        except (ValueError, TypeError, AttributeError) as error:
            raise StartupError(
                f"{self._settings.model.model_id} is quantized in a way that cannot be read: {error}. "
                "Use the original."
            ) from None
        logger.info("The checkpoint is in %s, and its weights are widened as they load.", scheme.method)
        return scheme


def _require_one_model(files: WeightFiles) -> None:
    """Files with no index may be several versions of the model, which must not be mixed."""
    owners: dict[str, str] = {}
    for path in files.paths if len(files.names) > 1 else ():
        for tensor in WeightReader([path]):
            if owners.setdefault(tensor, path.name) != path.name:
                raise StartupError(
                    f"Both {owners[tensor]} and {path.name} in {files.folder} hold {tensor}: "
                    "give --weights-cache-override a folder with the files of one version."
                )
