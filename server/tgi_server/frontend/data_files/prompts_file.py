"""The file that `--prompts` names, for the benchmark and for `measure`."""

import json
import logging
from pathlib import Path

from tgi_server.frontend.data_files.files import read_file
from tgi_server.frontend.data_files.messages import Message, other_parts, require_known_roles, text_of
from tgi_server.frontend.data_files.prompt import PROMPT_FIELDS, RecordPrompt, fields_of, read_prompt
from tgi_server.frontend.data_files.record import either, field_name
from tgi_server.protocol.errors import ConfigError, ValidationError

logger = logging.getLogger(__name__)

# Text, or a conversation for the chat template.
Prompt = str | list[Message]

_PLACES_SHOWN = 5


def read_prompts(path: Path, *, to_answer: bool = False) -> list[Prompt]:
    """Records with an empty prompt are left out, and reported.

    With `to_answer`, a conversation ends with the user's first turn, and so holds no reference answer.
    """
    prompts, empty = [], []
    for record in read_file(path, "--prompts"):
        try:
            found = _read(record.checked_value())
        except ValidationError as error:
            raise ConfigError(f"--prompts {path} cannot be used: {record.place}: {error}.") from None
        messages = _to_answer(found) if to_answer else found.messages
        if found.is_empty or not messages:
            empty.append(record.place)
        else:
            prompts.append(found.text or messages)
    if not prompts:
        raise ConfigError(f"--prompts {path} is empty: it has no record with a prompt by a user.")
    if empty:
        more = f" and {len(empty) - _PLACES_SHOWN} more" if len(empty) > _PLACES_SHOWN else ""
        places = ", ".join(empty[:_PLACES_SHOWN]) + more
        logger.warning("--prompts %s has empty prompts, which are left out: %s.", path, places)
    return prompts


def _read(value: object) -> RecordPrompt:
    if isinstance(value, dict) and not any(field_name(name) in PROMPT_FIELDS for name in value):
        raise ValidationError(f"it needs {either(PROMPT_FIELDS)}")
    prompt = read_prompt(fields_of(value))
    require_known_roles(prompt.messages)
    if prompt.tools:
        raise ValidationError('"tools" is not supported here: remove it, or write it into a system prompt')
    if parts := other_parts(prompt.messages):
        raise ValidationError(f'it has a part of type "{parts[0]:.40}", and only text can be used')
    try:
        json.dumps(prompt.messages, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        # Python reads these, and no server does.
        raise ValidationError("its prompt has a lone surrogate, NaN or infinity") from None
    return prompt


def _to_answer(prompt: RecordPrompt) -> list[Message]:
    """A question keeps its history. A conversation keeps its system prompt, and its first question."""
    messages = prompt.messages
    questions = [at for at, each in enumerate(messages) if each["role"] == "user" and text_of(each).strip()]
    if not questions:
        return []
    if prompt.is_conversation and "history" not in prompt.used:
        system = [each for each in messages[: questions[0]] if each["role"] in ("system", "developer")]
        return [
            {"role": each["role"], "content": text_of(each)} for each in (*system, messages[questions[0]])
        ]
    return messages[: questions[-1] + 1]


def plain_text(prompt: Prompt) -> str:
    """Joins a conversation's turns, for an API that takes no messages."""
    return prompt if isinstance(prompt, str) else "\n\n".join(filter(None, map(text_of, prompt)))
