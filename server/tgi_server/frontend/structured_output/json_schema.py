"""Rewrites a JSON schema so that llguidance enforces what its author means, or refuses it by keyword."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from tgi_server.frontend.structured_output.schema_graph import Schema, SchemaGraph
from tgi_server.protocol.errors import ValidationError

# The draft applies these only to values of one type, and lets a value of any other type pass.
_KEYWORDS_BY_TYPE = {
    "object": "properties required additionalProperties patternProperties minProperties maxProperties",
    "array": "items prefixItems additionalItems minItems maxItems",
    "string": "pattern format minLength maxLength",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
_TYPE_OF = {keyword: kind for kind, keywords in _KEYWORDS_BY_TYPE.items() for keyword in keywords.split()}
_TYPING = frozenset(("type", "const", "enum"))
_ENFORCED = frozenset((*_TYPE_OF, *_TYPING, "$ref", "allOf", "anyOf", "oneOf"))
# Of any draft, and of the common extensions. llguidance skips those that the schema's own draft lacks.
_UNENFORCED = frozenset(
    (
        *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
        *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
        *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
        *("disallow", "divisibleBy", "extends", "patternRequired", "regex", "regexp"),
        *("formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"),
    )
)
_SPELLINGS = {keyword.lower(): keyword for keyword in _ENFORCED | _UNENFORCED}
_ANNOTATIONS = frozenset(
    ("default", "definitions", "deprecated", "description", "example", "examples", "id", "title")
)
_ANY_VALUE = ("propertyNames", "unevaluatedItems", "unevaluatedProperties")
_NEUTRAL: tuple[tuple[str, Any], ...] = (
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
# The draft's other formats, and pydantic's. An international form is held to its ASCII subset.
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
    """Changes `schema` in place. With `closed`, an object with `properties` admits no other key."""
    graph = SchemaGraph(schema, field)
    for part in graph.parts():
        _refuse_unenforced(part, field, is_root=part is schema)
        _respell(part, field)
    if graph.has_endless_reference():
        raise ValidationError(f"{field} has a `$ref` that leads only to itself, so no text can match it")
    parts, uses = list(graph.parts()), list(graph.in_context())
    for part in [part for part, others in uses if not _is_typed(graph, part, others)]:
        if kinds := list(dict.fromkeys(_TYPE_OF[key] for key in part if key in _TYPE_OF)):
            part["type"] = "object" if "properties" in part else kinds
    if closed:
        _close_objects(graph, uses)
    for part in parts[1:]:  # the root of a tool's parameters must stay an object
        _admit_null(part)
    # Under an older draft, llguidance skips newer keywords. Only ids need the draft to be known.
    if all(re.match("#(/|$)", str(part.get("$ref", "#"))) for part in parts):
        for part in parts:
            part.pop("$schema", None)


def patterns(schema: Schema, field: str) -> set[str]:
    """Returns the regular expressions that the schema holds strings and keys to."""
    found = set()
    for part in SchemaGraph(schema, field).parts():
        keyed = part.get("patternProperties")
        found |= set(keyed) if isinstance(keyed, dict) else set()
        found |= {part["pattern"]} if isinstance(part.get("pattern"), str) else set()
    return found


def _refuse_unenforced(part: Schema, field: str, *, is_root: bool) -> None:
    for key, value in list(part.items()):
        if (key, value) in _NEUTRAL:
            del part[key]
        elif key in _UNENFORCED:
            raise ValidationError(f"{field} has the keyword `{key}`, which cannot be enforced: leave it out")
        elif (meant := _SPELLINGS.get(re.sub("[-_]", "", key).lower(), key)) != key:
            raise ValidationError(f"{field} has `{key:.80}`, which JSON Schema spells `{meant}`")
        elif key not in _ENFORCED and _is_misplaced_property(part, key, is_root=is_root):
            raise ValidationError(
                f"{field} would enforce nothing where it has `{key:.80}`, which is no keyword of "
                "JSON Schema: list an object's keys under `properties`"
            )
    for key in ("const", "enum"):
        if any(abs(number) > _MAX_EXACT_INTEGER for number in _integers(part.get(key))):
            raise ValidationError(f"{field} has an integer above 2**53 in `{key}`: write it as a string")


def _is_misplaced_property(part: Schema, key: str, *, is_root: bool) -> bool:
    """Tells an example, or an object that lacks its `properties`, from a harmless annotation."""
    if key in _ANNOTATIONS or key.startswith(("$", "x-")):
        return False
    if _ENFORCED.isdisjoint(part):
        return is_root or isinstance(part[key], dict)
    is_bare_object = part.get("type") == "object" and _ENFORCED.isdisjoint(part.keys() - {"type", "required"})
    return is_bare_object and isinstance(part[key], dict) and "type" in part[key]


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _integers(item)


def _respell(part: Schema, field: str) -> None:
    """Puts what other drafts and generators write into the keywords that llguidance reads."""
    if isinstance(part.get("required"), bool):
        # In draft 3 a property says this of itself, and its object has taken note by now.
        part["x-required"] = part.pop("required")
    properties, required = part.get("properties"), part.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        for name, each in properties.items():
            if isinstance(each, dict) and each.get("required", each.get("x-required")) is True:
                part.setdefault("required", required).append(name)
    if "additionalItems" in part and not isinstance(part.get("items"), list):
        # Beside this keyword, llguidance would skip `prefixItems`.
        rest = part.pop("additionalItems")
        if "prefixItems" in part:
            part.setdefault("items", rest)
    if isinstance(name := part.get("format"), str) and name not in _BUILT_IN_FORMATS:
        if name == "regex":
            raise ValidationError(f"{field} has the `format` regex, which cannot be enforced: leave it out")
        del part["format"]  # any name but these is a label, such as int32 or password
        if name in _OTHER_FORMATS and isinstance(part.setdefault("allOf", []), list):
            part["allOf"].append(copy.deepcopy(_OTHER_FORMATS[name]))


def _is_typed(graph: SchemaGraph, part: Schema, others: list[Schema]) -> bool:
    """Says whether the part, or one that describes the same value, states the value's type."""

    def states_type(schemas: list[Schema]) -> bool:
        return not all(map(_TYPING.isdisjoint, schemas))

    return states_type([part, *others]) or any(
        all(states_type(graph.with_combined([choice])) for choice in choices)
        for choices in graph.combined(part)
    )


