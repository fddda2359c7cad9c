"""Renders Jinja chat templates in a sandbox, to the same text as transformers."""

import json
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn, cast

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tgi_server.frontend.chat.escaping import unescape
from tgi_server.protocol.errors import TemplateError, ValidationError

Message = Mapping[str, Any]  # `content` is a string, or a list of {"type": "text", "text": ...}

SYSTEM_ROLES = ("system", "developer")
# A message's field with this value reaches the template as None. One that is None is left out.
NULL: Any = frozenset()

# The CPU time that one rendering may take. Real templates take milliseconds for the longest context.
MAX_SECONDS = 3.0
MAX_CHARACTERS = 2**26

# A caller may lower this, to move a slow rendering out of the way of quick ones.
time_limit: ContextVar[float] = ContextVar("time_limit", default=MAX_SECONDS)

_PROBE = "probe-7c1e"
_deadline: ContextVar[float] = ContextVar("deadline")


class TemplateLimitError(TemplateError):
    """The template exceeded its time limit or its length limit."""


class ChatTemplate:
    """A model's compiled chat template.

    If the template is missing or broken, only `render` fails, so the rest of the server keeps working.
    """

    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self.source = source or ""
        self.variables: set[str] = set()  # the names that it reads
        self._special_tokens = special_tokens
        self._template: jinja2.Template | None = None
        self._error = "this model has no chat template; send a plain prompt instead"
        if source is not None:
            try:
                self._template, self.variables = _compile(source)
            except jinja2.TemplateError as error:
                self._error = f"the model's chat template does not compile: {error}"
        self.supports_documents = "documents" in self.source
        self._supports_developer = "developer" in self.source
        # A template that was written for tools may loop over them without a check.
        self._no_tools: list[Any] | None = None
        try:
            self._render([{"role": "user", "content": _PROBE}], True)
        except TemplateError as error:
            self._no_tools = [] if isinstance(error.__cause__, TypeError) else None
        self._accepts_strings = self._accepts(_PROBE)
        self._accepts_parts = self._accepts([{"type": "text", "text": _PROBE}])

    def render(
        self, messages: Sequence[Message], /, *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """Returns the prompt with its special tokens, so the tokenizer must add none."""
        if not messages:
            raise ValidationError("`messages` cannot be empty")
        return self._render(
            [self._adapt(message) for message in messages], add_generation_prompt, **variables
        )

    def normalize_role(self, message: Message) -> Message:
        """Replaces `developer`, OpenAI's newer name for `system`, unless the template supports it."""
        is_unknown = message["role"] == "developer" and not self._supports_developer
        return {**message, "role": "system"} if is_unknown else message

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool, /, **variables: Any) -> str:
        if self._template is None:
            raise TemplateError(self._error)
        _deadline.set(time.thread_time() + time_limit.get())
        pieces, length = [], 0
        try:
            for piece in self._template.generate(
                {**self._special_tokens, "documents": None, **variables},
                tools=variables.get("tools") or self._no_tools,
                messages=messages,
                add_generation_prompt=add_generation_prompt,
            ):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_CHARACTERS:
                    raise _limit_error(f"{MAX_CHARACTERS} characters")
        except TemplateLimitError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateError(unescape(str(error)) or type(error).__name__) from error
        return "".join(pieces)

    def _accepts(self, content: Any) -> bool:
        """Returns whether the template renders content of this form correctly."""
        try:
            text = self._render([{"role": "user", "content": content}], True)
        except TemplateError:
            return False
        # A template that expects a string prints a list with its quotes.
        return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"}}' not in text

    def _adapt(self, message: Message) -> Message:
        """Converts the content to the form that the template accepts.

        It also drops null fields, because templates test whether a key is present.
        """
        adapted = {
            key: None if value is NULL else value for key, value in message.items() if value is not None
        }
        content = adapted.get("content")
        if isinstance(content, list) and not self._accepts_parts:
            adapted["content"] = message_text(adapted)
        elif isinstance(content, str) and self._accepts_parts and not self._accepts_strings:
            adapted["content"] = [{"type": "text", "text": content}]
        return adapted


def message_text(message: Message) -> str:
    """Returns the text of a message, whether its content is a string, a list of parts or missing."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def with_text(message: Message, *, before: str = "", after: str = "") -> Message:
    return {**message, "content": before + message_text(message) + after}


class _GenerationTag(Extension):
    """Supports transformers' `{% generation %}` tag, by rendering only its body."""

    tags = {"generation"}  # noqa: RUF012 - jinja declares this attribute

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    """Returns the template and the names that it reads.

    Its loops and macros check the deadline, as a thread cannot be interrupted.
    """
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters.update(tojson=_to_json, check_deadline=_check_deadline)
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    tree = environment.parse(source)
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        check = nodes.Filter(nodes.Const(None), "check_deadline", [], [], None, None)
        cast(nodes.For | nodes.Macro, node).body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))
    tree.set_environment(environment)
    return environment.from_string(tree), {
        node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"
    }


@jinja2.pass_context  # this keeps Jinja from folding the call into a constant
def _check_deadline(context: Context, value: None) -> None:
    if time.thread_time() > _deadline.get():
        raise _limit_error(f"{time_limit.get():g} s")


def _limit_error(limit: str) -> TemplateLimitError:
    return TemplateLimitError(
        f"the model's chat template did not finish this chat within {limit}: send fewer messages, "
        "or correct the template"
    )


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Replaces Jinja's `tojson`, which sorts keys and escapes HTML, unlike the models' training data."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
