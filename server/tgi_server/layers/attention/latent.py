"""Multi-head latent attention (MLA), whose cache holds one short vector for each token.

That vector is a latent followed by a rotated key that all heads share. A linear layer projects the latent up
to the rest of each head's key, and to its value. Attention may expand the cache with that layer, or absorb
it: project the queries down, attend to the cache as one KV head, and project the outputs up.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tgi_server.layers.linear import frozen


class UpProjection(nn.Module):
    """The weights that turn a latent into keys and values, in the layout of an attention backend."""

    def __init__(self, key_weight: Tensor, value_weight: Tensor, value_dim: int) -> None:
        super().__init__()
        self.key_weight, self.value_weight = frozen(key_weight), frozen(value_weight)
        self.value_dim = value_dim


# The functions below take both weights as [heads, outputs, rank].


def expand(projection: UpProjection, cached: Tensor) -> tuple[Tensor, Tensor]:
    """Turns [tokens, rank + rope] into keys and values of [1, heads, tokens, head_dim]."""
    heads, _, rank = projection.key_weight.shape
    key, value = (
        functional.linear(cached[:, :rank], weight.flatten(0, 1)).unflatten(1, (heads, -1)).transpose(0, 1)
        for weight in (projection.key_weight, projection.value_weight)
    )
    key = torch.cat([key, cached[:, rank:].expand(heads, -1, -1)], -1)
    if missing := key.shape[2] - value.shape[2]:  # fused operators take one width
        value = functional.pad(value, (0, missing))
    return key[None], value[None]


def absorb(projection: UpProjection, query: Tensor) -> Tensor:
    """Returns queries of [tokens, heads, rank + rope], which score the cache as these score the keys."""
    width = projection.key_weight.shape[1]
    absorbed = query[..., :width].transpose(0, 1) @ projection.key_weight
    return torch.cat([absorbed.transpose(0, 1), query[..., width:]], -1)


def project_output(projection: UpProjection, output: Tensor) -> Tensor:
    """Turns each head's weighted sum of the cache into that of its values."""
    latents = output[..., : projection.value_weight.shape[2]].transpose(0, 1)
    return (latents @ projection.value_weight.transpose(1, 2)).transpose(0, 1)
