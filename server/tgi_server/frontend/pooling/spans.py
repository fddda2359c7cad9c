"""Cuts a question's context into windows of tokens, and finds the answer's span from their logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tgi_server.protocol.errors import ValidationError, require_unicode

_CONTEXT = 1  # of the pair
_OVERLAP_DIVISOR = 3


@dataclass(frozen=True)
class Span:
    """`text` is context[start:end]. `score` is the probability of its start times that of its end."""

    text: str
    start: int
    end: int
    score: float


def windows_of(tokenizer: Any, question: str, context: str, length: int) -> list[Any]:
    """Returns the tokenized windows, which overlap so that an answer is whole in at least one."""
    encoded = []
    for field, text in (("question", question), ("context", context)):
        if not isinstance(text, str):
            raise ValidationError(f"`{field}` must be text. Given: {type(text).__name__}")
        require_unicode(text, f"`{field}`")
        encoded.append(tokenizer.encode(text, add_special_tokens=False))
        if not len(encoded[-1]):
            raise ValidationError(f"`{field}` cannot be empty")
    asked, searched = encoded
    if len(asked) > length // 2:
        raise ValidationError(f"`question` must have at most {length // 2} tokens. Given: {len(asked)}")
    room = length - len(asked) - tokenizer.num_special_tokens_to_add(True)
    searched.truncate(room, min(length // _OVERLAP_DIVISOR, room // 2))
    first = tokenizer.post_process(asked, searched)
    return [first, *first.overflowing]


def best_span(window: Any, logits: NDArray[np.float32], context: str, max_tokens: int) -> Span:
    """Returns the likeliest span of a window, extended to whole words."""
    inside = np.array([each == _CONTEXT for each in window.sequence_ids])
    counted = inside.copy()
    counted[0] = True  # it stands for no answer, and so takes its share of the probability
    weights = np.where(counted, logits, -np.inf)
    weights = np.exp(weights - weights.max(1, keepdims=True))
    starts, ends = weights / weights.sum(1, keepdims=True)
    allowed = np.tril(np.triu(np.outer(inside, inside)), max_tokens - 1)
    scores = np.where(allowed, np.outer(starts, ends), -1)
    first, last = map(int, np.unravel_index(scores.argmax(), scores.shape))
    start = window.word_to_chars(window.token_to_word(first), _CONTEXT)[0]
    end = window.word_to_chars(window.token_to_word(last), _CONTEXT)[1]
    return Span(context[start:end], start, end, float(scores[first, last]))
