"""The stock model in three parts: embed, layers, head.

The model's own `forward` does the first and the last, so its position embeddings, final norm and logit
scaling all apply. Only its list of layers is replaced, by stand-ins that note how each would be called.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tgi_server.layers.attention.backend import BOUND, Attend
from tgi_server.layers.decoder import LayerCall
from tgi_server.model.structure import ModelStructure


class _Exchange:
    """Holds tensors only within one call of the stock `forward`."""

    def __init__(self) -> None:
        self.inputs: list[tuple[Tensor, LayerCall]] = []
        self.output: Tensor | None = None


class _StandIn(nn.Module):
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


class ModelParts:
    """Hidden states are [1, tokens, hidden_size]."""

    def __init__(self, model: Any, structure: ModelStructure) -> None:
        self.model = model
        self.layers = model.get_submodule(structure.layers_name)
        self._embedding_size = structure.parameters[f"{structure.table_name}.weight"][1]
        self._exchange = _Exchange()
        stand_ins = [_StandIn(layer, self._exchange, structure.layers_return_tuples) for layer in self.layers]
        model.set_submodule(structure.layers_name, nn.ModuleList(stand_ins))

    def embed(self, token_ids: Tensor, positions: Tensor) -> tuple[Tensor, list[LayerCall]]:
        inputs = self._call(
            self.model.base_model, None, input_ids=token_ids[None], position_ids=positions[None]
        )[1]
        return inputs[0][0], [call for _, call in inputs]

    def head(self, hidden: Tensor) -> Tensor:
        """Logits, [tokens, vocabulary], from what the last layer gave."""
        positions = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        inputs = self._like_embeddings(hidden)
        return self._call(self.model, hidden, inputs_embeds=inputs, position_ids=positions)[0].logits[0]

    def _like_embeddings(self, hidden: Tensor) -> Tensor:
        """For a call whose input plays no part. Some models embed in fewer dimensions than their layers'."""
        return hidden[..., : self._embedding_size]

    def _call(
        self, module: Any, layer_output: Tensor | None, **inputs: Tensor
    ) -> tuple[Any, list[tuple[Tensor, LayerCall]]]:
        exchange = self._exchange
        exchange.inputs, exchange.output = [], layer_output
        result, seen = module(**inputs, use_cache=False, return_dict=True), exchange.inputs
        exchange.inputs, exchange.output = [], None
        return result, seen


def call_layer(layer: nn.Module, hidden: Tensor, call: LayerCall, attend: Attend) -> Tensor:
    BOUND.attend = attend
    # Straight to `forward`: a layer's `__call__` only adds gradient checkpointing.
    output = layer.forward(hidden, *call.args, **call.kwargs)
    BOUND.attend = None
    return output[0] if isinstance(output, tuple) else output
