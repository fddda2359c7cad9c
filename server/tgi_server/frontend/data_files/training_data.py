"""A file of training records as tokenized examples."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from tgi_server.frontend.chat.prompt import Chat
from tgi_server.frontend.data_files.files import read_records
from tgi_server.frontend.data_files.labels import Range, label_chat
from tgi_server.frontend.data_files.messages import Message
from tgi_server.frontend.data_files.prompt import fields_of
from tgi_server.frontend.data_files.training import (
    KNOWN_FIELDS,
    ChatExample,
    TextExample,
    read_example,
    reasoning_field,
    with_all_reasoning_fields,
    without_reasoning,
)
from tgi_server.frontend.tool_calls.offer import offer_tools
from tgi_server.frontend.validation import Validator
from tgi_server.protocol.errors import RequestError, ValidationError
from tgi_server.protocol.training import Example

logger = logging.getLogger(__name__)

_MOST_PROBLEMS = 5


class ExampleReader:
    def __init__(self, validator: Validator, eos_ids: Sequence[int], max_tokens: int, truncate: bool) -> None:
        self._tokenizer = validator.tokenizer
        self._writer = validator.chat_writer
        self._vocab_size = validator.limits.vocab_size
        self._eos_ids = list(eos_ids)
        self._max_tokens = max_tokens
        self._truncate = truncate

    def read(self, content: bytes, field: str) -> tuple[Example, ...]:
        examples, problems, names = [], [], set[str]()
        try:
            for record in read_records(content):
                try:
                    fields = fields_of(record.checked_value())
                    names.update(fields)
                    examples.append(self._example(fields))
                except RequestError as error:
                    problems.append(f"{record.place}: {error}")
                except RecursionError:
                    problems.append(f"{record.place}: it is nested too deeply")
                if len(problems) == _MOST_PROBLEMS:
                    break
        except ValidationError as error:
            problems.append(str(error))
        if problems or not examples:
            raise ValidationError(f"`{field}` cannot be used: {'; '.join(problems) or 'it has no record'}")
        if others := sorted(names - KNOWN_FIELDS):
            logger.info("These fields of `%s` are taken as metadata: %.200r.", field, others)
        return tuple(examples)

    def _example(self, fields: dict[str, Any]) -> Example:
        example = read_example(fields)
        if isinstance(example, ChatExample) and not self._writer.has_template:
            example = _without_template(example)
        if isinstance(example, ChatExample):
            return self._fitted(*self._from_chat(example))
        return self._fitted(*self._from_text(example))

    def _from_text(self, example: TextExample) -> tuple[list[int], list[Range]]:
        """Each segment is tokenized alone, as the server will tokenize a prompt."""
        token_ids: list[int] = []
        learned: list[Range] = []
        for index, (text, is_learned) in enumerate(example.segments):
            start = len(token_ids)
            is_opening = index == 0 and example.adds_special_tokens
            token_ids += self._opening(text) if is_opening else self._plain(text)
            is_closing = index == len(example.segments) - 1 and example.adds_special_tokens
            if is_closing and not set(token_ids[start:][-1:]) & set(self._eos_ids):
                token_ids += self._eos_ids[:1]
            if is_learned:
                learned.append((start, len(token_ids)))
        return token_ids, learned

    def _opening(self, text: str) -> list[int]:
        """Text that was written out under a template already has its start token."""
        token_ids = self._tokenizer.encode(text)
        is_doubled = len(token_ids) > 1 and token_ids[0] == token_ids[1] in self._tokenizer.special_tokens
        return self._plain(text) if is_doubled else token_ids

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _from_chat(self, example: ChatExample) -> tuple[list[int], list[Range]]:
        offer = offer_tools(example.tools) if example.tools else None

        def labelled(messages: Iterable[Message]) -> tuple[list[int], list[Range]]:
            chat = Chat(list(messages), offer, example.variables)
            return label_chat(self._tokenizer, self._writer, chat, example.answers)

        result = labelled(map(with_all_reasoning_fields, example.messages))
        name = next(filter(None, (reasoning_field(example.messages[at]) for at in example.answers)), None)
        if name and result == labelled(map(without_reasoning, example.messages)):
            raise ValidationError(
                f'"{name}" is not shown by the model\'s chat template: write it into "content", or remove it'
            )
        return result

    def _fitted(self, token_ids: list[int], learned: list[Range]) -> Example:
        most = self._max_tokens
        if len(token_ids) > most and not self._truncate:
            raise ValidationError(
                f"it has {len(token_ids)} tokens, and --max-training-tokens is {most}: "
                "shorten it, or set `truncate`"
            )
        if max(token_ids, default=0) >= self._vocab_size:
            raise ValidationError(f"it has the token {max(token_ids)}, which the model lacks")
        # Nothing predicts the very first token.
        kept = [(max(start, 1), min(end, most)) for start, end in learned]
        if not (kept := [(start, end) for start, end in kept if start < end]):
            raise ValidationError(f"it has no token to learn within its first {most}")
        return Example(tuple(token_ids[: kept[-1][1]]), tuple(kept))


def _without_template(example: ChatExample) -> TextExample:
    """Only a lone question and its answer have a usual form as plain text."""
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
