"""The logits processors that a request's numeric sampling parameters control, in the order that they run.

Logits are [rows, vocabulary], and each setting is a column, [rows, 1]. A row with default parameters gets
the same result whether or not a processor runs. So a processor is skipped when no row needs it, and a
request's neighbours cannot change its answer.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_server.protocol.messages import Sampling

# A slot's count of a token is its count in the answer, plus this if the prompt has it.
IN_PROMPT = 0.5
# This is above any sum of probabilities, rounding included.
_KEEP_ALL = 2.0
# Factors are held between this and its inverse, where float32 logits cannot overflow.
_MIN_FACTOR = 1e-20
# A top-k of up to this many tokens is found without sorting the vocabulary.
MAX_SMALL_TOP_K = 128


class Context(NamedTuple):
    """What a processor may use besides its settings."""

    token_counts: Callable[[], Tensor]  # returns how often each row's request has had each token
    sort_descending: Callable[[Tensor], Tensor]


class LogitsProcessor(NamedTuple):
    """One stage of sampling. Its parameters are those of `effective_sampling`."""

    is_needed: Callable[[Sampling, int], bool]  # (parameters, vocabulary size)
    settings: Callable[[Sampling, int], tuple[float, ...]]  # a row's columns, from the same two
    apply: Callable[..., Tensor]  # (logits, context, *columns) -> logits


def _penalize(
    logits: Tensor, context: Context, repetition: Tensor, frequency: Tensor, presence: Tensor
) -> Tensor:
    counts = context.token_counts()
    repeated = torch.where(logits < 0, logits * repetition, logits / repetition)
    in_answer = counts.floor()
    return (
        torch.where(counts > 0, repeated, logits) - frequency * in_answer - presence * in_answer.clamp(max=1)
    )


def _apply_temperature(logits: Tensor, context: Context, temperature: Tensor) -> Tensor:
    # With the largest logit at zero, no temperature is small enough to overflow.
    return (logits - logits.amax(-1, keepdim=True)) / temperature


def _keep_small_top(logits: Tensor, context: Context, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Does what `_keep_top` does, from the largest logits alone. A top-k of 0 leaves its row unchanged."""
    ranked = logits.topk(min(MAX_SMALL_TOP_K, logits.shape[-1])).values
    weights, last = (ranked - ranked[:, :1]).exp(), top_k.clamp(min=1).long() - 1
    kth = ranked.gather(-1, last)
    # The tokens that tie with the k-th share the mass that top-p divides, and need not all be in `ranked`.
    tied = (logits == kth).float().sum(-1, keepdim=True) * weights.gather(-1, last)
    probabilities = weights / (torch.where(ranked > kth, weights, 0).sum(-1, keepdim=True) + tied)
    lowest = _lowest_kept(ranked, ranked >= kth, probabilities, top_p)
    return logits.masked_fill(logits < torch.where(top_k > 0, lowest, -torch.inf), -torch.inf)


def _keep_top(logits: Tensor, context: Context, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Applies top-k and then top-p. Tokens that tie with the last one kept are kept too."""
    ranked = context.sort_descending(logits)
    within_k = ranked >= ranked.gather(-1, top_k.long() - 1)
    probabilities = torch.where(within_k, ranked, -torch.inf).softmax(-1)
    return logits.masked_fill(logits < _lowest_kept(ranked, within_k, probabilities, top_p), -torch.inf)


def _lowest_kept(ranked: Tensor, within_k: Tensor, probabilities: Tensor, top_p: Tensor) -> Tensor:
    kept = within_k & (probabilities.cumsum(-1) - probabilities < top_p)
    return torch.where(kept, ranked, torch.inf).amin(-1, keepdim=True)


def _keep_min_p(logits: Tensor, context: Context, log_min_p: Tensor) -> Tensor:
    """Removes the tokens that are less likely than `min_p` times the likeliest."""
    return logits.masked_fill(logits - logits.amax(-1, keepdim=True) < log_min_p, -torch.inf)


def _keep_typical(logits: Tensor, context: Context, typical_p: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1)
    probabilities = logprobs.exp()
    entropy = -torch.where(probabilities > 0, probabilities * logprobs, 0).sum(-1, keepdim=True)
    distance = (logprobs + entropy).abs()
    ranked, order = distance.sort(-1)
    short_of_mass = probabilities.gather(-1, order).cumsum(-1) < typical_p
    last = short_of_mass.float().sum(-1, keepdim=True).clamp(max=logits.shape[-1] - 1).long()
    return logits.masked_fill(distance > ranked.gather(-1, last), -torch.inf)


def _factor(value: float) -> float:
    return min(max(value, _MIN_FACTOR), 1 / _MIN_FACTOR)


def _mass(value: float) -> float:
    return _KEEP_ALL if value >= 1 else max(value, _MIN_FACTOR)


def _has_small_top_k(params: Sampling, vocab_size: int) -> bool:
    return 0 < params.top_k <= min(MAX_SMALL_TOP_K, vocab_size - 1)


def _needs_sort(params: Sampling, vocab_size: int) -> bool:
    return (0 < params.top_k < vocab_size or params.top_p < 1) and not _has_small_top_k(params, vocab_size)


PROCESSORS = (
    LogitsProcessor(
        is_needed=lambda params, _: params.has_penalty,
        settings=lambda params, _: (
            _factor(params.repetition_penalty),
            params.frequency_penalty,
            params.presence_penalty,
        ),
        apply=_penalize,
    ),
    LogitsProcessor(
        is_needed=lambda params, _: params.temperature > 0,
        settings=lambda params, _: (_factor(params.temperature or 1),),
        apply=_apply_temperature,
    ),
    # A request's own parameters choose one of these two, so its neighbours cannot change how it is rounded.
    LogitsProcessor(
        is_needed=_has_small_top_k,
        settings=lambda params, vocab_size: (
            params.top_k * _has_small_top_k(params, vocab_size),
            _mass(params.top_p),
        ),
        apply=_keep_small_top,
    ),
    LogitsProcessor(
        is_needed=_needs_sort,
        settings=lambda params, vocab_size: (
            (min(params.top_k or vocab_size, vocab_size), _mass(params.top_p))
            if _needs_sort(params, vocab_size)
            else (vocab_size, _KEEP_ALL)
        ),
        apply=_keep_top,
    ),
    LogitsProcessor(
        is_needed=lambda params, _: params.min_p > 0,
        settings=lambda params, _: (math.log(params.min_p) if params.min_p else -math.inf,),
        apply=_keep_min_p,
    ),
    LogitsProcessor(
        is_needed=lambda params, _: params.typical_p < 1,
        settings=lambda params, _: (_mass(params.typical_p),),
        apply=_keep_typical,
    ),
)


def effective_sampling(sampling: Sampling) -> Sampling:
    """Returns the parameters that take effect: for a greedy request, only its penalties."""
    if sampling.temperature > 0:
        return sampling
    return Sampling(
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
    )
