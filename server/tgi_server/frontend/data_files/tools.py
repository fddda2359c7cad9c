"""Converts tools and tool calls from the formats that datasets use to OpenAI's."""

from typing import Any

from tgi_server.frontend.data_files.record import decode_if_json, is_empty, read_objects, without_nulls
from tgi_server.protocol.errors import ValidationError

# In a JSON schema, null is a valid value of these keywords. Anywhere else, it is an export's padding.
_KEYWORDS_WITH_NULL = ("default", "const", "enum", "examples")


def read_tools(raw: Any, name: str) -> list[dict[str, Any]]:
    tools = list(map(_read_tool, read_objects(raw, name)))
    return without_nulls(tools) if _has_null_padding(tools) else tools


def _read_tool(raw: dict[str, Any]) -> dict[str, Any]:
    kind, function = raw.get("type") or "function", _read_function(raw, "tools")
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": decode_if_json(function["parameters"] or "null", "parameters")}
    # Templates print a tool as JSON, so one that has OpenAI's form keeps the order of its keys.
    outer = raw if raw.get("function") else {}
    return outer | {"type": kind, "function": function}


def _has_null_padding(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_has_null_padding(item) for key, item in value.items() if key not in _KEYWORDS_WITH_NULL)
    return any(map(_has_null_padding, value)) if isinstance(value, list) else value is None


def read_calls(raw: Any, name: str) -> list[dict[str, Any]]:
    return [_read_call(call, name) for call in read_objects(raw, name)]


def _read_call(raw: dict[str, Any], name: str) -> dict[str, Any]:
    function = _read_function(raw, name)
    candidates = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    arguments: Any = next((item for item in candidates if not is_empty(item)), {})
    if not (isinstance(function.get("name"), str) and isinstance(arguments, str | dict)):
        raise ValidationError(f'each call in "{name}" needs a "name" and "arguments"')
    call_id = {} if is_empty(raw.get("id")) else {"id": str(raw["id"])}
    return call_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _read_function(raw: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the function, which OpenAI's chat API nests under "function" and most other formats do not."""
    if not raw.get("function"):
        return {key: value for key, value in raw.items() if key not in ("type", "function")}
    if not isinstance(function := decode_if_json(raw["function"], name), dict):
        raise ValidationError(f'a "function" in "{name}" must be an object')
    return function


def assign_call_ids(messages: list[dict[str, Any]]) -> None:
    """Gives ids, in order, to the calls and results that lack them, because some templates require ids."""
    unanswered: dict[str, None] = {}
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            for call in calls:
                count += 1
                call.setdefault("id", f"call{count:05d}")  # Mistral's templates need nine characters
            unanswered = dict.fromkeys(call["id"] for call in calls)
        elif message["role"] == "tool" and unanswered:
            message["tool_call_id"] = str(message.get("tool_call_id") or next(iter(unanswered)))
            unanswered.pop(message["tool_call_id"], None)


def drop_null_arguments(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """Drops the null arguments with which Arrow pads each call, except those that its tool requires."""
    required = {}
    for function in (tool["function"] for tool in tools):
        if isinstance(parameters := function.get("parameters"), dict):
            names = parameters.get("required")
            required[str(function.get("name"))] = names if isinstance(names, list) else []
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        if isinstance(arguments := function["arguments"], dict):
            function["arguments"] = {
                key: without_nulls(value)
                for key, value in arguments.items()
                if value is not None or key in required.get(function["name"], ())
            }
