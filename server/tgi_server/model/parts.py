"""The stock model in three parts: embed, layers, head.

The model's own `forward` does the first and the last, so its position embeddings, final norm and logit
scaling all apply. Only its list of layers is replaced, by stand-ins that note how each would be called.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tgi_server.layers.attention.backend import BOUND, Attend
from tgi_server.layers.decoder import LayerCall
from tgi_server.layers.recurrent.functions import RECURRENT
from tgi_server.layers.recurrent.operators import Recurrence
from tgi_server.model.structure import ModelStructure


class _Exchange:
    """What the stand-ins receive and return. It holds tensors only during one call of the stock model."""

    def __init__(self) -> None:
        self.inputs: list[tuple[Tensor, LayerCall]] = []
        self.output: Tensor | None = None


class _StandIn(nn.Module):
    """Takes a decoder layer's place in the stock model, and records how the model calls it."""

    def __init__(self, layer: nn.Module, exchange: _Exchange, returns_tuple: bool) -> None:
        super().__init__()
        # Some models read a layer's plain attributes, such as its kind of attention.
        vars(self).update({name: value for name, value in vars(layer).items() if not name.startswith("_")})
        self._exchange = exchange
        self._returns_tuple = returns_tuple

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        exchange = self._exchange
        exchange.inputs.append((hidden_states, LayerCall(args, kwargs)))
        output = hidden_states if exchange.output is None else exchange.output
        return (output, None) if self._returns_tuple else output

    __call__ = forward  # it has no hooks, and looking for them is a quarter of the stock model's time


class _StandIns(nn.ModuleList):
    """The list of stand-ins. Most models slice it at each call, which would register every module anew."""

    def __getitem__(self, index: Any) -> Any:
        return list(self._modules.values())[index]


class ModelParts:
    """A rank's layers, with the stock code before and after them. Hidden states are [1, tokens, size]."""

    def __init__(self, model: Any, structure: ModelStructure, layers: slice = slice(None)) -> None:
        """`layers` selects those of one pipeline stage."""
        all_layers = model.get_submodule(structure.layers_name)
        self.model = model
        # Llama 4 names itself as its base model, and its head would then run on every token.
        body_name = structure.layers_name.rpartition(".")[0]
        self._body = model.get_submodule(body_name) if model.base_model is model else model.base_model
        self.layers = all_layers[layers]
        self.embedding = model.get_submodule(structure.embedding_name)
        self._layer_slice = layers
        self._needs_token_ids = structure.needs_token_ids
        self._streams = structure.streams
        self._embedding_size = structure.parameters[f"{structure.embedding_name}.weight"][1]
        self._exchange = _Exchange()
        stand_ins = [_StandIn(layer, self._exchange, structure.layers_return_tuples) for layer in all_layers]
        model.set_submodule(structure.layers_name, _StandIns(stand_ins))

    def embed(
        self, token_ids: Tensor, positions: Tensor, embeddings: Tensor | None = None
    ) -> tuple[Tensor, list[LayerCall]]:
        """Returns the first layer's input, and each layer's other arguments. `embeddings` replace the ids."""
        tokens = {"input_ids": token_ids[None]} if embeddings is None else {"inputs_embeds": embeddings}
        inputs = self._call(self._body, None, **tokens, position_ids=positions.unsqueeze(-2))[1]
        hidden, calls = inputs[0][0], [call for _, call in inputs[self._layer_slice]]
        if (streams := self._streams) is None:
            return hidden, calls
        return streams.join(hidden), [LayerCall(call.args, call.kwargs, None, streams) for call in calls]

    def layer_calls(self, hidden: Tensor, positions: Tensor) -> list[LayerCall]:
        """Returns each layer's other arguments, for a pipeline stage that is given its hidden states."""
        return self.embed(positions, positions, self._like_embeddings(hidden).clone())[1]

    def head(self, hidden: Tensor) -> Tensor:
        """Returns the logits of the last layer's output, as [tokens, vocabulary]."""
        return self._after_layers(self.model, hidden).logits[0]

    def final_norm(self, hidden: Tensor) -> Tensor:
        """Returns the last layer's output as the LM head reads it."""
        return self._after_layers(self._body, hidden).last_hidden_state

    def _after_layers(self, module: Any, hidden: Tensor) -> Any:
        positions = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        inputs = (
            {"input_ids": positions}
            if self._needs_token_ids
            else {"inputs_embeds": self._like_embeddings(hidden)}
        )
        hidden = hidden if self._streams is None else self._streams.split(hidden)
        return self._call(module, hidden, **inputs, position_ids=positions)[0]

    def _like_embeddings(self, hidden: Tensor) -> Tensor:
        """Returns an input whose values play no part. Some models' embeddings are narrower than `hidden`."""
        return hidden[..., : self._embedding_size]

    def _call(
        self, module: Any, layer_output: Tensor | None, **inputs: Tensor
    ) -> tuple[Any, list[tuple[Tensor, LayerCall]]]:
        exchange = self._exchange
        exchange.inputs, exchange.output = [], layer_output
        result, seen = module(**inputs, use_cache=False, return_dict=True), exchange.inputs
        exchange.inputs, exchange.output = [], None
        return result, seen


def call_layer(
    layer: nn.Module, hidden: Tensor, call: LayerCall, attend: Attend, recurrence: Recurrence | None = None
) -> Tensor:
    BOUND.attend, RECURRENT.recurrence = attend, recurrence
    hidden = hidden if call.streams is None else call.streams.split(hidden)
    # A layer's `__call__` is skipped, since it only adds gradient checkpointing.
    output = layer.forward(hidden, *call.args, **call.kwargs)
    BOUND.attend = RECURRENT.recurrence = None
    output = output[0] if isinstance(output, tuple) else output
    output = output if call.streams is None else call.streams.join(output)
    return output if call.added is None else output + call.added
