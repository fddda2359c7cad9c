"""A token that tells the time, so that a client can see how long it took to arrive."""

from tokenizers import Tokenizer

from tgi_benchmark.errors import BenchmarkError

STEP_SECONDS = 0.01
_SHORTEST_CYCLE_MS = 5000


def clock_words(tokenizer: Tokenizer) -> dict[str, int]:
    """With their ids. The nth stands for the milliseconds of time.monotonic that leave that remainder."""
    pairs = tokenizer.decode_batch([[token_id] * 2 for token_id in range(tokenizer.get_vocab_size())])
    words = {
        f" {parts[0]}": token_id
        for token_id, text in enumerate(pairs)
        if len(parts := text.split()) == 2
        and parts[0].isascii()
        and parts[0].isalpha()
        and text.endswith(f" {parts[0]}")
    }
    if len(words) < _SHORTEST_CYCLE_MS:
        raise BenchmarkError(f"This needs a tokenizer with {_SHORTEST_CYCLE_MS} English words, as SmolLM2's.")
    return words
