"""Renders a conversation and its tools as the prompt that the model reads."""

import secrets
from collections.abc import Mapping, Sequence
from contextvars import Context
from functools import lru_cache, partial
from typing import Any, NamedTuple

from msgspec import Struct

from tgi_server.frontend.answers.formats import AnswerFormat
from tgi_server.frontend.answers.special_tokens import SpecialTokens
from tgi_server.frontend.answers.syntax import AnswerSyntax, Section
from tgi_server.frontend.chat.escaping import Escaper, unescape
from tgi_server.frontend.chat.template import (
    SYSTEM_ROLES,
    ChatTemplate,
    Message,
    TemplateLimitError,
    message_text,
    with_text,
)
from tgi_server.frontend.chat.template_probe import THINK_END, TemplateTraits, probe_template
from tgi_server.frontend.chat.thinking import effort_budget, effort_variables
from tgi_server.frontend.chat.tool_prompt import adapt_history, with_optional_fields, with_tools
from tgi_server.frontend.tool_calls.tool_set import ToolSet
from tgi_server.protocol.errors import TemplateError, ValidationError
from tgi_server.protocol.messages import TokenizerFiles

# These messages come from the application or the model. Those of any other role are untrusted.
_TRUSTED_ROLES = (*SYSTEM_ROLES, "assistant")
_RESERVED_VARIABLES = (
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)
_MAX_OWN_TEMPLATES = 8
_END_OF_PREFILL = f"end{secrets.token_hex(6)}"
_HIDDEN_THINK_END = f"think{secrets.token_hex(6)}"


class Chat(Struct, frozen=True):
    """A conversation to render. By default, the model continues a final assistant message without calls."""

    messages: Sequence[Message]
    tools: ToolSet | None = None
    variables: Mapping[str, Any] = {}  # the template's variables, such as `enable_thinking`
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None  # "none" turns thinking off, and any other level turns it on
    template: str | None = None  # replaces the model's; it is code, so no HTTP client may give it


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
        self._default_variables = files.template_defaults
        self._default = self._probe(ChatTemplate(files.chat_template, files.special_tokens))
        self._with_tools = self._default
        if files.tool_template is not None:
            self._with_tools = self._probe(ChatTemplate(files.tool_template, files.special_tokens))
        self._probe_source = lru_cache(_MAX_OWN_TEMPLATES)(
            lambda source: self._probe(ChatTemplate(source, files.special_tokens))
        )

    def render(self, chat: Chat) -> str:
        """Returns the prompt without escapes, for display or inspection."""
        return unescape(self.render_escaped(chat))

    def render_escaped(self, chat: Chat) -> str:
        """Returns the prompt for `TextTokenizer`, with the control tokens in untrusted text escaped.

        The template writes the special tokens, so the tokenizer must add none.
        """
        _validate(chat)
        tool_set, continues = chat.tools, _continues_final_message(chat)
        probed = self._template_for(chat)
        template, traits = probed.template, probed.traits
        messages = [_escape_message(template.normalize_role(message), probed) for message in chat.messages]
        messages = adapt_history(messages, traits, self.special_tokens)
        if tool_set and tool_set.prompt:
            last = -2 if continues and len(messages) > 1 else -1
            messages[last] = with_text(messages[last], after=f"\n\n{tool_set.prompt}")
        tools = probed.user_escaper.escape(tool_set.tools) if tool_set else None
        if tool_set and tools and not (traits.supports_tools and traits.answer_format.has_native_calls):
            messages = with_tools(messages, tools, traits, self.special_tokens, must_call=tool_set.required)
        effort = effort_variables(template, traits.effort_levels, chat.reasoning_effort)
        variables = {**self._default_variables, **effort, **chat.variables}
        if variables.get("documents"):
            if not template.supports_documents:
                raise ValidationError(
                    "`documents` is not shown by the model's chat template: put their text in a message"
                )
            variables["documents"] = probed.user_escaper.escape(variables["documents"])

        def render(tools: object) -> str:
            named: dict[str, Any] = variables | {"tools": tools}
            if continues:
                return _render_continuation(probed, messages, named, bool(chat.continue_final_message))
            if chat.add_generation_prompt is False:
                return _render_complete(probed, messages, named)
            return template.render(messages, **named)

        try:
            text = render(tools)
        except TemplateError as error:
            if not tools or isinstance(error, TemplateLimitError):
                raise
            text = render(with_optional_fields(tools))
        return probed.tool_escaper.drop_needless_escapes(text)

    def answer_syntax(
        self, chat: Chat, prompt: str, *, has_grammar: bool, thinking_budget: int | None
    ) -> AnswerSyntax | None:
        """Returns the syntax of the answer to a rendered chat, or None if that answer can only be text."""
        traits = self._template_for(chat).traits
        answer = traits.answer_format
        if not (chat.tools or answer.reasoning or answer.content_start):
            return None
        prefill = message_text(chat.messages[-1]) if _continues_final_message(chat) else ""
        if thinking_budget is None:
            thinking_budget = effort_budget(traits.effort_levels, chat.reasoning_effort)
        calls = (call for message in chat.messages for call in message.get("tool_calls") or ())
        return AnswerSyntax(
            answer,
            self.special_tokens,
            chat.tools,
            _section_at_end(answer, self.special_tokens, prompt, prefill),
            has_grammar=has_grammar,
            thinking_budget=thinking_budget,
            earlier_call_ids={str(call.get("id")) for call in calls},
        )

    def _template_for(self, chat: Chat) -> _ProbedTemplate:
        if chat.template is not None:
            # The probe takes a failure for a missing feature, so the caller's short limit must not cause one.
            return Context().run(self._probe_source, chat.template)
        return self._with_tools if chat.tools else self._default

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
        marked = with_text(last, after=ending)
    text, found, rest = _render_complete(probed, [*earlier, marked], variables).partition(_END_OF_PREFILL)
    if not found:
        raise TemplateError(
            "the model's chat template leaves out the last message, so it cannot be continued"
        )
    is_empty, is_trimmed = not message_text(last).strip(), not rest.startswith(" ")
    return text if is_empty or (keeps_spaces and not is_trimmed) else text.rstrip()


def _section_at_end(answer: AnswerFormat, tokens: SpecialTokens, prompt: str, prefill: str) -> Section:
    """Returns the section in which the model starts to write. `prefill` is the text that it continues."""
    if answer.reasoning is None:
        return Section.TEXT if prefill.strip() else Section.START
    start, end = (tokens.unmark(marker).strip() for marker in (answer.reasoning.start, answer.reasoning.end))
    if prefill.strip():
        return Section.THINKING if prefill.rfind(start) > prefill.rfind(end) else Section.TEXT
    if (prompt := prompt.rstrip()).endswith(start):
        return Section.THINKING
    # Where text has a header, thinking ends with the very header that begins the turn.
    return Section.AFTER_THINKING if prompt.endswith(end) and not answer.content_start else Section.START
