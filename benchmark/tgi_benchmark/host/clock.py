"""Encodes the time of a step in the token that it produces, so that a client can measure delivery delay."""

from tokenizers import Tokenizer

from tgi_benchmark.errors import BenchmarkError

STEP_SECONDS = 0.01
_MIN_CYCLE_MS = 5000


def clock_words(tokenizer: Tokenizer) -> dict[str, int]:
    """Returns the words that serve as timestamps, with their token ids.

    Word n stands for any time.monotonic value, in milliseconds, that equals n modulo the number of words.
    """
    pairs = tokenizer.decode_batch([[token_id] * 2 for token_id in range(tokenizer.get_vocab_size())])
    words = {
        f" {parts[0]}": token_id
        for token_id, text in enumerate(pairs)
        if len(parts := text.split()) == 2
        and parts[0].isascii()
        and parts[0].isalpha()
        and text.endswith(f" {parts[0]}")
    }
    if len(words) < _MIN_CYCLE_MS:
        raise BenchmarkError(
            f"This mode needs a tokenizer with {_MIN_CYCLE_MS} English words, such as SmolLM2's."
        )
    return words
