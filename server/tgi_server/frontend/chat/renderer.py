"""Renders a conversation and its tools as the prompt that the model reads."""

import json
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.frontend.chat.escaping import Escaper, unescape
from tgi_server.frontend.chat.template import SYSTEM_ROLES, ChatTemplate, Message, message_text
from tgi_server.frontend.chat.template_probe import THINK_END, TemplateTraits, arguments_text, probe_template
from tgi_server.frontend.tool_calls.call_syntax import ToolCallFormat, ToolCallSyntax
from tgi_server.frontend.tool_calls.special_tokens import SpecialTokens
from tgi_server.frontend.tool_calls.tool_set import ToolSet
from tgi_server.protocol.errors import TemplateError, ValidationError
from tgi_server.protocol.messages import TokenizerFiles

_TOOL_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
{example}
{rule}"""
_MAY_CALL = "If no tool is needed, answer in plain text."
_MUST_CALL = "You must call a tool now."
# These messages come from the application or the model. Those of any other role are untrusted.
_TRUSTED_ROLES = (*SYSTEM_ROLES, "assistant")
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
    """A conversation to render. By default, the model continues a final assistant message without calls."""

    messages: Sequence[Message]
    tools: ToolSet | None = None
    variables: Mapping[str, Any] = {}  # the template's variables, such as `enable_thinking`
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _ProbedTemplate(NamedTuple):
    template: ChatTemplate
    traits: TemplateTraits
    user_escaper: Escaper
    tool_escaper: Escaper


class ChatRenderer:
    """Renders chats with the model's chat template.

    Tools, calls and results that the template does not support are written as text in ordinary messages.
    """

    def __init__(self, files: TokenizerFiles) -> None:
        self.has_template = files.chat_template is not None
        self.special_tokens = SpecialTokens(files.tokenizer_json, files.eos_ids)
        self._default = self._probe(ChatTemplate(files.chat_template, files.special_tokens))
        self._with_tools = self._default
        if files.tool_template is not None:
            self._with_tools = self._probe(ChatTemplate(files.tool_template, files.special_tokens))

    def render(self, chat: Chat) -> str:
        """Returns the prompt without escapes, for display or inspection."""
        return unescape(self.render_escaped(chat))

    def render_escaped(self, chat: Chat) -> str:
        """Returns the prompt for `TextTokenizer`, with the control tokens in untrusted text escaped.

        The template writes the special tokens, so the tokenizer must add none.
        """
        _validate(chat)
        tool_set, continues = chat.tools, _continues_final_message(chat)
        probed = self._with_tools if tool_set else self._default
        messages = [
            _escape_message(probed.template.normalize_role(message), probed) for message in chat.messages
        ]
        messages = _adapt_tool_history(messages, probed.traits)
        if tool_set and tool_set.prompt:
            last = -2 if continues and len(messages) > 1 else -1
            messages[last] = _with_text(messages[last], after=f"\n\n{tool_set.prompt}")
        tools = probed.user_escaper.escape(tool_set.tools) if tool_set else None
        if tool_set and not probed.traits.supports_tools:
            instructions = _tool_instructions(replace(tool_set, tools=tools or ()), probed.traits.call_format)
            messages = _with_instructions(messages, instructions, probed.traits)
        variables = {**chat.variables, "tools": tools}
        if variables.get("documents"):
            if not probed.template.supports_documents:
                raise ValidationError(
                    "`documents` is not shown by the model's chat template: put their text in a message"
                )
            variables["documents"] = probed.user_escaper.escape(variables["documents"])
        if continues:
            text = _render_continuation(
                probed, messages, variables, keeps_spaces=bool(chat.continue_final_message)
            )
        elif chat.add_generation_prompt is False:
            text = _render_complete(probed, messages, variables)
        else:
            text = probed.template.render(messages, **variables)
        return probed.tool_escaper.drop_needless_escapes(text)

    def call_syntax(self, tool_set: ToolSet) -> ToolCallSyntax:
        """Returns the syntax in which this model must call these tools."""
        return ToolCallSyntax(tool_set, self._with_tools.traits.call_format, self.special_tokens)

    def _probe(self, template: ChatTemplate) -> _ProbedTemplate:
        traits = probe_template(template, self.special_tokens)
        return _ProbedTemplate(
            template, traits, Escaper(traits.user_control_tokens), Escaper(traits.tool_control_tokens)
        )


def _validate(chat: Chat) -> None:
    if not chat.messages:
        raise ValidationError("`messages` cannot be empty")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise ValidationError("`continue_final_message` and `add_generation_prompt` cannot both be true")
    if chat.continue_final_message and chat.messages[-1].get("tool_calls"):
        raise ValidationError("`continue_final_message` cannot continue a message that has `tool_calls`")
    for name in _RESERVED_VARIABLES:
        if name in chat.variables:
            raise ValidationError(f"`chat_template_kwargs` cannot set `{name}`: leave it out of them")


def _continues_final_message(chat: Chat) -> bool:
    if chat.continue_final_message is not None or chat.add_generation_prompt is not None:
        return bool(chat.continue_final_message)
    return chat.messages[-1]["role"] == "assistant" and not chat.messages[-1].get("tool_calls")


def _escape_message(message: Message, probed: _ProbedTemplate) -> Message:
    """Escapes the control tokens in a message, unless its role is trusted."""
    if message["role"] in _TRUSTED_ROLES:
        return message
    escaper = probed.user_escaper if message["role"] == "user" else probed.tool_escaper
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


def _render_complete(probed: _ProbedTemplate, messages: list[Message], variables: dict[str, Any]) -> str:
    """Renders a chat to the end of its last message, with no generation prompt."""
    render = partial(probed.template.render, add_generation_prompt=False, **variables)
    roles = [message["role"] for message in messages]
    if probed.traits.drops_reasoning and roles[-1] == "assistant" and messages[-1].get("content"):
        # The model is asked to reason, so its last answer keeps the reasoning that the template cuts.
        hidden = message_text(messages[-1]).replace(THINK_END, _HIDDEN_THINK_END)
        text = render([*messages[:-1], {**messages[-1], "content": hidden}])
        return text.replace(_HIDDEN_THINK_END, THINK_END)
    is_answered = roles[-2:] == ["user", "assistant"]
    if probed.traits.drops_system_once_answered and roles[0] == "system" and is_answered:
        # The model writes its answer after a prompt that still has the system message.
        return render(messages[:-1]) + render(messages[1:]).removeprefix(render(messages[1:-1]))
    return render(messages)


def _render_continuation(
    probed: _ProbedTemplate, messages: list[Message], variables: dict[str, Any], keeps_spaces: bool
) -> str:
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
    text, found, rest = _render_complete(probed, [*earlier, marked], variables).partition(_END_OF_PREFILL)
    if not found:
        raise TemplateError(
            "the model's chat template leaves out the last message, so it cannot be continued"
        )
    is_empty, is_trimmed = not message_text(last).strip(), not rest.startswith(" ")
    return text if is_empty or (keeps_spaces and not is_trimmed) else text.rstrip()


def _adapt_tool_history(messages: Sequence[Message], traits: TemplateTraits) -> list[Message]:
    """Converts earlier tool calls and results to a form that the template renders."""
    adapted: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and not traits.supports_tool_results:
            # All results share one turn, as some templates require that the roles alternate.
            results = (f"<tool_response>\n{message_text(message)}\n</tool_response>" for message in group)
            adapted.append({"role": "user", "content": "\n".join(results)})
        else:
            adapted += (
                _adapt_tool_calls(message, traits) if message.get("tool_calls") else message
                for message in group
            )
    return adapted


def _adapt_tool_calls(message: Message, traits: TemplateTraits) -> Message:
    if traits.call_style is not None:
        return traits.call_style.apply(message)
    functions = [call["function"] for call in message["tool_calls"]]
    calls = traits.call_format.write(
        [(call["name"], arguments_text(call["arguments"])) for call in functions]
    )
    return {"role": message["role"], "content": f"{message_text(message)}\n{calls}".lstrip()}


def _tool_instructions(tool_set: ToolSet, call_format: ToolCallFormat) -> str:
    return _TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tool_set.tools),
        example=call_format.write([("tool name", '{"parameter": "value"}')]),
        rule=_MUST_CALL if tool_set.required else _MAY_CALL,
    )


def _with_instructions(messages: list[Message], instructions: str, traits: TemplateTraits) -> list[Message]:
    """Adds the tool instructions at the start, where later turns reuse them from the prefix cache."""
    first, *rest = messages
    if first["role"] == "system":
        return [_with_text(first, after=f"\n\n{instructions}"), *rest]
    if traits.supports_system:
        return [{"role": "system", "content": instructions}, *messages]
    return [_with_text(first, before=f"{instructions}\n\n"), *rest]


def _with_text(message: Message, *, before: str = "", after: str = "") -> Message:
    return {**message, "content": before + message_text(message) + after}
