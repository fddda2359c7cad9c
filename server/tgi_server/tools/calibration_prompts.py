"""Turns a file's prompts into the token ids that a calibration runs."""

from typing import Any

from tgi_server.frontend.data_files.prompts_file import Prompt
from tgi_server.protocol.errors import ConfigError


def tokenize_prompts(tokenizer: Any, prompts: list[Prompt], max_tokens: int) -> list[list[int]]:
    """Returns the prompts' token ids. A prompt that is longer than `max_tokens` is split into chunks."""
    chunks = []
    for number, prompt in enumerate(prompts, 1):
        try:
            is_text = isinstance(prompt, str)
            text = prompt if is_text else tokenizer.apply_chat_template(prompt, tokenize=False)
            token_ids = tokenizer.encode(text, add_special_tokens=is_text, verbose=False)
        except Exception as error:
            cause = str(error).partition("!")[0].partition("\n")[0]
            raise ConfigError(f"Prompt {number} cannot be tokenized ({cause}): give plain text.") from None
        chunks += [token_ids[start : start + max_tokens] for start in range(0, len(token_ids), max_tokens)]
    if not chunks:
        raise ConfigError("The prompts have no tokens: give some typical text.")
    return chunks
