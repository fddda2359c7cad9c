"""The layers at which tensor-parallel ranks exchange their results.

In a backward pass, each rank holds a partial gradient of a tensor that all of them have, and the true one is
the sum of those. So the backward pass of an all-reduce is an all-reduce, and nothing is needed at the input
of a column-parallel layer. The gradient of every trained weight is partial too, be it sliced or replicated.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from tgi_server.layers.collectives import all_gather, all_reduce, local_columns
from tgi_server.planner.limits import ceil_div


class _AllReduce(torch.autograd.Function):
    """Sums copies: autograd may have saved the operand, and a residual branch shares the gradient."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return all_reduce(values.detach().clone())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return all_reduce(gradient.clone())


class _GatherLogits(torch.autograd.Function):
    """Every rank computes the whole loss, so the logits' gradient is not partial, and needs no exchange."""

    @staticmethod
    def forward(context: Any, logits: Tensor, tensor_size: int) -> Tensor:
        return all_gather(logits.detach(), tensor_size)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return local_columns(gradient), None


class RowParallel(nn.Module):
    """Sums the ranks' partial outputs of a row-parallel layer, or of a block of experts."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _sum_over_ranks(self.layer(*args, **kwargs))


def _sum_over_ranks(partial: Tensor) -> Tensor:
    return _AllReduce.apply(partial) if partial.requires_grad else all_reduce(partial)


def rms_norm(
    hidden: Tensor, gate: Tensor | None, weight: Tensor, epsilon: float, tensor_size: int = 1
) -> Tensor:
    """Normalizes one rank's even share of the channels. Mamba 2 applies a gate first."""
    values = hidden.float() if gate is None else hidden.float() * functional.silu(gate.float())
    variance = (values * values).mean(-1, keepdim=True)
    if tensor_size > 1:
        variance = _sum_over_ranks(variance / tensor_size)
    return weight * (values * (variance + epsilon).rsqrt()).to(hidden.dtype)


def is_rms_norm(norm: Any, is_gated: bool = False) -> bool:
    """Returns whether a stock module, which may have no weights yet, computes `rms_norm`."""
    if not hasattr(norm, "variance_epsilon") or [name for name, _ in norm.named_parameters()] != ["weight"]:
        return False
    generator = torch.Generator().manual_seed(0)
    weight, hidden, gate = torch.randn((3, 1, 1, len(norm.weight)), generator=generator, device="cpu")
    stock = functional_call(norm, {"weight": weight.flatten()}, (hidden, gate) if is_gated else (hidden,))
    wanted = rms_norm(hidden, gate if is_gated else None, weight, norm.variance_epsilon)
    return torch.allclose(stock, wanted, atol=1e-5)


class ParallelRMSNorm(nn.Module):
    """Replaces a norm over all of a layer's heads, whose channels lie on all the ranks."""

    def __init__(self, norm: Any, tensor_size: int) -> None:
        super().__init__()
        self.weight, self._epsilon, self._tensor_size = norm.weight, norm.variance_epsilon, tensor_size

    def forward(self, hidden: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(hidden, gate, self.weight, self._epsilon, self._tensor_size)


class VocabParallelEmbedding(nn.Module):
    """An embedding of which each rank has some rows."""

    first_row: Tensor  # the token id of the rank's first row
    first_owned: Tensor  # the first id that it answers for, as its rows may overlap the previous rank's

    def __init__(self, embedding: Any, vocab_size: int, tensor_rank: int, tensor_size: int) -> None:
        super().__init__()
        self.embedding, embedding.padding_idx = embedding, None
        span = vocabulary_span(vocab_size, tensor_rank, tensor_size)
        self._rows = len(span)
        # These are tensors and not numbers, so that all ranks compile to the same code.
        for name, value in (("first_row", span.start), ("first_owned", tensor_rank * len(span))):
            zero = torch.zeros(1, dtype=torch.long, device=embedding.weight.device)
            self.register_buffer(name, zero + value)

    @property
    def weight(self) -> Tensor:
        return self.embedding.weight

    def forward(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self.first_row
        is_owned = (token_ids >= self.first_owned) & (rows < self._rows)
        return all_reduce(torch.where(is_owned[..., None], self.embedding(rows.clamp(0, self._rows - 1)), 0))


class ParallelLMHead(nn.Module):
    """A language-model head of which each rank has some rows. Every rank gets all the logits."""

    def __init__(self, head: nn.Module, vocab_size: int, tensor_size: int) -> None:
        super().__init__()
        self.head, self._tensor_size = head, tensor_size
        length = len(vocabulary_span(vocab_size, 0, tensor_size))
        self._last_start, self._overlap = (tensor_size - 1) * length, tensor_size * length - vocab_size

    @property
    def weight(self) -> Any:
        """Some stock models read their head's weight for its dtype."""
        return self.head.weight

    def forward(self, hidden: Tensor) -> Tensor:
        local, size = self.head(hidden), self._tensor_size
        logits = _GatherLogits.apply(local, size) if local.requires_grad else all_gather(local, size)
        if not self._overlap:
            return logits
        return torch.cat(
            [logits[..., : self._last_start], logits[..., self._last_start + self._overlap :]], -1
        )


def vocabulary_span(vocab_size: int, tensor_rank: int, tensor_size: int) -> range:
    """Returns a rank's token ids. All spans have one length, so the last may overlap the one before it."""
    length = ceil_div(vocab_size, tensor_size)
    return range(start := min(tensor_rank * length, vocab_size - length), start + length)
