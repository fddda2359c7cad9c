"""Tools' schemas in each syntax of arguments, against the jsonschema package."""

import datetime
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from native_answers import NATIVE, families
from scripted_answers import family
from tgi_server.frontend.tool_calls.tool_set import ToolError
from tgi_server.protocol.errors import ValidationError

# JSON, raw text in tags, raw text with a stated type, Python, and Gemma's delimiters.
SYNTAXES = (
    "reasoning and tools",
    "Qwen3-Coder.jinja",
    "DeepSeek-V3.2.jinja",
    "Llama-4-pythonic.jinja",
    "Gemma-4.jinja",
)
EVERY_SYNTAX = pytest.mark.parametrize("name", families(SYNTAXES))


def ask(name, schema, strict=False):
    tools = [{"function": {"name": "f", "description": "", "parameters": schema, "strict": strict}}]
    return family(name).ask(tools, {"required": True, "parallel": False}, thinking_token_budget=0)


def written(name, schema, arguments, strict=False):
    """Returns the arguments that come back if the model writes these, or None if it may not."""
    answer = ask(name, schema, strict)
    return answer.calls[0][1] if answer.write(NATIVE[name].calls([("f", arguments)])) else None


def one(schema, **others):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], **others}


def string(**keywords):
    return {"type": "string", **keywords}


# Each schema has values that it allows, and values that it forbids.
CASES = [
    (string(), ["", " ", "\n\nx\n", "null", "[1]", "é'\"\\\t"], []),
    (string(minLength=2, maxLength=3), ["éé", "abc"], ["é", "abcd"]),
    (string(pattern=r"^\d{2}/[a-c]$"), ["12/a"], ["12/d", "x12/a", "١٢/a"]),
    (string(pattern="b+"), ["abba"], ["aca"]),
    (string(format="date"), ["2024-02-29", "2023-12-31"], ["2023-02-30", "Monday"]),
    (string(format="date-time"), ["2024-01-02T03:04:05.5+01:00"], ["2024-01-02"]),
    (string(format="email"), ["a.b@example.org"], ["a.example.org"]),
    (string(format="uri"), ["https://example.org/a?b=%20#c"], ["no scheme"]),
    (string(format="ipv6"), ["::1", "1:2:3:4:5:6:7:8", "fe80::1:2"], ["1:2", "1::2::3"]),
    (string(format="duration"), ["P1DT2H"], ["P"]),
    (string(format="uuid4"), [str(uuid.UUID(int=5, version=4))], [str(uuid.UUID(int=5, version=1))]),
    ({"enum": ["none", "normal", 3, None]}, ["none", "normal", 3, None], ["no", 4, True]),
    ({"type": "integer", "minimum": 10, "multipleOf": 5}, [10, 105], [5, 11, 10.5, "x"]),
    ({"type": "number", "exclusiveMaximum": 1}, [0.5, -3], [1, 2.5]),
    ({"type": ["string", "null"]}, ["nullable", "5", None], []),
    ({"anyOf": [string(), {"type": "array", "items": string()}]}, [["a"], "[1]", "[a"], []),
    ({}, [1.5, True, None, "text", "007", {"k": [{"l m": "n"}]}], []),
    (
        {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2},
        [[1], [1, 2]],
        [[], [1, 2, 3], ["a"]],
    ),
    (
        {"type": "object", "additionalProperties": {"type": "boolean"}},
        [{}, {"x": True, "y": False}],
        [{"x": 1}],
    ),
    (
        {"properties": {"x": {"type": "integer"}, "y": string()}, "required": ["x"]},
        [{"y": "b", "x": 1}, {"z": [], "x": 1, "w": 2}],
        [{"y": "b"}, {"x": "1"}, {"x": 1, "y": 2}],
    ),
    (
        {
            "allOf": [
                {"properties": {"x": {"minimum": 2}}, "required": ["x"]},
                {"properties": {"x": {"maximum": 3}}},
            ]
        },
        [{"x": 2}],
        [{"x": 1}, {"x": 4}, {}],
    ),
    ({"type": "array", "items": {"$ref": "#/properties/a"}}, [[[], [[]]]], [[1]]),
    (
        {"type": "array", "prefixItems": [{"type": "integer"}, {"$ref": "#/properties/a"}]},
        [[1, [2]]],
        [[1.5]],
    ),
]


@EVERY_SYNTAX
def test_a_value_is_allowed_exactly_if_its_schema_allows_it(name):
    for schema, allowed, forbidden in CASES:
        for value in allowed:
            assert json.dumps(written(name, one(schema), {"a": value}, strict=True)) == json.dumps(
                {"a": value}
            ), schema
        for value in forbidden:
            assert written(name, one(schema), {"a": value}, strict=True) is None, (schema, value)


