"""Seeded prompts of an exact length in tokens, none of which starts like another."""

import itertools
import random
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tgi_benchmark.errors import BenchmarkError, one_line
from tgi_benchmark.results import Workload


def load_tokenizer(model: str) -> Tokenizer:
    try:
        folder = Path(model)
        path = folder / "tokenizer.json" if folder.is_dir() else hf_hub_download(model, "tokenizer.json")
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise BenchmarkError(
            f"Cannot load tokenizer.json of {model}; give a Hub id or a model's folder: {one_line(error)}"
        ) from error
    # Either would hide a prompt's true length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def make_prompts(tokenizer: Tokenizer, workload: Workload) -> list[list[str]]:
    """One prompt a stream for the warm-up, and then for each run."""
    words = _one_token_words(tokenizer)
    generator = random.Random(workload.seed)
    # A prefix cache matches from the start, so the first words are drawn without replacement.
    first_words = itertools.cycle(generator.sample(words, len(words)))

    def prompt() -> str:
        rest = generator.choices(words, k=workload.input_tokens - 1)
        return _cut_to_length(tokenizer, [next(first_words), *rest], workload.input_tokens)

    return [[prompt() for _ in range(workload.streams)] for _ in range(1 + workload.runs)]


def _one_token_words(tokenizer: Tokenizer) -> list[str]:
    """Random ids would not do: decoded and encoded again, they merge and split."""
    pieces = tokenizer.decode_batch([[token_id] for token_id in range(tokenizer.get_vocab_size())])
    candidates = sorted({word for piece in pieces if (word := piece.strip()).isascii() and word.isalpha()})
    # Each is tried after another word, since tokenizers treat the start of a text differently.
    lead_length = len(tokenizer.encode("a"))
    encodings = tokenizer.encode_batch([f"a {word}" for word in candidates])
    words = [
        word for word, encoding in zip(candidates, encodings, strict=True) if len(encoding) == lead_length + 1
    ]
    if not words:
        raise BenchmarkError("Cannot make prompts: this tokenizer has no Latin word that is one token.")
    return words


def _cut_to_length(tokenizer: Tokenizer, words: list[str], length: int) -> str:
    """The length includes what the tokenizer adds, such as a start token, as servers count that too."""
    # Byte-level vocabularies hold a word together with the space before it; others add that space.
    text = min((lead + words[0] for lead in ("", " ")), key=lambda start: len(tokenizer.encode(start)))
    shortest = len(tokenizer.encode(text))
    if length < shortest:
        raise BenchmarkError(f"--input-tokens must be at least {shortest} with this tokenizer.")
    text = " ".join([text, *words[1 : 1 + length - shortest]])
    if len(tokenizer.encode(text)) != length:
        raise BenchmarkError(f"Cannot make a prompt of {length} tokens: this tokenizer merges across words.")
    return text
