"""The stages of sampling. Logits are [rows, vocabulary], and each setting is a column, [rows, 1].

A row whose settings are neutral passes through a stage unchanged to the bit, so a stage can be skipped
when no row needs it, and a request's neighbours cannot matter.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# A slot's count of an id is its count in the answer, plus this if the prompt has it.
IN_PROMPT = 0.5
# Above any sum of probabilities, rounding included.
KEEP_ALL = 2.0
WORD_BITS = 32


def add_biases(logits: Tensor, token_ids: Tensor, biases: Tensor) -> Tensor:
    return logits.scatter_add(1, token_ids.long(), biases)


def shift_flagged(logits: Tensor, words: Tensor, amount: Tensor) -> Tensor:
    """`words` has one bit for each token."""
    places = torch.arange(WORD_BITS, dtype=words.dtype, device=words.device)
    flags = torch.bitwise_right_shift(words[..., None], places).bitwise_and(1).flatten(1)
    return torch.where(flags[:, : logits.shape[1]] > 0, logits + amount, logits)


def penalize(
    logits: Tensor, counts: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor
) -> Tensor:
    repeated = torch.where(logits < 0, logits * repetition, logits / repetition)
    in_answer = counts.floor()
    return (
        torch.where(counts > 0, repeated, logits) - frequency * in_answer - presence * in_answer.clamp(max=1)
    )


def apply_temperature(logits: Tensor, temperature: Tensor) -> Tensor:
    # With the peak at zero, no temperature is small enough to overflow.
    return (logits - logits.amax(-1, keepdim=True)) / temperature


def keep_top(
    logits: Tensor, top_k: Tensor, top_p: Tensor, sort_descending: Callable[[Tensor], Tensor]
) -> Tensor:
    """Top-k, then top-p. Tokens that tie with the last one kept stay too."""
    ranked = sort_descending(logits)
    within_k = ranked >= ranked.gather(-1, top_k.long() - 1)
    probabilities = torch.where(within_k, ranked, -torch.inf).softmax(-1)
    kept = within_k & (probabilities.cumsum(-1) - probabilities < top_p)
    lowest = torch.where(kept, ranked, torch.inf).amin(-1, keepdim=True)
    return logits.masked_fill(logits < lowest, -torch.inf)


def keep_typical(logits: Tensor, typical_p: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1)
    probabilities = logprobs.exp()
    entropy = -torch.where(probabilities > 0, probabilities * logprobs, 0).sum(-1, keepdim=True)
    distance = (logprobs + entropy).abs()
    ranked, order = distance.sort(-1)
    short_of_mass = probabilities.gather(-1, order).cumsum(-1) < typical_p
    last = short_of_mass.float().sum(-1, keepdim=True).clamp(max=logits.shape[-1] - 1).long()
    return logits.masked_fill(distance > ranked.gather(-1, last), -torch.inf)


def draw(logprobs: Tensor, noise: Tensor) -> Tensor:
    """Gumbel-max twice: a row of the vocabulary's square by its mass, then a token in that row.

    It is exact, and needs two square roots of the vocabulary in noise. Unlike a search through the
    cumulative sum, it almost never changes its choice when rounding moves the logits.
    """
    rows, vocab_size = logprobs.shape
    side = noise.shape[1] // 2
    grid = functional.pad(logprobs, (0, side * side - vocab_size), value=-torch.inf).view(rows, side, side)
    line = (grid.exp().sum(-1).log() + noise[:, :side]).argmax(-1)
    tokens = grid.gather(1, line[:, None, None].expand(rows, 1, side)).squeeze(1)
    # Only a row of NaN can land in the padding; its request fails, but its id must still be safe to use.
    return (line * side + (tokens + noise[:, side:]).argmax(-1)).clamp(max=vocab_size - 1)
