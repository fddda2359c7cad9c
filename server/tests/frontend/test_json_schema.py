"""Tests which values a schema accepts, with a byte vocabulary and against the jsonschema package."""

import contextlib
import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from tgi_server.frontend.answers.lark import LarkBuilder
from tgi_server.frontend.answers.special_tokens import SpecialTokens
from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.formats import NamedSchema, OutputFormat, read_grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar
from tgi_server.frontend.tool_calls.argument_grammar import ArgumentGrammar
from tgi_server.frontend.tool_calls.parameters import Parameters
from tgi_server.protocol.errors import ValidationError

BYTES = LLTokenizer("byte")
LAMP = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
ON, EXTRA = {"on": True}, {"on": True, "x": 1}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


def as_tgi(schema):
    return read_grammar(OutputFormat("json", schema), "grammar")


def as_openai(schema):
    return read_grammar(OutputFormat("json_schema", json_schema=NamedSchema("a", schema)), "response_format")


def as_tool(schema):
    lark, parameters = LarkBuilder(SpecialTokens("{}", ())), Parameters("a", schema, is_strict=True)
    return Grammar("lark", lark.source(ArgumentGrammar(lark, parameters).arguments(None)))


def accepted(grammar, values):
    start = LLMatcher(BYTES, compile_grammar(grammar), log_level=0)
    tries = ((value, start.deep_copy()) for value in values)
    return [
        value
        for value, each in tries
        if each.consume_tokens(list(json.dumps(value).encode())) and each.is_accepting()
    ]


def as_property(schema, **others):
    return {"properties": {"a": schema}, "required": ["a"], **others}, lambda value: {"a": value}


LOCATIONS = {
    "root": (LAMP, lambda value: value),
    "property": as_property(LAMP),
    "$defs": as_property({"$ref": "#/$defs/a~1b%20c"}, **{"$defs": {"a/b c": LAMP}}),
    "anchor": as_property({"$ref": "#lamp"}, **{"$defs": {"a": LAMP | {"$anchor": "lamp"}}}),
    "any pointer": as_property({"$ref": "#/$functions/f"}, **{"$functions": {"f": LAMP}}),
    "anyOf": as_property({"anyOf": [LAMP, {"type": "null"}]}),
    "oneOf": as_property({"oneOf": [LAMP, {"type": "null"}]}),
    "allOf": as_property({"allOf": [LAMP]}),
    "items": ({"items": LAMP}, lambda value: [value]),
    "prefixItems": ({"prefixItems": [LAMP]}, lambda value: [value]),
    "additionalProperties": ({"additionalProperties": LAMP}, lambda value: {"k": value}),
    "patternProperties": ({"patternProperties": {"^k": LAMP}}, lambda value: {"k": value}),
}


@pytest.mark.parametrize("location", LOCATIONS)
@pytest.mark.parametrize("form", [as_tgi, as_openai, as_tool])
def test_properties_make_an_object_at_every_level_and_tgis_form_closes_it(form, location):
    schema, wrap = LOCATIONS[location]
    values = ["prose", 1, *map(wrap, [ON, EXTRA, {}, "prose", 1, [ON]])]
    assert accepted(form(schema), values) == [wrap(ON), *([] if form is as_tgi else [wrap(EXTRA)])]


def text(**keywords):
    return {"type": "string", **keywords}


