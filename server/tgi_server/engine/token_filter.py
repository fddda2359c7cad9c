"""Turns a request's `allowed_token_ids`, `bad_words` and `min_tokens` into the mask of each new token."""

from collections import defaultdict

from tgi_server.protocol.messages import TokenRules

NO_TOKEN_LEFT = "no token is left that `allowed_token_ids`, `bad_words` and any grammar all allow: relax one"


class TokenFilter:
    """Computes masks from the answer so far. It has no state, so drafts and resumed answers need no care."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._allowed = _bits(rules.allowed)
        self._early = self._to_mask(self._allowed & ~_bits(rules.ending))
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in rules.bad_words:
            self._banned_after[word[:-1]].append(word[-1])
        self._lengths = set(map(len, self._banned_after))
        self.lookback = max(self._lengths, default=0)  # how many of the answer's tokens a mask depends on

    def mask(self, answer_length: int, last_ids: tuple[int, ...], grammar_mask: bytes | None) -> bytes:
        """Returns one bit for each token that may follow an answer of that length and those last tokens."""
        mask = self._early if answer_length < self._rules.min_tokens else self._rules.allowed
        endings = (last_ids[-length:] for length in self._lengths)
        banned = {token_id for ending in endings for token_id in self._banned_after.get(ending, ())}
        if not banned and grammar_mask is None:
            return mask
        bits = _bits(mask) & ~sum(1 << token_id for token_id in banned)
        if grammar_mask is not None:
            # An answer that satisfies its grammar and has no way to go on may always end.
            grammar = _bits(grammar_mask)
            bits = bits & grammar or grammar & _bits(self._rules.ending)
        return self._to_mask(bits)

    def _to_mask(self, bits: int) -> bytes:
        return bits.to_bytes(len(self._rules.allowed), "little")


def _bits(mask: bytes) -> int:
    return int.from_bytes(mask, "little")
