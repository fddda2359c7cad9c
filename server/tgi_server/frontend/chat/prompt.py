"""A conversation, with its tools, as the text that the model reads."""

import json
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.frontend.chat.control_tokens import control_tokens
from tgi_server.frontend.chat.escaping import Escaper, unescape
from tgi_server.frontend.chat.template import ChatTemplate, Message
from tgi_server.frontend.tool_calls.call_format import (
    THINK_END,
    CallFormat,
    Habits,
    arguments_text,
    call_turn,
    learn_habits,
)
from tgi_server.frontend.tool_calls.call_syntax import CallSyntax
from tgi_server.frontend.tool_calls.marks import Marks
from tgi_server.frontend.tool_calls.offer import ToolOffer
from tgi_server.protocol.errors import TemplateError, ValidationError
from tgi_server.protocol.messages import TokenizerFiles

_DESCRIPTION = """You can call these tools:
{tools}

To call one, write:
{example}
{rule}"""
_MAY_CALL = "If no tool is needed, answer in plain text."
_MUST_CALL = "You must call a tool now."
# Their messages come from the application or the model. All others may hold anybody's text.
_TRUSTED_ROLES = ("system", "developer", "assistant")
_RESERVED_VARIABLES = (
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)
_END_OF_PREFILL = f"end{secrets.token_hex(6)}"
_HIDDEN_THINK_END = f"think{secrets.token_hex(6)}"


class Chat(Struct, frozen=True):
    """A conversation. Unless told otherwise, the model continues a last message that is its own text."""

    messages: Sequence[Message]
    tools: ToolOffer | None = None
    variables: Mapping[str, Any] = {}  # of the template, such as `enable_thinking`
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _Style(NamedTuple):
    template: ChatTemplate
    habits: Habits
    user_escaper: Escaper
    tool_escaper: Escaper


class ChatWriter:
    """What the template can show, it shows. The rest becomes text in ordinary turns."""

    def __init__(self, files: TokenizerFiles) -> None:
        self.has_template = files.chat_template is not None
        self.marks = Marks(files.tokenizer_json, files.eos_ids)
        self._plain = self._learn(ChatTemplate(files.chat_template, files.special_tokens))
        self._with_tools = self._plain
        if files.tool_template is not None:
            self._with_tools = self._learn(ChatTemplate(files.tool_template, files.special_tokens))

    def render(self, chat: Chat) -> str:
        """Returns the prompt as a person would read it."""
        return unescape(self.render_escaped(chat))

    def render_escaped(self, chat: Chat) -> str:
        """Returns the prompt for `TextTokenizer`, with the control tokens in untrusted text escaped.

        The template writes the special tokens, so the tokenizer must add none.
        """
        _check(chat)
        offer, continues = chat.tools, _continues(chat)
        style = self._with_tools if offer else self._plain
        messages = [_escaped(style.template.with_known_role(message), style) for message in chat.messages]
        messages = _history(messages, style.habits)
        if offer and offer.prompt:
            last = -2 if continues and len(messages) > 1 else -1
            messages[last] = _with_text(messages[last], after=f"\n\n{offer.prompt}")
        tools = style.user_escaper.escape(offer.tools) if offer else None
        if offer and not style.habits.shows_tools:
            description = _describe(replace(offer, tools=tools or ()), style.habits.format)
            messages = _with_description(messages, description, style.habits)
        variables = {**chat.variables, "tools": tools}
        if variables.get("documents"):
            if not style.template.shows_documents:
                raise ValidationError(
                    "`documents` is not shown by the model's chat template: put their text in a message"
                )
            variables["documents"] = style.user_escaper.escape(variables["documents"])
        if continues:
            text = _left_open(style, messages, variables, keeps_spaces=bool(chat.continue_final_message))
        elif chat.add_generation_prompt is False:
            text = _closed(style, messages, variables)
        else:
            text = style.template.render(messages, **variables)
        return style.tool_escaper.without_needless_escapes(text)

    def call_syntax(self, offer: ToolOffer) -> CallSyntax:
        return CallSyntax(offer, self._with_tools.habits.format, self.marks)

    def _learn(self, template: ChatTemplate) -> _Style:
        habits = learn_habits(template, self.marks)
        in_user_text, in_tool_text = control_tokens(template, habits, self.marks)
        return _Style(template, habits, Escaper(in_user_text), Escaper(in_tool_text))


