"""Writes into a conversation the tools, calls and results that its chat template does not render."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tgi_server.frontend.answers.special_tokens import SpecialTokens
from tgi_server.frontend.chat.history import arguments_text
from tgi_server.frontend.chat.template import Message, message_text, with_text
from tgi_server.frontend.chat.template_probe import TemplateTraits

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
{example}
{rule}"""
_MAY_CALL = "If no tool is needed, answer in plain text."
_MUST_CALL = "You must call a tool now."

Tools = Sequence[Mapping[str, Any]]


def adapt_history(
    messages: Sequence[Message], traits: TemplateTraits, tokens: SpecialTokens
) -> list[Message]:
    """Converts earlier tool calls, results and thinking to a form that the template renders."""
    adapted: list[Message] = []
    if not traits.supports_user_after_results:
        messages = _with_user_text_in_results(messages)
    for are_results, group in groupby(
        traits.history.adapt(messages), lambda message: message["role"] == "tool"
    ):
        if are_results and not traits.supports_tool_results:
            # All results share one turn, as some templates require that the roles alternate.
            results = (f"<tool_response>\n{message_text(message)}\n</tool_response>" for message in group)
            adapted.append({"role": "user", "content": "\n".join(results)})
        elif traits.history.renders_calls:
            adapted += group
        else:
            adapted += (_with_calls_as_text(message, traits, tokens) for message in group)
    return adapted


def with_tools(
    messages: list[Message], tools: Tools, traits: TemplateTraits, tokens: SpecialTokens, *, must_call: bool
) -> list[Message]:
    """Adds the tools at the start, where later turns reuse them from the prefix cache."""
    first, *rest = messages
    if traits.takes_tools_in_system:
        listed = {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}
        if first["role"] == "system":
            return [{**first, **listed}, *rest]
        return [
            {"role": "system", "content": "You are a helpful assistant with some tools.", **listed},
            *messages,
        ]
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=traits.answer_format.calls.write([("tool name", '{"parameter": "value"}')], tokens),
        rule=_MUST_CALL if must_call else _MAY_CALL,
    )
    if first["role"] == "system":
        return [with_text(first, after=f"\n\n{instructions}"), *rest]
    if traits.supports_system:
        return [{"role": "system", "content": instructions}, *messages]
    return [with_text(first, before=f"{instructions}\n\n"), *rest]


def with_optional_fields(tools: Tools) -> Tools:
    """Fills in the fields that a tool may leave out, but that some templates read without a check."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    functions = (defaults | tool["function"] for tool in tools)
    return [
        {**tool, "function": {**function, "parameters": _with_schema_fields(function["parameters"])}}
        for tool, function in zip(tools, functions, strict=True)
    ]


def _with_schema_fields(schema: Any) -> dict[str, Any]:
    schema = dict(schema) if isinstance(schema, Mapping) else {}
    choices = [
        each for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for each in schema[key]
    ]
    stated = (each.get("type") for each in (schema, *choices) if isinstance(each, Mapping))
    kind = next(filter(None, stated), "string" if "enum" in schema else "object")
    schema["type"] = kind[0] if isinstance(kind, list) else kind
    schema.setdefault("description", "")
    if schema["type"] == "array":
        schema["items"] = _with_schema_fields(schema.get("items"))
    if schema["type"] == "object" and isinstance(properties := schema.get("properties", {}), Mapping):
        schema["properties"] = {name: _with_schema_fields(each) for name, each in properties.items()}
        schema.setdefault("required", [])
    if isinstance(schema.get("additionalProperties"), Mapping):
        schema["additionalProperties"] = _with_schema_fields(schema["additionalProperties"])
    else:
        schema.pop("additionalProperties", None)
    return schema


def _with_user_text_in_results(messages: Sequence[Message]) -> list[Message]:
    """Appends each user's message that follows a result to that result, unless it has images."""
    merged: list[Message] = []
    for message in messages:
        parts = message.get("content") if isinstance(message.get("content"), list) else None
        is_text = message["role"] == "user" and all(part["type"] == "text" for part in parts or ())
        if is_text and merged and merged[-1]["role"] == "tool":
            merged[-1] = with_text(merged[-1], after=f"\n\n{message_text(message)}")
        else:
            merged.append(message)
    return merged


def _with_calls_as_text(message: Message, traits: TemplateTraits, tokens: SpecialTokens) -> Message:
    if not message.get("tool_calls"):
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    written = [(function["name"], arguments_text(function["arguments"])) for function in functions]
    content = f"{message_text(message)}\n{traits.answer_format.calls.write(written, tokens)}".lstrip()
    return {**message, "content": content, "tool_calls": None}
