"""Rewrites a JSON schema so that llguidance enforces what its author means, or names what it cannot."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from tgi_server.frontend.structured_output.schema_graph import Schema, SchemaGraph
from tgi_server.protocol.errors import ValidationError

# JSON Schema applies these only to values of one type, and lets a value of any other type pass.
_KEYWORDS_BY_TYPE = {
    "object": "properties required additionalProperties patternProperties minProperties maxProperties",
    "array": "items prefixItems additionalItems minItems maxItems",
    "string": "pattern format minLength maxLength",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
_TYPE_BY_KEYWORD = {
    keyword: json_type for json_type, keywords in _KEYWORDS_BY_TYPE.items() for keyword in keywords.split()
}
_TYPE_KEYWORDS = frozenset(("type", "const", "enum"))
_ENFORCED = frozenset((*_TYPE_BY_KEYWORD, *_TYPE_KEYWORDS, "$ref", "allOf", "anyOf", "oneOf"))
# These come from all drafts and common extensions. llguidance ignores those that the schema's draft lacks.
_UNENFORCED = frozenset(
    (
        *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
        *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
        *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
        *("disallow", "divisibleBy", "extends", "patternRequired", "regex", "regexp"),
        *("formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"),
    )
)
_KEYWORD_BY_LOWERCASE = {keyword.lower(): keyword for keyword in _ENFORCED | _UNENFORCED}
_ANNOTATIONS = frozenset(
    ("default", "definitions", "deprecated", "description", "example", "examples", "id", "title")
)
_ANY_VALUE = ("propertyNames", "unevaluatedItems", "unevaluatedProperties")
_NO_OP_KEYWORDS: tuple[tuple[str, Any], ...] = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    *((key, True) for key in _ANY_VALUE),
    *((key, {}) for key in (*_ANY_VALUE, "dependencies", "dependentRequired", "dependentSchemas")),
)

_BUILT_IN_FORMATS = frozenset(
    ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
)
_POINTER = r"(/([^/~]|~[01])*)*"
_URI_CHARACTER = r"([A-Za-z0-9._~!$&()*+,;=@-]|%[0-9A-Fa-f]{2})"
_URI_TAIL = rf"({_URI_CHARACTER}|[:/?])*"
_RELATIVE_URI = rf"({_URI_CHARACTER}*(/{_URI_CHARACTER}+)*/?)(\?{_URI_TAIL})?(#{_URI_TAIL})?"
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": f"^{_RELATIVE_URI}$"}]}
# These are JSON Schema's other formats, and pydantic's. An international one allows only its ASCII subset.
_OTHER_FORMATS: dict[str, Schema] = {
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "iri-reference": _URI_REFERENCE,
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
    "uri-reference": _URI_REFERENCE,
    "uri-template": {"pattern": rf"^({_URI_CHARACTER}|[:/?#]|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*$"},
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in (1, 3, 4, 5)},
}
# llguidance holds every number as a float.
_MAX_EXACT_INTEGER = 2**53


def normalize(schema: Schema, field: str, *, closed: bool) -> None:
    """Rewrites `schema` in place. With `closed`, an object with `properties` allows no other key."""
    graph = SchemaGraph(schema, field)
    for subschema in graph.subschemas():
        _refuse_unenforced(subschema, field, is_root=subschema is schema)
        _normalize_keywords(subschema)
    if graph.has_endless_reference():
        raise ValidationError(f"{field} has a `$ref` that leads only to itself, so no text can match it")
    subschemas, uses = list(graph.subschemas()), list(graph.in_context())
    for subschema in [subschema for subschema, others in uses if not _is_typed(graph, subschema, others)]:
        if types := list(
            dict.fromkeys(_TYPE_BY_KEYWORD[key] for key in subschema if key in _TYPE_BY_KEYWORD)
        ):
            subschema["type"] = "object" if "properties" in subschema else types
    if closed:
        _close_objects(graph, uses)
    for subschema in subschemas[1:]:  # the root of a tool's parameters must stay an object
        _apply_nullable(subschema)
    # Under an older draft, llguidance skips newer keywords. Only ids need the draft to be known.
    if all(re.match("#(/|$)", str(subschema.get("$ref", "#"))) for subschema in subschemas):
        for subschema in subschemas:
            subschema.pop("$schema", None)


def patterns(schema: Schema, field: str) -> set[str]:
    """Returns the regular expressions in the schema's `pattern` and `patternProperties` keywords."""
    found = set()
    for subschema in SchemaGraph(schema, field).subschemas():
        keyed = subschema.get("patternProperties")
        found |= set(keyed) if isinstance(keyed, dict) else set()
        found |= {subschema["pattern"]} if isinstance(subschema.get("pattern"), str) else set()
    return found


