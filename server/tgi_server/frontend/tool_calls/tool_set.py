"""Validates a request's `tools` and `tool_choice`."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from tgi_server.protocol.errors import ValidationError

MAX_TOOLS = 128
MAX_NAME_CHARACTERS = 128

_OPEN_OBJECT_KEYWORDS = {"$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "patternProperties"}


class ToolError(ValidationError):
    """A request's tools or its tool choice are invalid."""

    error_type = "tool_error"


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's name for `parameters`
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: str = "function"


class ToolSet(Struct, frozen=True, kw_only=True):
    """The validated tools of one request, and the rules for calling them."""

    tools: Sequence[Mapping[str, Any]]  # these go into the prompt, with their keys in the user's order
    schemas: Mapping[str, dict[str, Any]]  # the arguments' schema of each tool that may be called
    strict: frozenset[str]  # the tools that are refused unless all of their schema can be enforced
    required: bool  # the model must call a tool
    parallel: bool  # the model may make several calls
    prompt: str | None  # TGI's `tool_prompt`, which is appended to the last message


def validate_tools(
    tools: Sequence[Mapping[str, Any]],
    *,
    only: Sequence[str] | None = None,
    required: bool = False,
    parallel: bool = True,
    prompt: str | None = None,
) -> ToolSet:
    """Validates the tools. The prompt lists all of them, even if `only` limits which may be called."""
    if not tools:
        raise ToolError("`tool_choice` asks for a call, but `tools` is empty")
    if len(tools) > MAX_TOOLS:
        raise ToolError(f"`tools` must list at most {MAX_TOOLS} tools. Given: {len(tools)}")
    schemas, strict = {}, set()
    for index, tool in enumerate(tools):
        field = f"`tools[{index}]`"
        function = _read_function(tool, field)
        if function.name in schemas:
            raise ToolError(f"{field} repeats the name {function.name!r}")
        schemas[function.name] = _argument_schema(function.parameters or function.arguments, field)
        if function.strict:
            strict.add(function.name)
    if only is not None:
        if not only:
            raise ToolError("`tool_choice` must allow at least one tool")
        for name in only:
            if name not in schemas:
                raise ToolError(
                    f"`tool_choice` names {name[:MAX_NAME_CHARACTERS]!r}, which is not in `tools`"
                )
        schemas = {name: schemas[name] for name in only}
    tools = [_for_template(tool) for tool in tools]
    return ToolSet(
        tools=tools,
        schemas=schemas,
        strict=frozenset(strict),
        required=required,
        parallel=parallel,
        prompt=prompt,
    )


def _read_function(tool: Mapping[str, Any], field: str) -> Function:
    if (kind := tool.get("type", "function")) != "function":
        raise ToolError(f"{field} must be of type `function`. Given: {kind!r:.40}")
    try:
        function = msgspec.convert(tool, Tool).function
    except msgspec.ValidationError as error:
        raise ToolError(f"{field} is malformed: {str(error).replace('`$.', '`')}") from None
    name = function.name
    # A call contains the name unescaped, often inside a JSON string.
    if not 1 <= len(name) <= MAX_NAME_CHARACTERS or not name.isprintable() or {'"', "\\"} & set(name):
        raise ToolError(
            f"{field} needs a name of 1 to {MAX_NAME_CHARACTERS} printable characters, "
            "without quotes or backslashes"
        )
    return function


def _argument_schema(parameters: dict[str, Any] | None, field: str) -> dict[str, Any]:
    """Returns the JSON schema that the grammar enforces on a tool's arguments."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise ToolError(f"{field} needs `parameters` of type `object`. Given: {schema['type']!r:.40}")
    schema.pop("x-guidance", None)  # it could allow text that the call's parser does not expect
    properties, required = schema.get("properties"), schema.get("required", [])
    # JSON Schema allows any other key, but a function fails on an argument that it does not have.
    if (
        isinstance(properties, dict)
        and isinstance(required, list)
        and not _OPEN_OBJECT_KEYWORDS & set(schema)
    ):
        schema["additionalProperties"] = not all(
            isinstance(key, str) and key in properties for key in required
        )
    return schema


def _for_template(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tool in OpenAI's form, which is the one that chat templates read."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    arguments = function.pop("arguments", None)
    if arguments is not None and not function.get("parameters"):
        function["parameters"] = arguments
    return {**tool, "type": "function", "function": function}
