"""Runs a model's decoder layers by graph replay."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import key_get, tree_flatten_with_path, tree_map_only

from tgi_server.layers.decoder import LayerInputs, Layers
from tgi_server.platforms.cpu.attention import live_tokens
from tgi_server.platforms.cpu.graphs.program import NotRecordableError, TorchCall
from tgi_server.platforms.cpu.graphs.recorder import record
from tgi_server.platforms.cpu.graphs.replay import Replay
from tgi_server.platforms.cpu.graphs.values import TRACE_TOKENS, find_token_axis
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)


class RecordedLayers:
    """Records the decoder layers at the first call, and replays the recording on every call.

    If the model cannot be recorded, `may_fall_back` chooses between eager execution and a startup error.
    """

    def __init__(self, layers: Layers, *, may_fall_back: bool) -> None:
        self._layers = layers
        self._may_fall_back = may_fall_back
        self._run: Callable[[LayerInputs], Tensor] | None = None

    @property
    def is_recorded(self) -> bool:
        return self._run is not None

    def __call__(self, layer_inputs: LayerInputs) -> Tensor:
        if self._run is None:
            try:
                self._run = self._record()
            except NotRecordableError as error:
                problem = f"The model cannot be recorded for --execution graphs, because {error}"
                if not self._may_fall_back:
                    raise ConfigError(f"{problem}: use compile or eager.") from None
                logger.warning("%s. Falling back to eager execution.", problem)
                self._run = self._layers.run
        return self._run(layer_inputs)

    def _record(self) -> Callable[[LayerInputs], Tensor]:
        # Comparing inputs of two lengths reveals the token axis of each tensor.
        example, longer = self._layers.example(TRACE_TOKENS), self._layers.example(TRACE_TOKENS + 1)
        leaves = tree_flatten_with_path(example)[0]
        paths = {id(leaf): path for path, leaf in leaves if isinstance(leaf, Tensor)}
        # The recorder tells tensors apart by their storage, so no two inputs may share any.
        copies = {key: key_get(example, path).clone() for key, path in paths.items()}
        example = tree_map_only(Tensor, lambda tensor: copies[id(tensor)], example)
        axes = [find_token_axis(copies[key], key_get(longer, path)) for key, path in paths.items()]
        program = record(lambda: self._layers.run(example), list(copies.values()), axes)
        if calls := Counter(node.name for node in program.nodes if isinstance(node, TorchCall)):
            logger.info("These operators have no kernel, and run in torch: %s.", ", ".join(calls))
        replay = Replay(program, self._layers.max_tokens)
        input_paths: dict[int, Any] = {n: path for n, path in enumerate(paths.values()) if n in replay.inputs}

        def run(layer_inputs: LayerInputs) -> Tensor:
            output = torch.zeros_like(layer_inputs.hidden)
            # Padding follows the real tokens and is skipped. A warmup step has only padding, so run one
            # token.
            tokens = live_tokens(layer_inputs.prepared[0]) or 1
            output[0, :tokens] = replay.run(
                {n: key_get(layer_inputs, path) for n, path in input_paths.items()}, tokens
            )
            return output

        return run
