"""Takes the position embeddings of BART's decoder and its relatives from `position_ids`."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tgi_patches.patch import Edits, Example, Patch, PatchContext

_SIZES = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 24, "pad_token_id": 0}


@cache
def _with_positions(stock: Any) -> type:
    def forward(self: Any, *args: Any, position_ids: Tensor | None = None, **kwargs: Any) -> Any:
        if position_ids is None:
            return stock.forward(self, *args, **kwargs)
        table = self.get_decoder().embed_positions
        table.position_ids = position_ids
        try:
            return stock.forward(self, *args, **kwargs)
        finally:
            table.position_ids = None

    return type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})


@cache
def _with_given_positions(stock: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self.position_ids is None:
            return stock.forward(self, *args, **kwargs)
        return functional.embedding(self.position_ids + getattr(self, "offset", 0), self.weight)

    attributes = {"forward": forward, "position_ids": None, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), attributes)


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    """Returns the decoders that look their positions up in a table, and have no argument for them."""
    return [
        module
        for module in model.modules()
        if isinstance(getattr(module, "embed_positions", None), nn.Embedding)
        and "position_ids" not in inspect.signature(module.forward).parameters
    ]


def _apply(model: Any, decoder: Any, context: PatchContext, edits: Edits) -> None:
    edits.set(decoder.embed_positions, "__class__", _with_given_positions(decoder.embed_positions.__class__))
    for module in (model, decoder):  # some families' heads do not pass their other arguments on
        edits.set(module, "__class__", _with_positions(module.__class__))


def _is_needed(model: Any) -> bool:
    """Returns whether the model ignores its positions, or else checks that it counts them from zero."""
    token_ids = torch.arange(4)[None]
    own = model(token_ids, use_cache=False).logits
    near, far = (model(token_ids, position_ids=token_ids + at, use_cache=False).logits for at in (0, 50))
    return torch.equal(near, far) or not torch.equal(near, own)


PATCH = Patch(
    targets=(),
    reason="the stock decoder counts positions from the start of a call, which may be another request's",
    releases=">=5.0.0.dev0",
    remove_when="these decoders take position_ids",
    find=_find,
    apply=_apply,
    examples=(Example("bart", _SIZES), Example("marian", _SIZES | {"decoder_vocab_size": 50})),
    is_needed=_is_needed,
)
