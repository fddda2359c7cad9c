import json

import pytest
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace

from sample_tokenizers import BYTE_FALLBACK, METASPACE, SMOLLM, WORDPIECE, files
from tgi_server.config.config import Config
from tgi_server.frontend.options import Dialect, Grammar, Options
from tgi_server.frontend.structured_output.grammar import (
    MAX_REFERENCED_LEVELS,
    MAX_SCHEMA_DEPTH,
    compile_grammar,
)
from tgi_server.frontend.validation import Validator
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import EngineInfo


def schema(value):
    return Grammar("json", json.dumps(value))


def accepts(grammar, text):
    matcher = LLMatcher(LLTokenizer("byte"), compile_grammar(grammar), log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def nested(levels, inner):
    for _ in range(levels):
        inner = {"items": inner}
    return inner


def chain(links, levels=1):
    """Returns a schema in which each definition refers to the next."""
    parts = {f"d{at}": nested(levels, {"$ref": f"#/$defs/d{at + 1}"}) for at in range(links)}
    return {"$defs": parts | {f"d{links}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (schema({"type": "teapot"}), "Invalid type: teapot"),
        (Grammar("regex", "([0-9"), "bad regular expression: unclosed character class"),
        (Grammar("regex", "(?=a)b"), "look-around"),
        (Grammar("regex", r"[^\s\S]"), "no text can match it"),
        (Grammar("regex", "\ud800"), "valid Unicode"),
        (Grammar("regex", "a" * 1_000_001), "at most 1000000 characters"),
        (Grammar("regex", r"Answer: (.{1,50} ){1,100}"), "too many ways"),
        (Grammar("regex", r"[0-9]{2}:(\w{1,30}\s?){1,300}"), "too many ways"),
        (Grammar("lark", "start: missing"), "missing"),
        (Grammar("json", '{"type":'), "must be a JSON schema"),
        (Grammar("json", '{"a":' * 5000), "at most 64 levels"),
        (schema([1]), "as an object"),
        (schema({"$ref": "#"}), "no text can match it"),
        (schema({"$ref": "other.json"}), "other.json"),
        (schema({"type": "integer", "minimum": 5, "maximum": 1}), "Unsatisfiable"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"oneOf": [{"type": "object"}, {"required": ["a"]}]}), "write anyOf"),
        (schema({"x-guidance": 1}), "must be an object"),
        (schema(nested(MAX_SCHEMA_DEPTH, {})), "at most 64 levels"),
        # Each of these would overflow llguidance's stack.
        (schema(chain(12_000)), "use fewer definitions"),
        (schema(chain(60, levels=50)), "use fewer definitions"),
        (schema({"required": [f"p{at}" for at in range(50_000)]}), "at most 5000 `required`"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_a_grammar_that_cannot_be_enforced_is_refused_in_one_line(grammar, cause):
    with pytest.raises(ValidationError, match="`grammar`") as refusal:
        compile_grammar(grammar)
    assert cause in str(refusal.value)
    assert len(str(refusal.value).splitlines()) == 1


@pytest.mark.parametrize(
    "pattern", [r"(\w+\s*){1,100}", r"(\w+\s+){0,999}\w+", r".{0,4000}", r"[\w ]{1,64}(@[\w-]{1,63}){0,3}"]
)
def test_large_counts_are_accepted_where_a_text_matches_in_few_ways(pattern):
    assert accepts(Grammar("regex", pattern), "two words")


def test_schemas_at_the_limits_compile():
    assert accepts(schema(nested(MAX_SCHEMA_DEPTH - 1, {})), "[[[]]]")
    assert accepts(schema(chain(MAX_REFERENCED_LEVELS // 2 - 1)), "[[[]]]")
    assert accepts(schema(chain(MAX_REFERENCED_LEVELS // 51, levels=50)), "[[[]]]")


def test_keywords_that_constrain_nothing_are_accepted():
    parts = {
        "format": {"type": "integer", "format": "int32"},
        "enum": {"type": "array", "uniqueItems": False, "items": {"type": "string", "format": "path"}},
        "tags": {"type": "object", "propertyNames": {"type": "string"}},
        "fixed": {"const": {"format": "kept"}},
        "day": {"type": "string", "format": "date"},
    }
    grammar = schema({"type": "object", "properties": parts, "additionalProperties": False})
    assert accepts(grammar, '{"format": 1, "enum": ["a"], "tags": {}, "fixed": {"format": "kept"}}')
    assert accepts(grammar, '{"day": "2024-02-29"}')
    assert not accepts(grammar, '{"day": "Monday"}')


@pytest.mark.parametrize(
    ("text", "allowed"),
    [('{"a":[1,2]}', True), ('{"a": [1, 2]}', True), ('{"a":  1}', False), ("{\n}", False)],
)
def test_whitespace_is_bounded(text, allowed):
    assert accepts(schema({"type": "object"}), text) == allowed


def test_a_schema_can_allow_any_whitespace():
    strict, text = {"type": "object"}, '{\n  "a" :  1,\n  "b": 2\n}'
    assert not accepts(schema(strict), text)
    assert accepts(schema(strict | {"x-guidance": {"whitespace_flexible": True}}), text)


@pytest.mark.parametrize("name", [SMOLLM, BYTE_FALLBACK, METASPACE, WORDPIECE])
def test_grammars_are_refused_at_once_if_llguidance_cannot_use_the_tokenizer(name):
    sizes = {field: 50_000 for field in EngineInfo.__struct_fields__ if field.startswith(("max_", "vocab"))}
    names = dict.fromkeys(("model_id", "dtype", "device", "execution"), "any")
    info = EngineInfo(tokenizer=replace(files(name), eos_ids=(2,)), **sizes, **names)
    validator, options = (
        Validator.for_engine(info, Config.from_settings(model_id="any")),
        Options(grammar=Grammar("regex", "a")),
    )
    if name in (SMOLLM, BYTE_FALLBACK):
        assert LLTokenizer(info.tokenizer.tokenizer_json).vocab_size
        assert validator.validate(0, "a", options, Dialect()).request.grammar
    else:
        with pytest.raises(ValueError, match="decoder"):
            LLTokenizer(info.tokenizer.tokenizer_json)
        with pytest.raises(ValidationError, match="byte fallback"):
            validator.validate(0, "a", options, Dialect())