def _check(chat: Chat) -> None:
    if not chat.messages:
        raise ValidationError("`messages` cannot be empty")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise ValidationError("`continue_final_message` and `add_generation_prompt` cannot both be true")
    if chat.continue_final_message and chat.messages[-1].get("tool_calls"):
        raise ValidationError("`continue_final_message` cannot continue a message that has `tool_calls`")
    for name in _RESERVED_VARIABLES:
        if name in chat.variables:
            raise ValidationError(f"`chat_template_kwargs` cannot set `{name}`: leave it out of them")


def _continues(chat: Chat) -> bool:
    if chat.continue_final_message is not None or chat.add_generation_prompt is not None:
        return bool(chat.continue_final_message)
    return chat.messages[-1]["role"] == "assistant" and not chat.messages[-1].get("tool_calls")


def _escaped(message: Message, style: _Style) -> Message:
    if message["role"] in _TRUSTED_ROLES:
        return message
    escaper = style.user_escaper if message["role"] == "user" else style.tool_escaper
    content = message.get("content")
    if isinstance(content, str):
        content = escaper.escape_content(content)
    elif isinstance(content, list):
        # An image's part holds the image token.
        content = [
            {**part, "text": escaper.escape_content(part["text"])} if part["type"] == "text" else part
            for part in content
        ]
    return escaper.escape({**message, "content": None}) | {"content": content}


def _closed(style: _Style, messages: list[Message], variables: dict[str, Any]) -> str:
    """Renders a chat to the end of its last message, with no generation prompt."""
    render = partial(style.template.render, add_generation_prompt=False, **variables)
    roles = [message["role"] for message in messages]
    if style.habits.drops_opened_reasoning and roles[-1] == "assistant" and messages[-1].get("content"):
        # The model is asked to reason, so its last answer keeps the reasoning that the template cuts.
        hidden = message_text(messages[-1]).replace(THINK_END, _HIDDEN_THINK_END)
        text = render([*messages[:-1], {**messages[-1], "content": hidden}])
        return text.replace(_HIDDEN_THINK_END, THINK_END)
    is_answered = roles[-2:] == ["user", "assistant"]
    if style.habits.hides_system_once_answered and roles[0] == "system" and is_answered:
        # The model writes its answer after a prompt that still has the system message.
        return render(messages[:-1]) + render(messages[1:]).removeprefix(render(messages[1:-1]))
    return render(messages)


def _left_open(style: _Style, messages: list[Message], variables: dict[str, Any], keeps_spaces: bool) -> str:
    """Renders a chat up to the end of its last message's text, which the model then continues.

    TGI drops the spaces at the end of that text. `continue_final_message` keeps them, as transformers does,
    unless the template trims its messages.
    """
    *earlier, last = messages
    ending = f"{_END_OF_PREFILL} "
    marked: Message
    if isinstance(parts := last.get("content"), list) and parts and parts[-1]["type"] == "text":
        marked = {**last, "content": [*parts[:-1], {**parts[-1], "text": parts[-1]["text"] + ending}]}
    else:
        marked = _with_text(last, after=ending)
    text, found, rest = _closed(style, [*earlier, marked], variables).partition(_END_OF_PREFILL)
    if not found:
        raise TemplateError(
            "the model's chat template leaves out the last message, so it cannot be continued"
        )
    is_empty, is_trimmed = not message_text(last).strip(), not rest.startswith(" ")
    return text if is_empty or (keeps_spaces and not is_trimmed) else text.rstrip()


def _history(messages: Sequence[Message], habits: Habits) -> list[Message]:
    shown: list[Message] = []
    for are_results, turns in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and not habits.shows_results:
            # One turn for all, as some templates demand that the roles alternate.
            results = (f"<tool_response>\n{message_text(turn)}\n</tool_response>" for turn in turns)
            shown.append({"role": "user", "content": "\n".join(results)})
        else:
            shown += (_with_calls(turn, habits) if turn.get("tool_calls") else turn for turn in turns)
    return shown


def _with_calls(turn: Message, habits: Habits) -> Message:
    if habits.turn_shape is not None:
        return call_turn(turn, habits.turn_shape)
    functions = [call["function"] for call in turn["tool_calls"]]
    calls = habits.format.write([(call["name"], arguments_text(call["arguments"])) for call in functions])
    return {"role": turn["role"], "content": f"{message_text(turn)}\n{calls}".lstrip()}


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
    return {**message, "content": before + message_text(message) + after}


def message_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
