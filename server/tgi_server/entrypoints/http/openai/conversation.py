"""Reads the fields of a chat request that make its prompt: the messages and the tools."""

from typing import Any

import msgspec

from tgi_server.entrypoints.http.openai.schema import (
    ChatRequest,
    ContentPart,
    EarlierCall,
    Message,
    NamedTool,
    ToolChoice,
)
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.tool_calls.tool_set import ToolError, ToolSet, validate_tools
from tgi_server.protocol.errors import ValidationError


def read_chat(body: ChatRequest) -> Chat:
    messages = [_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)]
    return Chat(
        messages,
        _tools(body),
        template_variables(body.chat_template_kwargs, body.guideline, body.documents),
        body.add_generation_prompt,
        body.continue_final_message,
        _reasoning_effort(body),
    )


def template_variables(
    kwargs: dict[str, Any] | None, guideline: str | None, documents: object
) -> dict[str, Any]:
    named = {"guideline": guideline, "documents": documents}
    return {name: value for name, value in named.items() if value is not None} | (kwargs or {})


def echoed_text(body: ChatRequest) -> str:
    """Returns what `echo` puts before the answer: the text of a last message that is the assistant's."""
    if not (body.echo and body.messages and body.messages[-1].role == "assistant"):
        return ""
    content = body.messages[-1].content or ""
    text = content if isinstance(content, str) else "".join(part.text or "" for part in content)
    return text if body.continue_final_message else text.rstrip()  # as in the prompt


def read_thinking_budget(body: ChatRequest) -> int | None:
    budgets = (
        body.thinking_token_budget,
        body.reasoning and body.reasoning.max_tokens,
        body.thinking and body.thinking.budget_tokens,
    )
    return next((budget for budget in budgets if isinstance(budget, int)), None)


def _reasoning_effort(body: ChatRequest) -> str | None:
    """Returns the effort that the body names, or else the one that its switch for thinking stands for."""
    if effort := body.reasoning_effort or (body.reasoning.effort if body.reasoning else None):
        return effort
    switches = (
        body.enable_thinking,
        body.reasoning and body.reasoning.enabled,
        body.thinking and body.thinking.type != "disabled",
    )
    return next((("medium" if is_on else "none") for is_on in switches if isinstance(is_on, bool)), None)


def _message(message: Message, field: str) -> dict[str, Any]:
    if message.function_call:
        raise ValidationError(f"`{field}.function_call` is not supported by this server; send `tool_calls`")
    if message.audio:
        raise ValidationError(f"`{field}.audio` is not supported by this server; send its text as `content`")
    if message.tool_calls and message.role != "assistant":
        raise ValidationError(f"`{field}` has `tool_calls`, so its role must be `assistant`")
    content = message.refusal if message.content is None else message.content
    reasoning = message.reasoning_content or message.reasoning or message.thinking
    if content is None and not message.tool_calls:
        if not reasoning:
            raise ValidationError(f"`{field}` needs `content` or `tool_calls`")
        content = ""  # the length limit ended this answer while it was thinking
    if isinstance(content, list):
        if message.role == "assistant":
            reasoning = reasoning or "".join(_thinking(part) for part in content if part.type == "thinking")
            content = [part for part in content if part.type != "thinking"]
        content = [_part(part, f"{field}.content") for part in content]
    calls = [_call(call) for call in message.tool_calls or ()]
    shown = Message(
        message.role, content, message.name, message.tool_call_id, reasoning_content=reasoning or None
    )
    return msgspec.to_builtins(shown) | {"tool_calls": calls or None}


def _thinking(part: ContentPart) -> str:
    if isinstance(part.thinking, list):
        return "".join(each.text or "" for each in part.thinking)
    return part.thinking or ""


def _part(part: ContentPart, field: str) -> ContentPart:
    """Checks a content part. An image's `detail` is ignored, as the model's processor chooses the size."""
    if part.type == "refusal" and part.refusal is not None:
        return ContentPart("text", part.refusal)
    if part.type not in ("text", "image_url"):
        raise ValidationError(f"`{field}` must be text or images. Given: a part of type `{part.type:.40}`")
    if getattr(part, part.type) is None:
        raise ValidationError(f"`{field}` has a part of type `{part.type}` without `{part.type}`")
    return part


def _call(call: EarlierCall) -> dict[str, Any]:
    function = call.function
    arguments = function.arguments or function.parameters or {}
    written = {"type": "function", "function": {"name": function.name, "arguments": arguments}}
    return written if call.id is None else {"id": str(call.id), **written}


def _tools(body: ChatRequest) -> ToolSet | None:
    choice = "auto" if body.tool_choice is None else body.tool_choice
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    parallel = body.parallel_tool_calls is not False
    only: list[str] | None
    if choice in ("auto", "required"):
        only, required = None, choice == "required"
    elif isinstance(choice, ToolChoice) and choice.allowed_tools is not None:
        allowed = choice.allowed_tools
        only, required = list(map(_name, allowed.tools)), allowed.mode == "required"
    else:
        only, required, parallel = [choice if isinstance(choice, str) else _name(choice)], True, False
    return validate_tools(
        body.tools or (), only=only, required=required, parallel=parallel, prompt=body.tool_prompt
    )


def _name(tool: NamedTool) -> str:
    if tool.function is None:
        raise ToolError('`tool_choice` must name a function, as in {"function": {"name": "set_lamp"}}')
    return tool.function.name
