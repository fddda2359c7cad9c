"""Finds a regular expression whose cost would explode in the middle of an answer, by trying it on texts."""

import random
import re
from collections.abc import Mapping
from functools import cache
from string import ascii_lowercase, digits

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_COUNT = re.compile(r"(\d{1,9})\s*,?\s*\}")
_HARMLESS_PRODUCT = 64
# In bytes. The patterns of a schema that has very many get shorter texts.
_SHORTEST_TEXT, _LONGEST_TEXT, _ALL_TEXTS = 100, 1500, 15_000
# This is llguidance's measure of work, for one byte. A mask for a real vocabulary takes up to some
# hundred times as much, which is still far below the engine's limit.
_FUEL = 60_000
# Ambiguity shows on runs of one kind of character, or on words between separators.
_ALPHABETS = (ascii_lowercase + digits, " ", "aeiou01 ", "ab1 ,.-\n")


@cache
def byte_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")


def find_too_ambiguous(grammars: Mapping[str, str]) -> str | None:
    """Takes llguidance's form of each pattern. The texts are seeded, so the verdict never varies."""
    suspects = [pattern for pattern in grammars if _has_large_counts(pattern)]
    for pattern in suspects:
        length = max(_SHORTEST_TEXT, min(_LONGEST_TEXT, _ALL_TEXTS // len(suspects)))
        limits = LLParserLimits(step_lexer_fuel=_FUEL + 10 * len(pattern), verbose_errors=False)
        start = LLMatcher(byte_vocabulary(), grammars[pattern], log_level=0, limits=limits)
        if any(_runs_out_of_fuel(start.deep_copy(), alphabet.encode(), length) for alphabet in _ALPHABETS):
            return pattern
    return None


def _has_large_counts(pattern: str) -> bool:
    """Only counted repetitions give a pattern more positions than it has characters."""
    product = 1
    for count in _COUNT.findall(pattern):
        if (product := product * max(int(count), 1)) > _HARMLESS_PRODUCT:
            return True
    return False


def _runs_out_of_fuel(matcher: LLMatcher, preferred: bytes, length: int) -> bool:
    choose = random.Random(0).choice
    for _ in range(length):
        allowed = matcher.compute_logit_bias()
        choices = [byte for byte in preferred if allowed[byte]] or [b for b in range(256) if allowed[b]]
        if matcher.is_stopped() or not choices:
            break
        matcher.consume_token(choose(choices))
    return matcher.get_error().startswith("lexer error")