@EVERY_SYNTAX
def test_random_walks_through_the_grammar_give_valid_values(name):
    """The walks prefer tokens that close a value, or they would never end."""
    rng, tokenizer = random.Random(0), family(name).tokenizer
    closing = {
        token_id for token_id in range(len(tokenizer)) if set(tokenizer.decode(token_id)) & set("\"']})<")
    }
    ended = 0
    for schema, _, _ in CASES * 2:
        answer = ask(name, one(schema), strict=True)
        while answer.output.finish_reason is None and len(answer.output.deltas) < 250:
            allowed = answer.allowed()
            answer.push(
                rng.choice([each for each in allowed if each in closing and rng.random() < 0.3] or allowed)
            )
        if answer.output.finish_reason:
            jsonschema.validate(answer.calls[0][1], one(schema))
            ended += 1
    assert ended > len(CASES) / 2


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Order(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    price: Decimal  # its pattern has a look-ahead
    tags: set[str]
    by_colour: dict[Colour, int]
    size: tuple[int, float]
    when: datetime.datetime | None = None
    host: ipaddress.IPv4Address
    count: Annotated[int, pydantic.Field(ge=0, le=2**63 - 1)]


ORDER = {
    "pet": {"kind": "cat", "kittens": [{"kind": "cat"}]},
    **{"price": 1.5, "tags": ["a"], "by_colour": {"red": 1}, "size": [1, 2.5], "when": None},
    **{"host": "10.0.0.1", "count": 2**62 + 1},
}
# As zod 4 writes an integer, an email address, a record and an optional value that is never set.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "id": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "to": string(format="email", pattern=r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)@([a-z]+\.)+[a-z]{2,}$"),
        "env": {"type": "object", "propertyNames": string(minLength=1), "additionalProperties": string()},
        "note": {"anyOf": [{"not": {}}, string()]},
    },
    "required": ["id", "to"],
    "additionalProperties": False,
}
# As servers write them that turn an OpenAPI document or Python's type hints into tools.
MCP = {
    "type": "object",
    "properties": {
        "xml:lang": {"type": "str", "max_length": 5},
        "filter": {"$ref": "filters.json#/Filter"},
        "limit": {"type": "integer", "format": "int64", "minimum": 1, "exclusiveMinimum": False},
        "words": string(pattern=r"^(\w+\s*){1,500}$"),
        "either": {"oneOf": [{"type": "number"}, {"type": "integer"}]},
        "step": {"type": "number", "multipleOf": 1e-12},
    },
    "if": {"required": ["limit"]},
    "then": {"required": ["filter"]},
}


@EVERY_SYNTAX
@pytest.mark.parametrize(
    ("schema", "arguments", "wrong"),
    [
        (Order.model_json_schema(), ORDER, {"count": -1}),
        (ZOD, {"to": "a@b.org", "id": 5, "env": {"A": "b"}, "note": "c"}, {"to": "nobody"}),
        (
            MCP,
            {"xml:lang": "12", "filter": {"a": 1}, "limit": 1, "words": "a b", "either": 1, "step": 0.5},
            {"limit": 0},
        ),
    ],
    ids=["pydantic", "zod", "MCP"],
)
def test_a_tool_that_is_not_strict_is_held_to_all_that_can_be_enforced(name, schema, arguments, wrong):
    assert written(name, schema, arguments) == arguments
    assert written(name, schema, arguments | wrong) is None
    with pytest.raises(ToolError, match="or do not make the tool `strict`"):
        ask(name, schema, strict=True)


@EVERY_SYNTAX
def test_the_arguments_may_take_one_of_several_forms_or_any_keys(name):
    forms = {"anyOf": [one({"type": "integer"}, additionalProperties=False), {"required": ["b", "c"]}]}
    for arguments in ({"a": 1}, {"c": "x", "b": 2, "d": True}):
        assert written(name, forms, arguments, strict=True) == arguments
    assert written(name, forms, {"b": 1}) is None


@EVERY_SYNTAX
def test_a_tool_may_have_a_hundred_parameters(name):
    schema = {
        "properties": {f"key{index}": {"type": "integer"} for index in range(100)},
        "required": ["key7"],
    }
    arguments = {"key0": 0, "key7": 7, "key99": 99}
    assert written(name, schema, arguments) == arguments
    assert written(name, schema, {"key0": 0}) is None


def test_a_grammar_that_would_grow_with_the_square_of_its_schema_is_refused():
    pairs = {
        f"k{index}": {"prefixItems": [{"$ref": "#/$defs/a"}], "maxItems": index + 1} for index in range(60)
    }
    schema = {"properties": pairs, "$defs": {"a": {"type": "string", "description": "x" * 100_000}}}
    with pytest.raises(ValidationError, match="a grammar of over 4000000 characters"):
        ask(SYNTAXES[0], schema)
