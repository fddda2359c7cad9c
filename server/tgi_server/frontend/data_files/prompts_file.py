"""Reads the file that `--prompts` names, for the benchmark and for `measure`."""

import json
import logging
from pathlib import Path

from tgi_server.frontend.chat.template import SYSTEM_ROLES, message_text
from tgi_server.frontend.data_files.files import read_file
from tgi_server.frontend.data_files.messages import Message, non_text_part_types, require_known_roles
from tgi_server.frontend.data_files.prompt import PROMPT_FIELDS, RecordPrompt, read_prompt, record_fields
from tgi_server.frontend.data_files.record import field_name, list_alternatives
from tgi_server.protocol.errors import ConfigError, ValidationError

logger = logging.getLogger(__name__)

# A prompt is text, or a conversation for the chat template.
Prompt = str | list[Message]

_MAX_REPORTED_RECORDS = 5


def read_prompts(path: Path, *, without_answers: bool = False) -> list[Prompt]:
    """Returns the file's prompts. Records with an empty prompt are skipped with a warning.

    With `without_answers`, a conversation ends with the user's first turn, and so holds no reference answer.
    """
    prompts, empty = [], []
    for record in read_file(path, "--prompts"):
        try:
            prompt = _read_record(record.checked_value())
        except ValidationError as error:
            raise ConfigError(f"--prompts {path} cannot be used: {record.place}: {error}.") from None
        messages = _without_answers(prompt) if without_answers else prompt.messages
        if prompt.is_empty or not messages:
            empty.append(record.place)
        else:
            prompts.append(prompt.text or messages)
    if not prompts:
        raise ConfigError(f"--prompts {path} is empty: it has no record with a prompt by a user.")
    if empty:
        more = f" and {len(empty) - _MAX_REPORTED_RECORDS} more" if len(empty) > _MAX_REPORTED_RECORDS else ""
        places = ", ".join(empty[:_MAX_REPORTED_RECORDS]) + more
        logger.warning("--prompts %s has empty prompts, which are left out: %s.", path, places)
    return prompts


def _read_record(value: object) -> RecordPrompt:
    if isinstance(value, dict) and not any(field_name(name) in PROMPT_FIELDS for name in value):
        raise ValidationError(f"it needs {list_alternatives(PROMPT_FIELDS)}")
    prompt = read_prompt(record_fields(value))
    require_known_roles(prompt.messages)
    if prompt.tools:
        raise ValidationError('"tools" is not supported here: remove it, or write it into a system prompt')
    if parts := non_text_part_types(prompt.messages):
        raise ValidationError(f'it has a part of type "{parts[0]:.40}", and only text can be used')
    try:
        json.dumps(prompt.messages, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        # Python's parser accepts these, but no server does.
        raise ValidationError("its prompt has a lone surrogate, NaN or infinity") from None
    return prompt


def _without_answers(prompt: RecordPrompt) -> list[Message]:
    """Returns a question with its history, or a conversation's system prompt and first question."""
    messages = prompt.messages
    questions = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "user" and message_text(message).strip()
    ]
    if not questions:
        return []
    if prompt.is_conversation and "history" not in prompt.used:
        system = [message for message in messages[: questions[0]] if message["role"] in SYSTEM_ROLES]
        return [
            {"role": message["role"], "content": message_text(message)}
            for message in (*system, messages[questions[0]])
        ]
    return messages[: questions[-1] + 1]


def plain_text(prompt: Prompt) -> str:
    """Joins a conversation's turns, for an API that takes no messages."""
    return prompt if isinstance(prompt, str) else "\n\n".join(filter(None, map(message_text, prompt)))
