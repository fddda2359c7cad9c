"""A conversation, with its tools, as the text that the model reads."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from msgspec import Struct

from tgi_protocol.errors import ValidationError
from tgi_protocol.messages import TokenizerFiles
from tgi_text.chat_template import ChatTemplate, Message
from tgi_text.tools.call_format import CallFormat, Habits, arguments_text, call_turn, learn_habits
from tgi_text.tools.call_syntax import CallSyntax
from tgi_text.tools.marks import Marks
from tgi_text.tools.offer import ToolOffer

_DESCRIPTION = """You can call these tools:
{tools}

To call one, write:
{example}
{rule}"""
_MAY_CALL = "If no tool is needed, answer in plain text."
_MUST_CALL = "You must call a tool now."


class Chat(Struct, frozen=True):
    messages: Sequence[Message]
    tools: ToolOffer | None = None
    guideline: str | None = None  # a variable of some safety models' templates


class _Style(NamedTuple):
    template: ChatTemplate
    habits: Habits


class ChatWriter:
    """What the template can show, it shows. The rest becomes text in ordinary turns."""

    def __init__(self, files: TokenizerFiles) -> None:
        self.has_template = files.chat_template is not None
        self._marks = Marks(files.tokenizer_json, files.eos_ids)
        self._plain = self._learn(ChatTemplate(files.chat_template, files.special_tokens))
        self._with_tools = self._plain
        if files.tool_template is not None:
            self._with_tools = self._learn(ChatTemplate(files.tool_template, files.special_tokens))

    def render(self, chat: Chat, *, add_generation_prompt: bool = True) -> str:
        """The result has its special tokens: tokenize it without adding any."""
        if not chat.messages:
            raise ValidationError("`messages` cannot be empty")
        offer = chat.tools
        template, habits = self._with_tools if offer else self._plain
        messages = _history([template.with_known_role(message) for message in chat.messages], habits)
        if offer and offer.prompt:
            messages[-1] = _with_text(messages[-1], after=f"\n\n{offer.prompt}")
        if offer and not habits.shows_tools:
            messages = _with_description(messages, _describe(offer, habits.format), habits)
        variables: dict[str, Any] = {} if chat.guideline is None else {"guideline": chat.guideline}
        variables |= {"tools": offer.tools if offer else None, "add_generation_prompt": add_generation_prompt}
        return template.render(messages, **variables)

    def call_syntax(self, offer: ToolOffer) -> CallSyntax:
        return CallSyntax(offer, self._with_tools.habits.format, self._marks)

    def _learn(self, template: ChatTemplate) -> _Style:
        return _Style(template, learn_habits(template, self._marks))


def _history(messages: Sequence[Message], habits: Habits) -> list[Message]:
    shown: list[Message] = []
    for are_results, turns in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and not habits.shows_results:
            # One turn for all, as some templates demand that the roles alternate.
            results = (f"<tool_response>\n{_text(turn)}\n</tool_response>" for turn in turns)
            shown.append({"role": "user", "content": "\n".join(results)})
        else:
            shown += (_with_calls(turn, habits) if turn.get("tool_calls") else turn for turn in turns)
    return shown


def _with_calls(turn: Message, habits: Habits) -> Message:
    if habits.turn_shape is not None:
        return call_turn(turn, habits.turn_shape)
    functions = [call["function"] for call in turn["tool_calls"]]
    calls = habits.format.write([(call["name"], arguments_text(call["arguments"])) for call in functions])
    return {"role": turn["role"], "content": f"{_text(turn)}\n{calls}".lstrip()}


def _describe(offer: ToolOffer, call_format: CallFormat) -> str:
    return _DESCRIPTION.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in offer.tools),
        example=call_format.write([("tool name", '{"parameter": "value"}')]),
        rule=_MUST_CALL if offer.required else _MAY_CALL,
    )


def _with_description(messages: list[Message], description: str, habits: Habits) -> list[Message]:
    """It goes first, where the turns of a conversation share it in the prefix cache."""
    first, *rest = messages
    if first["role"] == "system":
        return [_with_text(first, after=f"\n\n{description}"), *rest]
    if habits.shows_system:
        return [{"role": "system", "content": description}, *messages]
    return [_with_text(first, before=f"{description}\n\n"), *rest]


def _with_text(message: Message, *, before: str = "", after: str = "") -> Message:
    return {**message, "content": before + _text(message) + after}


def _text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
