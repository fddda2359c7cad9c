"""A model's config, tokenizer and weights, read from its files as transformers reads them."""

import functools
import json
import logging
from typing import TYPE_CHECKING, Any

import transformers

from tgi_server.config.config import Config
from tgi_server.model.files.repository import TOKENIZER_FILES, Repository, explain_load_errors, read_json
from tgi_server.model.files.weight_files import WeightFiles
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.lora.sources import fetch_adapters
from tgi_server.model.quantized.reader import QuantizedReader
from tgi_server.model.quantized.schemes import QuantizationScheme, read_scheme
from tgi_server.model.text_model import has_separate_text_model, text_model_config
from tgi_server.model.tokenizer import load_tokenizer
from tgi_server.model.vision.families import VISION_TOWERS
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.protocol.messages import NO_IMAGES

if TYPE_CHECKING:
    from tgi_server.model.draft.checkpoint import DraftCheckpoint
    from tgi_server.model.pooling.checkpoint import PoolingCheckpoint

logger = logging.getLogger(__name__)

# transformers 5 still reads these keys, but stores them under other names.
_OLDER_KEYS = ("rope_scaling", "rope_theta", "torch_dtype")
_ROPE_KEYS_TO_KEEP = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


class Checkpoint(Repository):
    """A `Repository` whose files are read with transformers.

    `full_config` is the config of the whole model, and `model_config` is that of the part that generates.
    `vision_config` is `full_config` if the model's images are served, and otherwise None, for the reason
    in `image_refusal`.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        full_config = self.full_config = self._read_config(json.loads(config.model.config_override or "{}"))
        self.scheme = self._read_scheme(self.quantization())
        # transformers must build plain layers, which ours then replace.
        for part in (full_config, full_config.get_text_config()):
            getattr(part, "__dict__", {}).pop("quantization_config", None)
        self.tower = VISION_TOWERS.get(full_config.model_type)
        self.vision_config = full_config if self.tower else None
        self.image_refusal = NO_IMAGES
        is_separate = has_separate_text_model(full_config)
        self.model_config = text_model_config(full_config) if is_separate else full_config
        _apply_rope_flags(self.model_config.get_text_config(), config)
        self.adapters = fetch_adapters(config)
        self.pooling_models: list[PoolingCheckpoint] = []  # all those that the launch serves
        self.draft: DraftCheckpoint | None = None

    def tokenizer(self) -> Any:
        options: dict[str, Any] = {"trust_remote_code": self._settings.model.trust_remote_code}
        if self.tokenizer_folder == self.folder:
            # transformers chooses the tokenizer of some models by their Hub id, which a path would hide.
            options["config"] = self._stock_config()
            options["config"].name_or_path = self.source_name
        source_name = self._settings.model.tokenizer_override or self._settings.model.model_id
        return load_tokenizer(self.tokenizer_folder, source_name, options)

    @functools.cached_property
    def processor(self) -> Any:
        """The image processor of a vision-language model."""
        what = f"the image processor of {self._settings.model.model_id}"
        with explain_load_errors(what, self.folder, ("*processor*.json", *TOKENIZER_FILES)):
            assert self.tower is not None
            trusts = self._settings.model.trust_remote_code
            return self.tower.load_processor(self.folder, self.full_config, trusts)

    def refuse_images(self, cause: str) -> None:
        """Leaves the model to be served for text only."""
        self.vision_config, self.image_refusal = None, f"this model is served without images, as {cause}"
        logger.warning("Images will be refused, as %s.", cause)

    def image_marker(self, tokenizer: Any) -> str:
        """Returns the text that stands for an image in a prompt."""
        if self.tower is None or self.vision_config is None:
            return ""
        tokens = tokenizer.convert_ids_to_tokens(list(self.tower.marker(self.vision_config)))
        return "".join(tokens) if all(tokens) else ""

    def image_expansion(self, tokenizer: Any) -> str:
        if self.tower is None or not self.image_marker(tokenizer):
            return ""
        parts = self.tower.expansion(self.full_config)
        return "".join(
            each if isinstance(each, str) else tokenizer.convert_ids_to_tokens(each) or "" for each in parts
        )

    def image_token(self, tokenizer: Any) -> str:
        has_images = self.image_marker(tokenizer)
        return tokenizer.convert_ids_to_tokens(self.full_config.image_token_id) if has_images else ""

    @functools.cached_property
    def _generation_config(self) -> dict[str, Any]:
        return read_json(self.folder / "generation_config.json")

    def sampling_defaults(self) -> dict[str, int | float]:
        """Returns the sampling parameters that generation_config.json recommends."""
        given, defaults = self._generation_config, {}
        for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
            value: Any = given.get(name)
            if type(value) in (int, float) and abs(value) < 2**31:
                defaults[name] = value
            elif value is not None:
                logger.warning("generation_config.json's %s is ignored, as it is not a usable number.", name)
        return defaults | {"temperature": 0} if given.get("do_sample") is False else defaults

    def eos_ids(self, tokenizer: Any) -> frozenset[int]:
        """Returns every EOS id. Chat models name their end-of-turn token in any of three files."""
        ids: set[int] = set()
        for value in (
            self._generation_config.get("eos_token_id"),
            *(
                getattr(each, "eos_token_id", None)
                for each in (self.full_config, self.full_config.get_text_config())
            ),
            tokenizer.eos_token_id,
        ):
            ids.update([value] if isinstance(value, int) else value or [])
        return frozenset(ids)

    def weights(self) -> WeightReader | None:
        """Downloads the weights if necessary, and opens them. Returns None with --random-weights."""
        if self._settings.model.random_weights:
            logger.warning("The weights are random, as --random-weights asks: the answers mean nothing.")
            return None
        files = self.weight_files()
        if files.is_guess:
            _require_one_model(files)
        paths = files.paths
        return WeightReader(paths) if self.scheme is None else QuantizedReader(paths, self.scheme)

    def _stock_config(self) -> Any:
        with explain_load_errors(
            f"the config.json of {self._settings.model.model_id}", self.folder, ["config.json"]
        ):
            return transformers.AutoConfig.from_pretrained(
                self.folder, trust_remote_code=self._settings.model.trust_remote_code
            )

    def _read_config(self, changes: dict[str, Any]) -> Any:
        """Applies --config-override by rebuilding the config, so that derived values follow the changes."""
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
        with explain_load_errors(what, self.folder, ()):
            model_type = changes.get("model_type", stock.model_type)
            config_class = type(
                stock if model_type == stock.model_type else transformers.AutoConfig.for_model(model_type)
            )
            values = stored | changes | {"model_type": model_type}
            return config_class.from_dict(values, name_or_path=str(self.folder))

    def _read_scheme(self, settings: Any) -> QuantizationScheme | None:
        if not settings:
            return None
        try:
            return read_scheme(settings)
        except (ValueError, TypeError, AttributeError) as error:
            raise StartupError(
                f"{self._settings.model.model_id} is quantized in a way that cannot be read: {error}. "
                "Use the original."
            ) from None


def _require_one_model(files: WeightFiles) -> None:
    """Refuses files that share a tensor name: without an index, they may be several versions of the model."""
    file_of_tensor: dict[str, str] = {}
    for path in files.paths if len(files.names) > 1 else ():
        for tensor in WeightReader([path]):
            if file_of_tensor.setdefault(tensor, path.name) != path.name:
                raise StartupError(
                    f"Both {file_of_tensor[tensor]} and {path.name} in {files.folder} hold {tensor}: "
                    "give --weights-cache-override a folder with the files of one version."
                )


def _apply_rope_flags(model_config: Any, config: Config) -> None:
    """Applies --rope-scaling and --rope-factor to the model's config.

    As in TGI, either flag works alone, and they replace the model's own scaling.
    """
    if config.model.rope_scaling is None and config.model.rope_factor is None:
        return
    factor = float(config.model.rope_factor or 1)
    scaling = {"rope_type": "linear", "factor": factor}
    stored = getattr(model_config, "rope_parameters", None) or {}
    if "rope_theta" in stored:
        model_config.rope_parameters = {
            key: stored[key] for key in _ROPE_KEYS_TO_KEEP if key in stored
        } | scaling
    elif not stored and hasattr(model_config, "rope_theta") and hasattr(model_config, "rope_scaling"):
        stored = model_config.rope_scaling or {}  # transformers 4
        model_config.rope_scaling = scaling | {"type": "linear"}
    else:
        raise ConfigError(
            f"--rope-scaling and --rope-factor cannot be honoured: a {model_config.model_type} model "
            "has no RoPE that all its layers share. Remove them."
        )
    if (rope_type := stored.get("rope_type", stored.get("type", "default"))) != "default":
        logger.warning("--rope-scaling replaces the %s scaling that the model was trained with.", rope_type)
    trained = stored.get("original_max_position_embeddings") or model_config.max_position_embeddings
    model_config.max_position_embeddings = int(trained * factor)