def unenforced_reason(subschema: Schema, key: str, *, is_root: bool) -> str | None:
    """Returns why the key would be silently ignored, as the rest of a sentence, or None if it would not."""
    value = subschema[key]
    if key in _UNENFORCED:
        return f"has the keyword `{key}`, which cannot be enforced: leave it out"
    if (key, value) == ("format", "regex"):
        return "has the `format` regex, which cannot be enforced: leave it out"
    if (keyword := _KEYWORD_BY_LOWERCASE.get(re.sub("[-_]", "", key).lower(), key)) != key:
        return f"has `{key:.80}`, which JSON Schema spells `{keyword}`"
    if key not in _ENFORCED and _is_misplaced_property(subschema, key, is_root=is_root):
        return (
            f"would enforce nothing where it has `{key:.80}`, which is no keyword of "
            "JSON Schema: list an object's keys under `properties`"
        )
    if key in ("const", "enum") and any(abs(number) > _MAX_EXACT_INTEGER for number in _integers(value)):
        return f"has an integer above 2**53 in `{key}`: write it as a string"
    return None


def _refuse_unenforced(subschema: Schema, field: str, *, is_root: bool) -> None:
    """Drops keywords that constrain nothing, and refuses those that would be silently ignored."""
    for key, value in list(subschema.items()):
        if (key, value) in _NO_OP_KEYWORDS:
            del subschema[key]
        elif reason := unenforced_reason(subschema, key, is_root=is_root):
            raise ValidationError(f"{field} {reason}")


def _is_misplaced_property(subschema: Schema, key: str, *, is_root: bool) -> bool:
    """Returns whether an unknown key looks like a misplaced property rather than an annotation."""
    if key in _ANNOTATIONS or key.startswith(("$", "x-")):
        return False
    if _ENFORCED.isdisjoint(subschema):
        return is_root or isinstance(subschema[key], dict)
    is_bare_object = subschema.get("type") == "object" and _ENFORCED.isdisjoint(
        subschema.keys() - {"type", "required"}
    )
    return is_bare_object and isinstance(subschema[key], dict) and "type" in subschema[key]


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _integers(item)


def _normalize_keywords(subschema: Schema) -> None:
    """Converts the keywords of other drafts and schema generators to those that llguidance reads."""
    if isinstance(subschema.get("required"), bool):
        # In draft 3, `required` is a flag on the property. The parent has already added it to its list.
        subschema["x-required"] = subschema.pop("required")
    properties, required = subschema.get("properties"), subschema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        for name, each in properties.items():
            if isinstance(each, dict) and each.get("required", each.get("x-required")) is True:
                subschema.setdefault("required", required).append(name)
    if "additionalItems" in subschema and not isinstance(subschema.get("items"), list):
        # Beside this keyword, llguidance would skip `prefixItems`.
        rest = subschema.pop("additionalItems")
        if "prefixItems" in subschema:
            subschema.setdefault("items", rest)
    if isinstance(name := subschema.get("format"), str) and name not in _BUILT_IN_FORMATS:
        del subschema["format"]  # an unknown format is only an annotation, such as int32 or password
        if name in _OTHER_FORMATS and isinstance(subschema.setdefault("allOf", []), list):
            subschema["allOf"].append(copy.deepcopy(_OTHER_FORMATS[name]))


def _is_typed(graph: SchemaGraph, subschema: Schema, others: list[Schema]) -> bool:
    """Returns whether the subschema, or one that describes the same value, states the value's type."""

    def states_type(schemas: list[Schema]) -> bool:
        return not all(map(_TYPE_KEYWORDS.isdisjoint, schemas))

    return states_type([subschema, *others]) or any(
        all(states_type(graph.with_combined([choice])) for choice in choices)
        for choices in graph.combined(subschema)
    )


def _close_objects(graph: SchemaGraph, uses: list[tuple[Schema, list[Schema]]]) -> None:
    """Forbids additional properties, except those that a combined subschema names, as in an `allOf`."""
    allowed: dict[int, tuple[Schema, dict[str, None]]] = {}
    left_open = set()
    for subschema, others in uses:
        if not isinstance(subschema.get("properties"), dict) or "additionalProperties" in subschema:
            continue
        _, names = allowed.setdefault(id(subschema), (subschema, {}))
        for each in (*others, *graph.with_combined([subschema])):
            if each.get("additionalProperties", False) is not False or (
                each is not subschema and "patternProperties" in each
            ):
                left_open.add(id(subschema))
            for named in (each.get("properties"), each.get("required")):
                if isinstance(named, dict | list):
                    graph.count_steps(len(named))
                    names |= dict.fromkeys(name for name in named if isinstance(name, str))
    for key, (subschema, names) in allowed.items():
        if key not in left_open and subschema.get("minProperties", 0) in range(len(names) + 1):
            subschema["properties"] |= {name: True for name in names if name not in subschema["properties"]}
            subschema["additionalProperties"] = False


def _apply_nullable(subschema: Schema) -> None:
    """Converts OpenAPI's `nullable` to the type null."""
    if subschema.get("nullable") is True and isinstance(types := subschema.get("type"), str | list):
        subschema["type"] = [*([types] if isinstance(types, str) else types), "null"]
