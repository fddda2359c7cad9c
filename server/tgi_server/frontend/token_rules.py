"""Checks `allowed_token_ids`, `bad_words` and `min_tokens`, and turns them into the engine's `TokenRules`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from tgi_server.frontend.options import Options
from tgi_server.frontend.sampling import check_range, invalid_value
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.protocol.errors import ValidationError, require_unicode
from tgi_server.protocol.messages import TokenRules

MAX_BAD_WORDS = 4096
MAX_BAD_WORD_CHARACTERS = 128


class TokenRulesBuilder:
    """Builds the rules of requests for one model. Threads may share it."""

    def __init__(self, tokenizer: TextTokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = [token_id for token_id in eos_ids if 0 <= token_id < vocab_size]
        # All the prompts of a request have the same rules, which may take long to tokenize.
        self._cached_rules = lru_cache(maxsize=4)(self._rules)

    def build(self, options: Options, max_new_tokens: int) -> TokenRules | None:
        """Returns None if the options rule out no token. Their stop tokens must have been checked."""
        if not (options.min_tokens or options.bad_words or options.allowed_token_ids):
            return None
        if not 0 <= options.min_tokens <= max_new_tokens:
            rule = f">= 0 and at most the {max_new_tokens} tokens that the answer may have"
            raise invalid_value("min_tokens", rule, options.min_tokens)
        return self._cached_rules(
            options.allowed_token_ids, options.bad_words, options.stop_token_ids, options.min_tokens
        )

    def _rules(
        self, allowed_ids: tuple[int, ...], words: tuple[str, ...], stop_ids: tuple[int, ...], min_tokens: int
    ) -> TokenRules:
        for token_id in (min(allowed_ids, default=0), max(allowed_ids, default=0)):
            check_range("allowed_token_ids", token_id, 0, self._vocab_size - 1)
        spellings = self._spellings(words)
        allowed = self._bits(allowed_ids) if allowed_ids else (1 << self._vocab_size) - 1
        allowed &= ~self._bits(ids[0] for ids in spellings if len(ids) == 1)
        ending = self._bits((*self._eos_ids, *stop_ids))
        if not (allowed & ~ending if min_tokens else allowed):
            raise ValidationError(
                "`allowed_token_ids` has no token that `bad_words` and `min_tokens` allow: add one"
            )
        size = (self._vocab_size + 7) // 8
        return TokenRules(
            allowed=allowed.to_bytes(size, "little"),
            bad_words=tuple(sorted(ids for ids in spellings if len(ids) > 1)),
            ending=ending.to_bytes(size, "little"),
            min_tokens=min_tokens,
        )

    def _spellings(self, words: Sequence[str]) -> set[tuple[int, ...]]:
        """Returns each word's token ids, as at the start of a text and as after a space."""
        if len(words) > MAX_BAD_WORDS:
            raise invalid_value("bad_words", f"at most {MAX_BAD_WORDS} strings", len(words))
        texts: set[str] = set()
        for word in words:
            if not 1 <= len(word) <= MAX_BAD_WORD_CHARACTERS:
                raise invalid_value(
                    "bad_words", f"strings of 1 to {MAX_BAD_WORD_CHARACTERS} characters", len(word)
                )
            require_unicode(word, "`bad_words`")
            texts |= {bare, f" {bare}"} if (bare := word.lstrip()) else {word}
        encoded = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return {tuple(ids) for ids in encoded if ids and max(ids) < self._vocab_size}

    def _bits(self, token_ids: Iterable[int]) -> int:
        mask = bytearray(self._vocab_size // 8 + 1)
        for token_id in token_ids:
            mask[token_id // 8] |= 1 << token_id % 8
        return int.from_bytes(mask, "little")
