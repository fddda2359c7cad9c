"""Reads the body of a Messages request as a chat and its options."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tgi_server.entrypoints.http.anthropic.errors import ThreadError
from tgi_server.entrypoints.http.anthropic.schema import (
    BlockSource,
    ContentBlock,
    CountTokensRequest,
    MessagesRequest,
    MessagesTool,
    MessagesToolChoice,
    OutputConfig,
)
from tgi_server.entrypoints.http.blocks import decode_thinking
from tgi_server.entrypoints.http.bodies import refuse_fields
from tgi_server.entrypoints.http.turns import Content, ImageLink, Turns, unsupported_type
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.options import Dialect, Grammar, Options
from tgi_server.frontend.sampling import invalid_value, sampling_fields
from tgi_server.frontend.tool_calls.tool_set import ToolError, ToolSet, validate_tools
from tgi_server.protocol.errors import ValidationError

# `max_tokens` is required, so clients fill in the limit of one of Anthropic's models.
DIALECT = Dialect(prompt_field="messages", caps_length=True, uses_generation_config=True)

_REFUSED = {
    "container": "leave it out",
    "mcp_servers": "connect to them in the client, and send their tools as `tools`",
    "compaction": "shorten the history in the client",
    "resumption": "leave it out",
}
# Claude Code's first system block is for Anthropic's billing. It varies, and would void the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_DEFAULT_EFFORT = "high"  # as at Anthropic


def read_chat(body: CountTokensRequest) -> Chat:
    if body.thread:
        raise ThreadError("`thread` is not supported by this server: send the whole history as `messages`")
    refuse_fields(body, _REFUSED)
    _refuse_context_edits(body)
    if not body.messages:
        raise ValidationError("`messages` cannot be empty")
    turns = Turns()
    if system := [each for each in _content(body.system, "system") if not _is_billing(each)]:
        turns.add_system(system)
    for index, message in enumerate(body.messages):
        field = f"messages[{index}].content"
        if message.role == "system":
            turns.add_system(_content(message.content, field))
        elif isinstance(message.content, str) or not message.content:
            turns.add(message.role, _content(message.content, field))
        else:
            for at, block in enumerate(message.content):
                _add_block(turns, message.role, block, f"{field}[{at}]")
    return Chat(
        turns.messages(), _tools(body), body.chat_template_kwargs or {}, reasoning_effort=_effort(body)
    )


def read_options(body: MessagesRequest) -> Options:
    budget = body.thinking.budget_tokens if body.thinking and body.thinking.type == "enabled" else None
    if budget is not None and budget < 0:
        raise invalid_value("thinking.budget_tokens", ">= 0", budget)
    return Options(
        **sampling_fields(body),
        max_new_tokens=body.max_tokens,
        stop=body.stop_sequences or (),
        thinking_token_budget=budget,
        grammar=_grammar(body),
        cache_salt=body.cache_salt,
        priority=body.priority or 0,
        model=body.model,
    )


def _is_billing(content: Content) -> bool:
    return isinstance(content, str) and content.startswith(_BILLING_BLOCK) and "\n" not in content.strip()


def _refuse_context_edits(body: CountTokensRequest) -> None:
    for index, edit in enumerate((body.context_management and body.context_management.edits) or ()):
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise ValidationError(
                f"`context_management.edits[{index}]` of type `{edit.type:.60}` is not supported by this "
                "server: shorten the history in the client"
            )


def _add_block(turns: Turns, role: str, block: ContentBlock, field: str) -> None:
    match role, block:
        case "assistant", ContentBlock(type="thinking" | "redacted_thinking"):
            turns.add_thinking(block.thinking or decode_thinking(block.signature))
        case "assistant", ContentBlock(type="tool_use", id=str(call_id), name=str(name)):
            turns.add_call(call_id, name, block.input or {})
        case "user", ContentBlock(type="tool_result", tool_use_id=str(call_id)):
            content = _content(block.content, f"{field}.content")
            # No chat template has a place for the flag.
            turns.add_result(call_id, ["The tool failed.", *content] if block.is_error else content)
        case _, ContentBlock(type="thinking" | "redacted_thinking"):
            raise ValidationError(f"`{field}` is thinking, so it must be in an assistant's message")
        case _, ContentBlock(type="tool_use"):
            raise ValidationError(f"`{field}` must be in an assistant's message, and needs `id` and `name`")
        case _, ContentBlock(type="tool_result"):
            raise ValidationError(f"`{field}` must be in a user's message, and needs `tool_use_id`")
        case _:
            turns.add(role, _read_block(block, field))


def _content(content: str | list[ContentBlock] | None, field: str) -> list[Content]:
    if isinstance(content, list):
        return [each for at, block in enumerate(content) for each in _read_block(block, f"{field}[{at}]")]
    return [content] if content else []


def _read_block(block: ContentBlock, field: str) -> Iterator[Content]:
    match block.type, block.source:
        case "text", _:
            if block.text is None:
                raise ValidationError(f"`{field}` of type `text` needs `text`")
            yield block.text
        case "tool_reference", _:  # the prompt already shows every tool
            yield block.tool_name or ""
        case "image", BlockSource(type="base64", data=str(data)):
            yield ImageLink(f"data:;base64,{data}")
        case "image", BlockSource(type="url", url=str(url)):
            yield ImageLink(url)
        case "image", _:
            raise ValidationError(
                f"`{field}.source` must be of type `base64` with `data`, or `url` with `url`"
            )
        case "document", BlockSource(type="text", data=str(text)):
            if isinstance(block.citations, dict) and block.citations.get("enabled"):
                raise ValidationError(f"`{field}.citations` is not supported by this server: leave it out")
            yield from (block.title or "", block.context or "", text)
        case "document", _:
            raise ValidationError(
                f"`{field}.source` must be of type `text`: send the document's text as `data`"
            )
        case _:
            raise unsupported_type(field, block.type, "text, an image or a plain-text document")


def _tools(body: CountTokensRequest) -> ToolSet | None:
    choice = body.tool_choice or MessagesToolChoice("auto")
    if choice.type == "none" or (choice.type == "auto" and not body.tools):
        return None
    if choice.type == "tool" and choice.name is None:
        raise ToolError("`tool_choice` of type `tool` needs `name`")
    only = [choice.name] if choice.type == "tool" and choice.name is not None else None
    return validate_tools(
        [_function(tool, f"tools[{index}]") for index, tool in enumerate(body.tools or ())],
        only=only,
        required=choice.type != "auto",
        parallel=not (only or choice.disable_parallel_tool_use),
    )


def _function(tool: MessagesTool, field: str) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise unsupported_type(field, tool.type, "a tool with its own `input_schema`, which the client runs")
    examples = [f"Example input: {msgspec.json.encode(each).decode()}" for each in tool.input_examples or ()]
    function = {
        "name": tool.name or "",
        "description": "\n".join(filter(None, (tool.description, *examples))) or None,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": function}


def _effort(body: CountTokensRequest) -> str | None:
    configs = (*(message.output_config for message in reversed(body.messages)), body.output_config)
    effort = next((config.effort for config in configs if config and config.effort), None)
    if body.thinking is None:
        return effort
    return (effort or _DEFAULT_EFFORT) if body.thinking.type in ("enabled", "adaptive") else "none"


def _grammar(body: MessagesRequest) -> Grammar | None:
    newer = (body.output_config or OutputConfig()).format
    if newer and body.output_format:
        raise ValidationError("`output_config.format` and `output_format` cannot both be set")
    if (spec := newer or body.output_format) is None:
        return None
    field = "output_config.format" if newer else "output_format"
    return Grammar("json", msgspec.json.encode(spec.schema).decode(), field)
