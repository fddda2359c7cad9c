"""Tools and their calls, from the forms that datasets use to OpenAI's."""

from typing import Any

from tgi_server.frontend.data_files.record import decoded, is_empty, objects_in, without_nulls
from tgi_server.protocol.errors import ValidationError

# In a JSON schema, null is a value of these keywords. Anywhere else, an export has filled it in.
_KEYWORDS_WITH_NULL = ("default", "const", "enum", "examples")


def read_tools(given: Any, name: str) -> list[dict[str, Any]]:
    tools = list(map(_tool, objects_in(given, name)))
    return without_nulls(tools) if _has_filler(tools) else tools


def _tool(given: dict[str, Any]) -> dict[str, Any]:
    kind, function = given.get("type") or "function", _function_of(given, "tools")
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": decoded(function["parameters"] or "null", "parameters")}
    # Templates print a tool as JSON, so one that has OpenAI's form keeps the order of its keys.
    kept = given if given.get("function") else {}
    return kept | {"type": kind, "function": function}


def _has_filler(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_has_filler(each) for key, each in value.items() if key not in _KEYWORDS_WITH_NULL)
    return any(map(_has_filler, value)) if isinstance(value, list) else value is None


def read_calls(given: Any, name: str) -> list[dict[str, Any]]:
    return [_call(call, name) for call in objects_in(given, name)]


def _call(given: dict[str, Any], name: str) -> dict[str, Any]:
    function = _function_of(given, name)
    written = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    arguments: Any = next((each for each in written if not is_empty(each)), {})
    if not (isinstance(function.get("name"), str) and isinstance(arguments, str | dict)):
        raise ValidationError(f'each call in "{name}" needs a "name" and "arguments"')
    call_id = {} if is_empty(given.get("id")) else {"id": str(given["id"])}
    return call_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function_of(given: dict[str, Any], name: str) -> dict[str, Any]:
    """OpenAI's chat API nests a function under "function", and most other formats do not."""
    if not given.get("function"):
        return {key: value for key, value in given.items() if key not in ("type", "function")}
    if not isinstance(function := decoded(given["function"], name), dict):
        raise ValidationError(f'a "function" in "{name}" must be an object')
    return function


def link_results(messages: list[dict[str, Any]]) -> None:
    """Gives ids to the calls and results that lack them, in order, as some templates demand."""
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


def drop_filled_arguments(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """Arrow gives each call the arguments of all the others, as null. One that its tool requires is meant."""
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
