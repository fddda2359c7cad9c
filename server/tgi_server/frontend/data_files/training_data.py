"""Reads a file of training records as tokenized examples."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.data_files.files import read_records
from tgi_server.frontend.data_files.labels import Range, label_chat
from tgi_server.frontend.data_files.messages import Message
from tgi_server.frontend.data_files.prompt import record_fields
from tgi_server.frontend.data_files.training_record import (
    KNOWN_FIELDS,
    ChatExample,
    TextExample,
    read_example,
    reasoning_field,
    without_reasoning,
)
from tgi_server.frontend.tool_calls.tool_set import validate_tools
from tgi_server.frontend.validation import Validator
from tgi_server.protocol.errors import RequestError, ValidationError
from tgi_server.protocol.training import Example

logger = logging.getLogger(__name__)

_MAX_REPORTED_ERRORS = 5


class ExampleReader:
    """Tokenizes and labels training records with the served model's tokenizer and chat template."""

    def __init__(self, validator: Validator, eos_ids: Sequence[int], max_tokens: int, truncate: bool) -> None:
        self._tokenizer = validator.tokenizer
        self._renderer = validator.chat_renderer
        self._vocab_size = validator.limits.vocab_size
        self._eos_ids = list(eos_ids)
        self._max_tokens = max_tokens
        self._truncate = truncate

    def read(self, content: bytes, field: str) -> tuple[Example, ...]:
        """Returns the file's examples, or raises an error that names `field` and the first bad records."""
        examples, errors, names = [], [], set[str]()
        try:
            for record in read_records(content):
                try:
                    fields = record_fields(record.checked_value())
                    names.update(fields)
                    examples.append(self._read_example(fields))
                except RequestError as error:
                    errors.append(f"{record.place}: {error}")
                except RecursionError:
                    errors.append(f"{record.place}: it is nested too deeply")
                if len(errors) == _MAX_REPORTED_ERRORS:
                    break
        except ValidationError as error:
            errors.append(str(error))
        if errors or not examples:
            raise ValidationError(f"`{field}` cannot be used: {'; '.join(errors) or 'it has no record'}")
        if others := sorted(names - KNOWN_FIELDS):
            logger.info("These fields of `%s` are taken as metadata: %.200r.", field, others)
        return tuple(examples)

    def _read_example(self, fields: dict[str, Any]) -> Example:
        example = read_example(fields)
        if isinstance(example, ChatExample) and not self._renderer.has_template:
            example = _without_template(example)
        if isinstance(example, ChatExample):
            return self._fit_to_limit(*self._tokenize_chat(example))
        return self._fit_to_limit(*self._tokenize_text(example))

    def _tokenize_text(self, example: TextExample) -> tuple[list[int], list[Range]]:
        """Tokenizes each segment separately, so that the prompt gets the tokens that it gets when served."""
        token_ids: list[int] = []
        ranges: list[Range] = []
        for index, (text, is_trained) in enumerate(example.segments):
            start = len(token_ids)
            is_first = index == 0 and example.adds_special_tokens
            token_ids += self._encode_first(text) if is_first else self._encode(text)
            is_last = index == len(example.segments) - 1 and example.adds_special_tokens
            if is_last and not set(token_ids[start:][-1:]) & set(self._eos_ids):
                token_ids += self._eos_ids[:1]
            if is_trained:
                ranges.append((start, len(token_ids)))
        return token_ids, ranges

    def _encode_first(self, text: str) -> list[int]:
        """Encodes text with a start token, unless it was rendered by a template and already has one."""
        token_ids = self._tokenizer.encode(text)
        is_doubled = len(token_ids) > 1 and token_ids[0] == token_ids[1] in self._tokenizer.special_tokens
        return self._encode(text) if is_doubled else token_ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _tokenize_chat(self, example: ChatExample) -> tuple[list[int], list[Range]]:
        tool_set = validate_tools(example.tools) if example.tools else None

        def labelled(messages: Iterable[Message]) -> tuple[list[int], list[Range]]:
            chat = Chat(list(messages), tool_set, example.variables)
            return label_chat(self._tokenizer, self._renderer, chat, example.answers)

        result = labelled(example.messages)
        name = next(
            filter(None, (reasoning_field(example.messages[index]) for index in example.answers)), None
        )
        if name and result == labelled(map(without_reasoning, example.messages)):
            raise ValidationError(
                f'"{name}" is not shown by the model\'s chat template: write it into "content", or remove it'
            )
        return result

    def _fit_to_limit(self, token_ids: list[int], ranges: list[Range]) -> Example:
        """Truncates or refuses an example that is too long, and drops the tokens after its last label."""
        max_tokens = self._max_tokens
        if len(token_ids) > max_tokens and not self._truncate:
            raise ValidationError(
                f"it has {len(token_ids)} tokens, and --max-training-tokens is {max_tokens}: "
                "shorten it, or set `truncate`"
            )
        if max(token_ids, default=0) >= self._vocab_size:
            raise ValidationError(f"it has the token {max(token_ids)}, which the model lacks")
        # Nothing predicts the very first token.
        kept = [(max(start, 1), min(end, max_tokens)) for start, end in ranges]
        if not (kept := [(start, end) for start, end in kept if start < end]):
            raise ValidationError(f"it has no token to learn within its first {max_tokens}")
        return Example(tuple(token_ids[: kept[-1][1]]), tuple(kept))


def _without_template(example: ChatExample) -> TextExample:
    """Converts a single question and its answer to plain text. Any other chat needs a template."""
    question, answer = example.prompt.text, example.messages[-1]
    if (
        question is None
        or len(example.messages) > 2
        or answer.keys() != {"role", "content"}
        or example.variables
    ):
        names = ", ".join(f'"{name}"' for name in sorted(example.prompt.used))
        raise ValidationError(
            f'the model has no chat template, which a chat ({names}) needs: give "prompt" and "completion"'
        )
    return TextExample([(f"{question}\n\n", False), (answer["content"], True)])
