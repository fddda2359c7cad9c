"""Runs a stock extractive question-answering model, in a few buckets of rows and lengths."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.layers.linear import linear_sizes
from tgi_server.model.building import parameters_on_meta, sanitized_config
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.files.repository import first_line
from tgi_server.model.linear_loader import LinearLoader
from tgi_server.model.loading import load_other_tensors
from tgi_server.model.structure import checkpoint_dtype
from tgi_server.model.unused_tensors import PRETRAINING_HEADS, refuse_unused_tensors
from tgi_server.model.weight_source import WeightSource
from tgi_server.planner.buckets import bucket_sizes
from tgi_server.planner.specs import LinearSpec, ModelSpec
from tgi_server.platforms.selection import DeviceOpener
from tgi_server.protocol.errors import ConfigError, StartupError

_DEFAULT_LENGTH, _DEFAULT_ROWS, _SHORTEST = 384, 8, 32
# transformers 5 reads a plain mask on the host, and a captured graph would keep what it found.
_TAKES_READY_MASKS = not transformers.__version__.startswith("4.")


class Encoder:
    """The model on its device. It has no KV cache and no scheduler."""

    def __init__(self, config: Config, open_device: DeviceOpener) -> None:
        checkpoint = Checkpoint(config)
        self.tokenizer = checkpoint.tokenizer()
        self._model = model = _build(checkpoint.model_config, config)
        spec = _spec(model)
        self.device = device = open_device(spec)
        self.lengths = _lengths(
            config, min(spec.max_positions or _DEFAULT_LENGTH, self.tokenizer.model_max_length)
        )
        max_rows = config.scheduler.max_batch_size or _DEFAULT_ROWS
        self.rows = sorted({1, max_rows}) if config.buckets.minimal_buckets else bucket_sizes(max_rows, 1, 2)
        source = WeightSource(model, reader := checkpoint.weights(), getattr(torch, device.spec.dtype))
        refuse_unused_tensors(model, source, reader, config, PRETRAINING_HEADS)
        linears = LinearLoader(model, source, device)
        for linear in spec.linears:
            linears.load([linear.name])
        load_other_tensors(model, source, device)
        self._run = device.capture(device.compile(self._forward), "prefill")
        if config.platform.warmup != "off" and (device.compiles_each_bucket or device.spec.graph_kinds):
            for length in self.lengths:
                for rows in self.rows:
                    self._logits(np.ones((3, rows, length), np.int32))

    def score(self, windows: Sequence[Any]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yields each window's index with its start and end logits, as [2, tokens]. No row is padding."""
        by_length = defaultdict(list)
        for index, window in enumerate(windows):
            by_length[next(length for length in self.lengths if length >= len(window.ids))].append(index)
        for length, waiting in by_length.items():
            while waiting:
                rows = max(count for count in self.rows if count <= len(waiting))
                batch, waiting = waiting[:rows], waiting[rows:]
                inputs = np.zeros((3, rows, length), np.int32)
                inputs[0] = self.tokenizer.pad_token_id or 0
                for row, window in enumerate(windows[index] for index in batch):
                    inputs[:, row, : len(window.ids)] = window.ids, window.attention_mask, window.type_ids
                for index, logits in zip(batch, self._logits(inputs), strict=True):
                    yield index, logits[:, : len(windows[index].ids)]

    def _logits(self, inputs: NDArray[np.int32]) -> NDArray[np.float32]:
        with torch.inference_mode():
            logits = self._run(self.device.upload(inputs))
        return logits.cpu().numpy().copy()

    def _forward(self, inputs: Tensor) -> Tensor:
        token_ids, mask, types = inputs.long().unbind()
        if _TAKES_READY_MASKS:
            dtype = getattr(torch, self.device.spec.activation_dtype)
            mask = (1 - mask[:, None, None]).to(dtype) * torch.finfo(dtype).min
        takes_types = getattr(self._model.config, "type_vocab_size", 0) > 1
        output = self._model(
            token_ids, attention_mask=mask, **({"token_type_ids": types} if takes_types else {})
        )
        return torch.stack([output.start_logits, output.end_logits], 1).float()


def _build(model_config: Any, config: Config) -> Any:
    try:
        with parameters_on_meta():
            model = transformers.AutoModelForQuestionAnswering.from_config(
                sanitized_config(model_config),
                attn_implementation="eager",
                trust_remote_code=config.model.trust_remote_code,
            )
    except Exception as error:
        raise StartupError(
            f"This {model_config.model_type} model cannot be loaded: {first_line(error)}"
        ) from None
    return model.eval().requires_grad_(False)


def _spec(model: Any) -> ModelSpec:
    sizes = linear_sizes(model)
    in_linears = sum(outputs * inputs for outputs, inputs in sizes.values())
    return ModelSpec(
        checkpoint_dtype=checkpoint_dtype(model.config),
        max_positions=getattr(model.config, "max_position_embeddings", None),
        vocab_size=model.config.vocab_size,
        hidden_size=model.config.hidden_size,
        widest_activation=max(outputs for outputs, _ in sizes.values()),
        linear_parameters=in_linears,
        other_parameters=sum(each.numel() for each in model.parameters()) - in_linears,
        cache_groups=(),
        linears=tuple(
            LinearSpec(
                name=name, outputs=outputs, inputs=inputs, in_layer=name.startswith(model.base_model_prefix)
            )
            for name, (outputs, inputs) in sizes.items()
        ),
        runner="dense",
    )


def _lengths(config: Config, positions: int) -> list[int]:
    longest = config.scheduler.max_total_tokens or min(_DEFAULT_LENGTH, positions)
    if not _SHORTEST <= longest <= positions:
        raise ConfigError(f"max_total_tokens must be from {_SHORTEST} to {positions}, the model's positions.")
    if not all(each.isdecimal() and int(each) <= longest for each in config.buckets.prefill_buckets):
        raise ConfigError(f"prefill_buckets must be plain lengths here, of at most {longest} tokens.")
    if config.buckets.prefill_buckets or config.buckets.minimal_buckets:
        return sorted({*map(int, config.buckets.prefill_buckets), longest})
    return bucket_sizes(longest, config.buckets.pad_sequence_to_multiple_of or _SHORTEST, 0)
