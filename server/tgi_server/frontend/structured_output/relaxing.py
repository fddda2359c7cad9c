"""Drops from a JSON schema what llguidance cannot enforce, for a tool that is not strict."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar
from tgi_server.frontend.structured_output.json_schema import unenforced_reason
from tgi_server.frontend.structured_output.schema_graph import Schema, SchemaGraph
from tgi_server.protocol.errors import ValidationError

# Each group is tried apart, so that one that fails takes no other with it.
_KEYWORD_GROUPS = (
    ("string", ("pattern",)),
    ("string", ("format",)),
    ("string", ("minLength", "maxLength")),
    ("number", ("multipleOf",)),
    ("integer", ("minimum", "exclusiveMinimum")),
    ("integer", ("maximum", "exclusiveMaximum")),
    ("array", ("minItems", "maxItems")),
    ("object", ("minProperties", "maxProperties")),
)
# Names of types that schemas take from Python, as in the Berkeley function-calling data.
_TYPE_BY_PYTHON = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_TYPE_BY_PYTHON |= {"list": "array", "tuple": "array"}


def relaxed_schemas(source: str, field: str) -> Iterator[str]:
    """Yields the schema without the keywords that fail alone, and then with nothing but its structure."""
    schema = json.loads(source)
    enforceable: Callable[[Schema], bool]
    for enforceable in (_compiles, lambda _: False):
        graph = SchemaGraph(schema, field)
        for subschema in graph.subschemas():
            _drop_unknown(subschema, is_root=subschema is schema)
            if "$ref" in subschema and graph.resolve_ref(subschema) is None:
                del subschema["$ref"]
            for kind, keywords in _KEYWORD_GROUPS:
                group = {key: subschema[key] for key in keywords if key in subschema}
                if group and not enforceable({"type": kind, **group}):
                    _drop(subschema, *group)
            if "patternProperties" in subschema and not enforceable(
                {"patternProperties": subschema["patternProperties"]}
            ):
                _drop(subschema, "patternProperties", "additionalProperties")
        yield json.dumps(schema)


def _drop_unknown(subschema: Schema, *, is_root: bool) -> None:
    _drop(subschema, *(key for key in subschema if unenforced_reason(subschema, key, is_root=is_root)))
    if isinstance(kind := subschema.get("type"), str):
        subschema["type"] = _TYPE_BY_PYTHON.get(kind, kind)
        if kind == "any":
            del subschema["type"]
    # llguidance cannot rule out that two choices match.
    if "oneOf" in subschema and isinstance(subschema.get("allOf", []), list):
        subschema.setdefault("allOf", []).append({"anyOf": subschema.pop("oneOf")})


def _drop(subschema: Schema, *keys: str) -> None:
    for key in keys:
        subschema.pop(key, None)


def _compiles(schema: dict[str, Any]) -> bool:
    try:
        compile_grammar(Grammar("json", json.dumps(schema)))
    except ValidationError:
        return False
    return True