def _close_objects(graph: SchemaGraph, uses: list[tuple[Schema, list[Schema]]]) -> None:
    """An object still admits the keys that a part combined with it names, as in an `allOf`."""
    admitted: dict[int, tuple[Schema, dict[str, None]]] = {}
    left_open = set()
    for part, others in uses:
        if not isinstance(part.get("properties"), dict) or "additionalProperties" in part:
            continue
        _, names = admitted.setdefault(id(part), (part, {}))
        for each in (*others, *graph.with_combined([part])):
            if each.get("additionalProperties", False) is not False or (
                each is not part and "patternProperties" in each
            ):
                left_open.add(id(part))
            for named in (each.get("properties"), each.get("required")):
                if isinstance(named, dict | list):
                    graph.count_steps(len(named))
                    names |= dict.fromkeys(name for name in named if isinstance(name, str))
    for key, (part, names) in admitted.items():
        if key not in left_open and part.get("minProperties", 0) in range(len(names) + 1):
            part["properties"] |= {name: True for name in names if name not in part["properties"]}
            part["additionalProperties"] = False


def _admit_null(part: Schema) -> None:
    """`nullable` is OpenAPI's way to add the type null."""
    if part.get("nullable") is True and isinstance(kinds := part.get("type"), str | list):
        part["type"] = [*([kinds] if isinstance(kinds, str) else kinds), "null"]
