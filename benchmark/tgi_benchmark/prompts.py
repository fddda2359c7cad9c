"""Loads prompts from a file, or generates seeded prompts of an exact token length with distinct prefixes."""

import functools
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tgi_benchmark.display import warn
from tgi_benchmark.errors import BenchmarkError, one_line
from tgi_benchmark.results import Workload
from tgi_server.config import environment
from tgi_server.frontend.data_files.prompts_file import Prompt, read_prompts
from tgi_server.protocol.errors import ConfigError


def read_prompt_file(path: Path) -> list[Prompt]:
    """Reads a prompt file, and drops any answers that it holds."""
    try:
        return read_prompts(path, without_answers=True)
    except ConfigError as error:
        raise BenchmarkError(str(error)) from None


def file_prompts(path: Path, seed: int, needed: int) -> Iterator[Prompt]:
    """Cycles through a file's shuffled prompts, and warns if there are fewer than `needed`."""
    prompts = read_prompt_file(path)
    if len(prompts) < needed:
        warn(f"{needed} requests will share {len(prompts)} prompts, which a prefix cache will speed up.")
    random.Random(seed).shuffle(prompts)
    return itertools.cycle(prompts)


def load_tokenizer(model: str) -> Tokenizer:
    environment.prepare_hub_client()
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


def make_prompts(tokenizer: Tokenizer, workload: Workload) -> Iterator[str]:
    """Yields synthetic prompts of the workload's input length, without end."""
    assert workload.input_tokens is not None
    words = _one_token_words(tokenizer)
    rng = random.Random(workload.seed)
    # A prefix cache matches from the start, so the first words are drawn without replacement.
    first_words = itertools.cycle(rng.sample(words, len(words)))
    for first in first_words:
        rest = rng.choices(words, k=workload.input_tokens - 1)
        yield _cut_to_length(tokenizer, [first, *rest], workload.input_tokens)


@functools.lru_cache(maxsize=1)
def _one_token_words(tokenizer: Tokenizer) -> list[str]:
    """Returns the words that encode to one token.

    Random token ids would not work, because tokens merge and split when their text is encoded again.
    """
    pieces = tokenizer.decode_batch([[token_id] for token_id in range(tokenizer.get_vocab_size())])
    candidates = sorted({word for piece in pieces if (word := piece.strip()).isascii() and word.isalpha()})
    # Each word is encoded after another one, because tokenizers treat the start of a text differently.
    lead_length = len(tokenizer.encode("a"))
    encodings = tokenizer.encode_batch([f"a {word}" for word in candidates])
    words = [
        word for word, encoding in zip(candidates, encodings, strict=True) if len(encoding) == lead_length + 1
    ]
    if not words:
        raise BenchmarkError("Cannot make prompts: this tokenizer has no Latin word that is one token.")
    return words


def _cut_to_length(tokenizer: Tokenizer, words: list[str], length: int) -> str:
    """Joins words into a prompt of `length` tokens, including special tokens, which servers count too."""
    # Byte-level vocabularies hold a word together with the space before it; others add that space.
    text = min((lead + words[0] for lead in ("", " ")), key=lambda start: len(tokenizer.encode(start)))
    shortest = len(tokenizer.encode(text))
    if length < shortest:
        raise BenchmarkError(f"--input-tokens must be at least {shortest} with this tokenizer.")
    text = " ".join([text, *words[1 : 1 + length - shortest]])
    if len(tokenizer.encode(text)) != length:
        raise BenchmarkError(f"Cannot make a prompt of {length} tokens: this tokenizer merges across words.")
    return text