BASE = {"$defs": {"base": LAMP}}
# Each is a schema, values that it accepts in TGI's form, and values that it does not.
CASES = {
    "string keywords": ({"maxLength": 2}, ["ab"], ["abc", 123, []]),
    "number keywords": ({"minimum": 2}, [2.5], [1, "a"]),
    "an enum's own types": ({"enum": ["ab", 1], "minLength": 2}, ["ab", 1], [2]),
    "the choices' types": ({"anyOf": [text(), {"type": "null"}], "maxLength": 1}, ["a", None], ["ab", 1]),
    "a stated type": ({"type": ["object", "null"], "anyOf": [LAMP]}, [ON, None], [EXTRA]),
    "a property named like a keyword": ({"properties": {"not": {}, "format": {}}}, [{"not": 1}], [ON]),
    "data that looks like a schema": ({"const": LAMP}, [LAMP], [ON]),
    "opened": (LAMP | {"additionalProperties": True}, [ON, EXTRA], [{}]),
    "no properties": ({"type": "object"}, [EXTRA], [1]),
    "required and unlisted": (LAMP | {"required": ["on", "x"]}, [EXTRA], [ON, EXTRA | {"y": 1}]),
    "inheritance": (
        BASE | {"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"x": {"type": "integer"}}}]},
        [ON, EXTRA],
        [ON | {"x": "a"}, ON | {"y": 1}],
    ),
    "inheritance below": (
        {"allOf": [as_property(LAMP)[0], as_property({"properties": {"x": {}}})[0]]},
        [{"a": EXTRA}],
        [{"a": ON | {"y": 1}}],
    ),
    "choices beside properties": (
        LAMP | {"anyOf": [{"properties": {key: {}}, "required": [key]} for key in "xy"]},
        [EXTRA, ON | {"y": 1}],
        [ON, EXTRA | {"y": 1}],
    ),
    "recursion": ({"properties": {"a": {"$ref": "#"}}}, [{"a": {"a": {}}}], [{"a": 1}, {"a": ON}]),
    "nullable": (as_property(text(nullable=True))[0], [{"a": None}, {"a": ""}], [{"a": 1}]),
    "draft 3's required": ({"properties": {"on": {"type": "boolean", "required": True}}}, [ON], [{}]),
    "const in draft 4": ({"$schema": DRAFT_4, "const": 1}, [1], [2]),
    "prefixItems in draft 7": (
        {"$schema": DRAFT_7, "type": "array", "prefixItems": [text()]},
        [["a"]],
        [[1]],
    ),
    "a tuple in draft 7": (
        {"$schema": DRAFT_7, "items": [text()], "additionalItems": False},
        [["a"]],
        [[1], ["a", 1], 1],
    ),
    "additionalItems": ({"prefixItems": [text()], "additionalItems": False}, [["a"]], [[1], ["a", 1]]),
    "json-pointer": (text(format="json-pointer"), ["", "/a/~0"], ["a", "/~"]),
    "uri-reference": (text(format="uri-reference"), ["../a?b#c", "https://a.example/b"], ["a b"]),
    "uri-template": (text(format="uri-template"), ["/a/{b}{?c,d}"], ["/a/{b"]),
    "uuid4": (text(format="uuid4"), [f"{'0' * 8}-0000-4000-8000-{'0' * 12}"], ["a"]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_schema_accepts_what_its_author_means(case):
    schema, good, bad = CASES[case]
    assert accepted(as_tgi(schema), good + bad) == good


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$schema": DRAFT_7, **LAMP, "dependentRequired": {"on": ["x"]}}, "`dependentRequired`"),
        ({"$schema": DRAFT_4, **LAMP, "if": LAMP, "then": False}, "`if`"),
        (as_property({"type": "integer", "divisibleBy": 2})[0], "`divisibleBy`"),
        (text(max_length=3), "`max_length`, which JSON Schema spells `maxLength`"),
        (text(format="regex"), "`format` regex"),
        ({"name": "string", "age": "integer"}, "`name`"),
        (as_property({"street": text()})[0], "`street`"),
        (
            as_property({"$ref": "#/$defs/a"}, **{"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}})[0],
            "`.ref`",
        ),
        ({"type": "object", "city": text()}, "`city`"),
        ({"enum": [2**53 + 1]}, "`enum`"),
        ({"oneOf": [LAMP, LAMP], "x-guidance": {"coerce_one_of": True}}, "coerce_one_of"),
    ],
)
def test_what_would_go_unenforced_is_refused_by_name(schema, named):
    with pytest.raises(ValidationError, match=named):
        compile_grammar(as_openai(schema))


def random_schema(rng, depth):
    def part():
        return random_schema(rng, depth - 1)

    def an_object():
        names = rng.sample("abc", rng.randint(1, 2))
        return {"properties": {name: part() for name in names}, "required": names[: rng.randint(0, 2)]}

    if not depth:
        return rng.choice(
            [{"type": "boolean"}, {"maxLength": 2}, {"enum": [1, None]}, {"$ref": "#/$defs/base"}]
        )
    makers = (
        an_object,
        lambda: {"items": part(), "maxItems": 2},
        lambda: {"anyOf": [part(), part()]},
        lambda: {"allOf": [an_object(), {"$ref": "#/$defs/base"}]},
    )
    return rng.choice(makers)()


@pytest.mark.parametrize("seed", range(40))
def test_any_answer_to_a_typeless_schema_in_tgis_form_is_valid_and_ends(seed):
    rng = random.Random(seed)
    schema = random_schema(rng, 3) | BASE
    matcher, answer = LLMatcher(BYTES, compile_grammar(as_tgi(schema)), log_level=0), bytearray()
    while not matcher.is_accepting() and len(answer) < 5000:
        allowed = matcher.compute_logit_bias()
        answer.append(rng.choice([byte for byte in range(128) if allowed[byte]]))
        matcher.consume_token(answer[-1])
    jsonschema.validate(json.loads(answer), schema)


def test_a_malformed_schema_compiles_or_is_refused_and_raises_nothing_else():
    rng = random.Random(0)
    keys = ["properties", "required", "items", "prefixItems", "additionalItems", "allOf", "anyOf", "$ref"]
    keys += ["$defs", "type", "format", "pattern", "patternProperties", "additionalProperties"]
    keys += ["minProperties", "nullable", "enum", "$schema", "a"]
    leaves = [True, None, 1, "a", "#", "#/$defs/a", "#/allOf/0", "#/type/0", "object", "iri", [], {}]

    def junk(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(leaves)
        return [junk(depth - 1)] if rng.random() < 0.2 else keywords(depth - 1)

    def keywords(depth):
        return {key: junk(depth) for key in rng.sample(keys, rng.randint(1, 3))}

    compiled = 0
    for _ in range(2000):
        with contextlib.suppress(ValidationError):
            compiled += bool(compile_grammar(as_tgi(keywords(3))))
    assert 100 < compiled < 1900
