"""Draft heads, as stock models of one layer that also reads features.

A feature is a vector that the target model derives from its hidden states at one position. A head combines it
with the next token's embedding, and predicts the token after that. Its own output is the next feature.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The attribute of a config that makes its model a head. It holds `Eagle3Options` or `MtpOptions`.
HEAD_OPTIONS = "draft_head_options"


class Eagle3Options(NamedTuple):
    target_size: int  # of the target's hidden states that make a feature, side by side
    vocab_size: int  # of the head's outputs, which are the most frequent of the target's tokens
    norm_before_residual: bool
    norm_before_fc: bool


class MtpOptions(NamedTuple):
    features_first: bool = False  # in the input of the projection


class _HeadLayer(nn.Module):
    """Takes a stock decoder layer's place, and holds it as `block`."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        # Some models read a layer's plain attributes, such as its kind of attention.
        vars(self).update({name: value for name, value in vars(block).items() if not name.startswith("_")})
        self.block = block


class Eagle3Layer(_HeadLayer):
    """A Llama layer whose attention reads the embedding and the feature side by side."""

    def __init__(self, block: Any, norm: Any, options: Eagle3Options) -> None:
        super().__init__(block)
        size, dtype = len(norm.weight), norm.weight.dtype
        self._options = options
        self.hidden_norm = copy.deepcopy(norm)
        self.fc = nn.Linear(options.target_size, size, bias=False, dtype=dtype)
        self.input_norm = None
        if options.norm_before_fc:
            self.input_norm = type(norm)(options.target_size, norm.variance_epsilon).to(dtype)
        for name in ("q_proj", "k_proj", "v_proj"):
            stock = getattr(block.self_attn, name)
            wider = nn.Linear(2 * size, stock.out_features, stock.bias is not None, dtype=dtype)
            setattr(block.self_attn, name, wider)

    def project(self, target_states: Tensor) -> Tensor:
        """Returns the features of the target's hidden states."""
        return self.fc(target_states if self.input_norm is None else self.input_norm(target_states))

    def forward(self, embeddings: Tensor, *, features: Tensor | None = None, **kwargs: Any) -> Tensor:
        if features is None:  # the probe gives none, and must see every linear layer called
            features = self.project(embeddings.new_zeros(*embeddings.shape[:2], self._options.target_size))
        block, normed = self.block, self.hidden_norm(features)
        attended = block.self_attn(torch.cat([block.input_layernorm(embeddings), normed], -1), **kwargs)[0]
        hidden = attended + (normed if self._options.norm_before_residual else features)
        return hidden + block.mlp(block.post_attention_layernorm(hidden))


class MtpLayer(_HeadLayer):
    """One of the target's own layers, after a projection of the embedding and the feature."""

    def __init__(self, block: Any, norm: Any, options: MtpOptions) -> None:
        super().__init__(block)
        self._features_first = options.features_first
        self.enorm, self.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
        self.eh_proj = nn.Linear(2 * len(norm.weight), len(norm.weight), bias=False, dtype=norm.weight.dtype)

    def forward(self, embeddings: Tensor, *args: Any, features: Tensor | None = None, **kwargs: Any) -> Any:
        # The probe gives no features.
        parts = [self.enorm(embeddings), self.hnorm(embeddings if features is None else features)]
        hidden = self.eh_proj(torch.cat(parts[::-1] if self._features_first else parts, -1))
        return self.block.forward(hidden, *args, **kwargs)


def make_head(model: Any) -> None:
    """Turns a stock model into a draft head, if its config says so."""
    body = model.base_model
    match getattr(model.config, HEAD_OPTIONS, None):
        case Eagle3Options() as options:
            body.layers[0] = Eagle3Layer(body.layers[0], body.norm, options)
            size, dtype = len(body.norm.weight), body.norm.weight.dtype
            model.lm_head = nn.Linear(size, options.vocab_size, bias=False, dtype=dtype)
        case MtpOptions() as options:
            body.layers[0] = MtpLayer(body.layers[0], body.norm, options)
