"""Chat templates, rendered in a sandbox to the text that transformers renders."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tgi_protocol.errors import TemplateError, ValidationError

Message = Mapping[str, Any]  # `content` is a string, or a list of {"type": "text", "text": ...}

_PROBE = "probe-7c1e"


class ChatTemplate:
    """A missing or broken template fails chat requests, and leaves the rest of the server working."""

    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        self._template: jinja2.Template | None = None
        self._problem = "this model has no chat template; send a plain prompt instead"
        if source is not None:
            try:
                self._template = _environment().from_string(source)
            except jinja2.TemplateError as error:
                self._problem = f"the model's chat template does not compile: {error}"
        self._knows_developer = "developer" in (source or "")
        self._reads_strings = self._reads(_PROBE)
        self._reads_parts = self._reads([{"type": "text", "text": _PROBE}])

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The result has its special tokens: tokenize it without adding any."""
        if not messages:
            raise ValidationError("`messages` cannot be empty")
        return self._render(
            [self._adapt(message) for message in messages], add_generation_prompt, **variables
        )

    def with_known_role(self, message: Message) -> Message:
        """`developer` is OpenAI's newer name for `system`, which few templates have heard of."""
        is_unknown = message["role"] == "developer" and not self._knows_developer
        return {**message, "role": "system"} if is_unknown else message

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool, **variables: Any) -> str:
        if self._template is None:
            raise TemplateError(self._problem)
        try:
            return self._template.render(
                {**self._special_tokens, "tools": None, "documents": None, **variables},
                messages=messages,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateError(str(error) or type(error).__name__) from error

    def _reads(self, content: Any) -> bool:
        try:
            text = self._render([{"role": "user", "content": content}], True)
        except TemplateError:
            return False
        # A template that expects a string prints a list with its quotes.
        return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"}}' not in text

    def _adapt(self, message: Message) -> Message:
        """Give the content the form that the template reads. Templates test for keys, so nulls go."""
        adapted = {key: value for key, value in message.items() if value is not None}
        content = adapted.get("content")
        if isinstance(content, list) and not self._reads_parts:
            adapted["content"] = "".join(part["text"] for part in content)
        elif isinstance(content, str) and self._reads_parts and not self._reads_strings:
            adapted["content"] = [{"type": "text", "text": content}]
        return adapted


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and here only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - jinja declares this attribute

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
