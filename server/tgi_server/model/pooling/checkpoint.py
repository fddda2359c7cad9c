"""A pooling model before its weights load: its task, its stock class, its sizes and its settings."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from tgi_server.config.config import Config, flag_name
from tgi_server.config.pooling import SIDE_MODELS, side_model_config
from tgi_server.layers.linear import linear_sizes
from tgi_server.model.building import parameters_on_meta, sanitized_config
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.files.repository import first_line, read_json
from tgi_server.model.identity import fingerprint_files
from tgi_server.model.pooling.sentence_files import PoolingMode, fetch_sentence_files, read_sentence_files
from tgi_server.model.structure import checkpoint_dtype
from tgi_server.model.task_check import is_causal, pooling_task, refuse_unpoolable
from tgi_server.model.tokenizer import export_tokenizer
from tgi_server.planner.pooling import PoolingSpec
from tgi_server.planner.specs import LinearSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.protocol.pooling import PoolingInfo, PoolingTask

logger = logging.getLogger(__name__)

_AUTO_CLASSES = {
    "embed": "AutoModel",
    "rerank": "AutoModelForSequenceClassification",
    "answer": "AutoModelForQuestionAnswering",
}
_UNSTATED_POSITIONS = 512


class PoolingCheckpoint:
    """One pooling model of a launch."""

    def __init__(self, config: Config, checkpoint: Checkpoint, task: PoolingTask) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.task = task
        model_id = config.model.model_id
        refuse_unpoolable(checkpoint.full_config, task, model_id)
        self.files = read_sentence_files(checkpoint)
        if task == "rerank" and self.files.modes:
            raise StartupError(
                f"{model_id} scores with modules of its own, which are not run: choose another."
            )
        self.modes: Sequence[PoolingMode] = self.files.modes or [
            "lasttoken" if is_causal(checkpoint.full_config) else "mean"
        ]
        if task == "embed" and not self.files.modes:
            logger.warning(
                "%s has no sentence-transformers files, so its pooling is taken to be %s.",
                model_id,
                *self.modes,
            )
        self._applies_sigmoid = task == "rerank" and self._has_sigmoid()
        with torch.device("meta"):
            self.spec = self._inspect(self.build("eager"))

    def build(self, attention: str) -> Any:
        """Returns the frozen stock model, whose parameters have no data."""
        model_config = sanitized_config(self.checkpoint.full_config)
        model_config.use_cache = False
        try:
            with parameters_on_meta():
                model = getattr(transformers, _AUTO_CLASSES[self.task]).from_config(
                    model_config,
                    attn_implementation=attention,
                    trust_remote_code=self.config.model.trust_remote_code,
                )
        except Exception as error:
            raise StartupError(
                f"{self.config.model.model_id} cannot be loaded: {first_line(error)}"
            ) from None
        if self.task == "embed" and getattr(model, "pooler", None) is not None:
            model.pooler = None  # BERT's own is for its pre-training, and many checkpoints leave it out
        return model.eval().requires_grad_(False)

    def info(self, max_tokens: int) -> PoolingInfo:
        files, settings = self.files, self.files.settings
        dense = [layer for layer in files.layers if layer is not None]
        width = dense[-1].out_features if dense else len(self.modes) * self.spec.model.hidden_size
        return PoolingInfo(
            model_id=self.config.model.model_id,
            model_sha=self.checkpoint.sha,
            tokenizer_json=export_tokenizer(self.checkpoint.tokenizer(), frozenset()).tokenizer_json,
            fingerprint=fingerprint_files(
                self.config, self.checkpoint, fetch_sentence_files(self.checkpoint)
            ),
            vocab_size=self.spec.model.vocab_size,
            max_tokens=max_tokens,
            lowercases=settings.do_lower_case,
            dimensions=width if self.task == "embed" else 1,
            default_dimensions=settings.truncate_dim,
            normalizes=files.normalizes,
            prompts={name: text or "" for name, text in (settings.prompts or {}).items()},
            default_prompt_name=settings.default_prompt_name,
            pools_prompt=files.pools_prompt,
            applies_sigmoid=self._applies_sigmoid,
        )

    def _has_sigmoid(self) -> bool:
        """Returns whether a score is the sigmoid of the logit. The setting has had three places."""
        stored = self.checkpoint.config_json()
        nested = stored.get("sentence_transformers")
        name = (
            self.files.settings.activation_fn
            or (nested.get("activation_fn") if isinstance(nested, dict) else None)
            or stored.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )
        if (kind := str(name).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
            raise StartupError(
                f"{self.config.model.model_id} puts its scores through {kind:.40}, and only Sigmoid and "
                "Identity are run here: change that in its config."
            )
        return kind == "Sigmoid"

    def _inspect(self, model: Any) -> PoolingSpec:
        config, sizes = model.config, linear_sizes(model)
        in_linears = sum(outputs * inputs for outputs, inputs in sizes.values())
        dense = sum(layer.in_features * layer.out_features for layer in self.files.layers if layer)
        body = "" if model.base_model is model else f"{model.base_model_prefix}."
        positions = _usable_positions(model)
        stated = read_json(self.checkpoint.tokenizer_folder / "tokenizer_config.json").get("model_max_length")
        limits = self.files.settings.max_seq_length, stated, positions, _UNSTATED_POSITIONS
        return PoolingSpec(
            task=self.task,
            model_id=self.config.model.model_id,
            model=ModelSpec(
                checkpoint_dtype=checkpoint_dtype(self.checkpoint.full_config),
                max_positions=positions,
                vocab_size=config.vocab_size,
                hidden_size=config.hidden_size,
                widest_activation=max(outputs for outputs, _ in sizes.values()),
                linear_parameters=in_linears + dense,
                other_parameters=sum(each.numel() for each in model.parameters()) - in_linears,
                cache_groups=(),
                linears=tuple(
                    LinearSpec(name=name, outputs=outputs, inputs=inputs, in_layer=name.startswith(body))
                    for name, (outputs, inputs) in sizes.items()
                ),
                layers_without_attention=config.num_hidden_layers,
                runner="pooling",
                runner_reason="the model reads a whole input in one step, and generates no text",
            ),
            heads=config.num_attention_heads,
            default_tokens=int(next(each for each in limits if isinstance(each, int | float) and each > 0)),
            has_fused_attention=model._supports_sdpa,
            method=self._describe(),
        )

    def _describe(self) -> str:
        if self.task != "embed":
            return "a score for each pair" if self.task == "rerank" else "a span of each context"
        steps = ["normalized" if layer is None else "a dense layer" for layer in self.files.layers]
        return ", ".join(
            [f"{' and '.join(self.modes)} pooling", *steps, *["normalized"] * self.files.normalizes]
        )


def open_side_models(config: Config) -> list[PoolingCheckpoint]:
    """Opens the models of --embedding-model and --reranker-model."""
    models = []
    for name, task in SIDE_MODELS.items():
        if (own := side_model_config(config, name)) is None:
            continue
        try:
            checkpoint = Checkpoint(own)
        except StartupError as error:
            raise StartupError(str(error).replace("--model-id", flag_name(name))) from None
        found = pooling_task(checkpoint.full_config, checkpoint.folder)
        if found != task and (found is not None or task == "rerank"):
            kind = "a reranker with one score" if task == "rerank" else "an embedding model"
            raise ConfigError(f"{flag_name(name)} {own.model.model_id} is not {kind}: name one.")
        models.append(PoolingCheckpoint(own, checkpoint, task))
    return models


def _usable_positions(model: Any) -> int | None:
    """Returns the most tokens of an input. RoBERTa's positions, and MPNet's, start after the padding's."""
    positions = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        return None
    padding = getattr(table, "padding_idx", None)
    return positions if padding is None else positions - padding - 1
