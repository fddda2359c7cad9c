"""Detects regular expressions that would become too costly during generation, by matching sample texts."""

import random
import re
from collections.abc import Mapping
from functools import cache
from string import ascii_lowercase, digits

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_COUNT = re.compile(r"(\d{1,9})\s*,?\s*\}")
_MAX_SAFE_COUNT_PRODUCT = 64
# The more patterns a schema has, the shorter the sample text for each.
_MIN_TEXT_BYTES, _MAX_TEXT_BYTES, _TOTAL_TEXT_BYTES = 100, 1500, 15_000
# Fuel is llguidance's measure of work, here for one byte. A mask for a real vocabulary takes up to a few
# hundred times as much, which is still far below the engine's limit.
_FUEL = 60_000
# Ambiguity shows on runs of one kind of character, or on words between separators.
_ALPHABETS = (ascii_lowercase + digits, " ", "aeiou01 ", "ab1 ,.-\n")


@cache
def byte_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")


def find_too_ambiguous(grammars: Mapping[str, str]) -> str | None:
    """Returns the first pattern that is too ambiguous to enforce, or None.

    `grammars` maps each pattern to its llguidance grammar. The texts are seeded, so the result never varies.
    """
    suspects = [pattern for pattern in grammars if _has_large_counts(pattern)]
    for pattern in suspects:
        length = max(_MIN_TEXT_BYTES, min(_MAX_TEXT_BYTES, _TOTAL_TEXT_BYTES // len(suspects)))
        limits = LLParserLimits(step_lexer_fuel=_FUEL + 10 * len(pattern), verbose_errors=False)
        start = LLMatcher(byte_vocabulary(), grammars[pattern], log_level=0, limits=limits)
        if any(_runs_out_of_fuel(start.deep_copy(), alphabet.encode(), length) for alphabet in _ALPHABETS):
            return pattern
    return None


def _has_large_counts(pattern: str) -> bool:
    """Returns whether counts such as `{1,50}` give the pattern far more states than it has characters."""
    product = 1
    for count in _COUNT.findall(pattern):
        if (product := product * max(int(count), 1)) > _MAX_SAFE_COUNT_PRODUCT:
            return True
    return False


def _runs_out_of_fuel(matcher: LLMatcher, preferred: bytes, length: int) -> bool:
    """Feeds the matcher allowed bytes, from `preferred` if possible, and returns whether its lexer fails."""
    choose = random.Random(0).choice
    for _ in range(length):
        allowed = matcher.compute_logit_bias()
        choices = [byte for byte in preferred if allowed[byte]] or [b for b in range(256) if allowed[b]]
        if matcher.is_stopped() or not choices:
            break
        matcher.consume_token(choose(choices))
    return matcher.get_error().startswith("lexer error")
