"""Finds out what a chat template supports, by rendering sample conversations and reading the result.

No model family has a parser or a setting of its own: its tool call format, its control tokens and its
handling of system messages and reasoning all come from here.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from msgspec import Struct

from tgi_server.frontend.chat.template import ChatTemplate, Message
from tgi_server.frontend.tool_calls.call_syntax import FALLBACK_FORMAT, ToolCallFormat
from tgi_server.frontend.tool_calls.special_tokens import SpecialTokens
from tgi_server.protocol.errors import TemplateError

THINK_END = "</think>"

_THINK = "<think>"
_NAMES = ("probe_first", "probe_second")
_IDS = ("probeid01", "probeid02")  # Mistral's templates require nine letters or digits
_TEXT = "probe-text"
_ARGUMENTS = {"probe_key": "probe_value"}
_SYSTEM = {"role": "system", "content": _TEXT}
_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_RESULT = {"role": "tool", "content": _TEXT, "tool_call_id": _IDS[0]}
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in _NAMES
]
_RENDERED_ARGUMENTS = r'\{\s*"probe_key"\s*:\s*"probe_value"\s*\}'
_ONE_CALL = re.compile(f"(.*?){_NAMES[0]}(.*?){_RENDERED_ARGUMENTS}(.*)", re.DOTALL)
_SEPARATOR = re.compile(f"{_RENDERED_ARGUMENTS}(.*?){_NAMES[1]}", re.DOTALL)
# The server assigns call ids, so the model need not generate the id field that its template renders.
_ID_FIELD = re.compile(r',\s*"\w+":\s*"probeid0\d"|"\w+":\s*"probeid0\d",\s*')
# Templates write these between turns too, but they belong to an answer's text.
_REASONING_TAG = re.compile("think|thought|reasoning", re.IGNORECASE)
# Some vocabularies have added tokens for line breaks, indentation or common words.
_ORDINARY_TEXT = re.compile(r"[\s▁]*[^\W_]*[\s▁]*")


class CallMessageStyle(NamedTuple):
    """The form in which a template expects an assistant message that has tool calls."""

    text_arguments: bool  # the arguments are a JSON string rather than an object
    empty_content: bool  # `content` must be present, even if it is empty

    def apply(self, message: Message) -> Message:
        """Returns the message in this form."""
        calls = [self._convert_arguments(call) for call in message["tool_calls"]]
        content = {"content": ""} if self.empty_content and not message.get("content") else {}
        return {**message, "tool_calls": calls, **content}

    def _convert_arguments(self, call: Mapping[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self.text_arguments:
            arguments = arguments_text(arguments)
        elif isinstance(arguments, str):
            # Clients also send back a truncated call, with the tool's error. Its arguments stay text.
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        return {**call, "function": {**call["function"], "arguments": arguments}}


class TemplateTraits(Struct, frozen=True, kw_only=True):
    """What a chat template does with tools, system messages, reasoning and control tokens."""

    supports_tools: bool
    supports_tool_results: bool
    supports_system: bool
    drops_system_once_answered: bool  # the system message is rendered only beside a final user message
    drops_reasoning: bool  # the generation prompt opens a reasoning block, which is cut from every answer
    call_style: CallMessageStyle | None  # None if the template does not render tool calls
    call_format: ToolCallFormat
    user_control_tokens: set[str]  # these must stay text in a user's message
    tool_control_tokens: set[str]  # these must stay text in a tool's result; they include the user's


def probe_template(template: ChatTemplate, special_tokens: SpecialTokens) -> TemplateTraits:
    probe = _Probe(template, special_tokens)
    call_style = probe.call_style()
    supports_tools = _NAMES[0] in probe.prompt
    supports_system = _TEXT in probe.render([_SYSTEM, _QUESTION])
    answered = probe.render([_SYSTEM, _QUESTION, _ANSWER])
    with_result = probe.render([_QUESTION, _ANSWER, _RESULT])
    reasoned = probe.render([_QUESTION, {"role": "assistant", "content": f"{_THINK}{_TEXT}{THINK_END}Yes."}])
    user_control_tokens, tool_control_tokens = probe.control_tokens(call_style)
    return TemplateTraits(
        supports_tools=supports_tools,
        # A template that prints any role would render a result too, in a form that its model never saw.
        supports_tool_results=call_style is not None or (supports_tools and _TEXT in with_result),
        supports_system=supports_system,
        drops_system_once_answered=supports_system and _TEXT not in answered,
        drops_reasoning=probe.prompt.rstrip().endswith(_THINK) and _TEXT not in reasoned,
        call_style=call_style,
        call_format=(probe.call_format(call_style) if call_style else None) or FALLBACK_FORMAT,
        user_control_tokens=user_control_tokens,
        tool_control_tokens=tool_control_tokens,
    )


def arguments_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


class _Probe:
    def __init__(self, template: ChatTemplate, special_tokens: SpecialTokens) -> None:
        self._template = template
        self._special_tokens = special_tokens
        self.prompt = self.render([_QUESTION], add_generation_prompt=True)

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = False, tools: object = _TOOLS
    ) -> str:
        """Returns the rendered text, which is empty if the template refuses the conversation."""
        try:
            return self._template.render(messages, add_generation_prompt=add_generation_prompt, tools=tools)
        except TemplateError:
            return ""

    def call_style(self) -> CallMessageStyle | None:
        """Returns the style that the template renders best, or None if it renders no tool call."""
        styles = [CallMessageStyle(*flags) for flags in product((False, True), repeat=2)]
        rendered = [style for style in styles if _NAMES[0] in self._render_calls(1, style)]
        return min(rendered, key=self._problems, default=None)

    def call_format(self, style: CallMessageStyle) -> ToolCallFormat | None:
        """Returns the template's tool call format, or None unless a call is a name followed by JSON."""
        # Text that also surrounds a plain answer, such as an empty reasoning block, is not part of a call.
        before, _, after = self._completion({"role": "assistant", "content": _TEXT}).partition(_TEXT)
        one, two = (
            self._special_tokens.before_eos(
                self._render_calls(count, style).removeprefix(before).removesuffix(after)
            )
            for count in (1, 2)
        )
        if (parts := _ONE_CALL.fullmatch(one)) is None:
            return None
        separator = _SEPARATOR.search(two)
        found = ToolCallFormat(parts[1], parts[2], separator[1] if separator else None, parts[3])
        return None if _NAMES[0] in found.middle + found.closing else found

    def control_tokens(self, style: CallMessageStyle | None) -> tuple[set[str], set[str]]:
        """Returns the tokens to escape in a user's message, and those to escape in a tool's result.

        They are the special tokens, and the other added tokens with which the template delimits turns.
        """

        def render_prompt(*messages: Message) -> str:
            return self.render(messages, add_generation_prompt=True, tools=None)

        added = self._special_tokens.added_tokens
        special = {token.content for token in added if token.special}
        candidates = [
            text
            for text in (token.content for token in added if not token.special)
            if not (_ORDINARY_TEXT.fullmatch(text) or _REASONING_TAG.search(text))
        ]
        turns = _QUESTION, _ANSWER, _QUESTION
        chat = render_prompt(_SYSTEM, *turns) + render_prompt(*turns)
        user_tokens = special | {token for token in candidates if token in chat}
        if style is None:
            return user_tokens, user_tokens

        before, _, after = render_prompt(_QUESTION, _call_message(1, style), _RESULT, _ANSWER).partition(
            _TEXT
        )
        tool_tokens = user_tokens | {token for token in candidates if token in after}
        tool_tokens |= set(sorted((token for token in candidates if token in before), key=before.rfind)[-1:])
        # Where results are tags within a user's turn, applications write those tags in user messages too.
        user_header = chat.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0].strip()
        is_in_user_turn = bool(user_header) and user_header in before.partition(_QUESTION["content"])[2]
        return user_tokens if is_in_user_turn else tool_tokens, tool_tokens

    def _problems(self, style: CallMessageStyle) -> tuple[bool, bool]:
        """Returns whether calls in that style fail once later turns follow, and whether they are garbled."""
        history = self.render([_QUESTION, _call_message(1, style), _RESULT, _ANSWER, _QUESTION])
        call = self._render_calls(1, style)
        # An object is garbled if Python's repr prints it, and text if it is quoted or put in braces.
        if style.text_arguments:
            return not history, not _ONE_CALL.fullmatch(call) or '{{"' in call
        return not history, repr(_ARGUMENTS) in call

    def _render_calls(self, count: int, style: CallMessageStyle) -> str:
        return _ID_FIELD.sub("", self._completion(_call_message(count, style)))

    def _completion(self, message: Message) -> str:
        """Returns what the model would have generated for that assistant message."""
        text = self.render([_QUESTION, message])
        # A template may render the tools only beside a final user message, so the two can differ before it.
        question = _QUESTION["content"]
        text, prompt = text.rpartition(question)[2], self.prompt.rpartition(question)[2]
        return text[self._special_tokens.common_prefix_length(text, prompt) :]


def _call_message(count: int, style: CallMessageStyle) -> Message:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for call_id, name in zip(_IDS[:count], _NAMES, strict=False)
    ]
    return style.apply({"role": "assistant", "tool_calls": calls})
