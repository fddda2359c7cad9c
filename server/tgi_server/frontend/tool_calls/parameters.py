"""A tool's JSON schema, checked and laid out by the type of each value."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tgi_server.frontend.answers.formats import JSON_TYPES, json_type
from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar, prepare_schema
from tgi_server.frontend.structured_output.relaxing import relaxed_schemas
from tgi_server.frontend.structured_output.schema_graph import Schema, SchemaGraph
from tgi_server.frontend.tool_calls.tool_set import ToolError
from tgi_server.protocol.errors import ValidationError

_FIELD = "`tools`"
# An agent sends the same tools with every turn.
_CACHED_SCHEMAS, _MAX_CACHED_CHARACTERS = 1024, 2**15


class Branch(NamedTuple):
    """One way to satisfy a schema: a value of this type that meets the keywords of all these subschemas."""

    type: str
    parts: Sequence[Schema]

    def keywords(self, name: str) -> list[Any]:
        return [part[name] for part in self.parts if name in part]

    def values(self) -> list[Any] | None:
        """Returns the values that `enum` and `const` leave, or None if the parts have neither."""
        listed = [*self.keywords("enum"), *([value] for value in self.keywords("const"))]
        if not listed:
            return None
        types = (self.type, "integer") if self.type == "number" else (self.type,)
        return [
            each
            for each in listed[0]
            if json_type(each) in types and all(each in other for other in listed[1:])
        ]

    def property_names(self) -> list[str]:
        """Returns the keys that an object's schemas name, the required ones first."""
        lists = (*self.keywords("required"), *self.keywords("properties"))
        return list(dict.fromkeys(name for names in lists for name in names))

    def property_schemas(self, name: str | None) -> list[Schema | bool]:
        """Returns the schemas of an object's value. None stands for any key that they do not name."""
        return [
            part.get("properties", {}).get(name, part.get("additionalProperties", True))
            for part in self.parts
        ]


class Parameters:
    """The schema of one tool's arguments. Unless the tool is strict, it lacks what cannot be enforced."""

    def __init__(self, name: str, schema: Schema, is_strict: bool) -> None:
        self.name = name
        self.is_strict = is_strict
        try:
            source = json.dumps(schema)
            check = _cached_check if len(source) <= _MAX_CACHED_CHARACTERS else _check
            self.root = check(source, is_strict)
        except ValidationError as error:
            raise ToolError(f"{error} (in the parameters of {name!r})") from None
        except RecursionError:
            raise ToolError(f"{_FIELD} is nested too deeply (in the parameters of {name!r})") from None
        self._graph = SchemaGraph(self.root, _FIELD)
        self._types_by_key: dict[str, set[str]] = {}

    @cached_property
    def objects(self) -> list[Branch]:
        """The forms that the arguments can take. There are several if the root has `anyOf` or `oneOf`."""
        return self.branches([self.root])

    @cached_property
    def keys(self) -> set[str]:
        return {name for branch in self.objects for name in branch.property_names()}

    def argument_branches(self, key: str) -> list[Branch]:
        # The grammar has shown that this is within the limit on work, which must not add up during an answer.
        self._graph = SchemaGraph(self.root, _FIELD)
        return [each for branch in self.objects for each in self.branches(branch.property_schemas(key))]

    def types_of(self, key: str) -> set[str]:
        if key not in self._types_by_key:
            self._types_by_key[key] = {branch.type for branch in self.argument_branches(key)}
        return self._types_by_key[key]

    def branches(self, schemas: Iterable[Schema | bool]) -> list[Branch]:
        """Returns the ways to satisfy all the schemas at once."""
        schemas = list(schemas)
        if any(schema is False for schema in schemas):
            return []
        groups = [[schema] for schema in schemas if isinstance(schema, dict)]
        branches = (Branch(kind, parts) for parts in self._expand(groups) for kind in _types(parts))
        return [branch for branch in branches if branch.values() != []]

    def has_unresolved_reference(self, branch: Branch) -> bool:
        return any("$ref" in part and self._graph.resolve_ref(part) is None for part in branch.parts)

    def _expand(self, groups: list[list[Schema]]) -> Iterator[list[Schema]]:
        """Yields each way to choose one subschema of every group, and of the groups that those bring."""
        stack: list[tuple[list[Schema], list[list[Schema]]]] = [([], groups)]
        while stack:
            parts, groups = stack.pop()
            if not groups:
                yield parts
                continue
            for choice in reversed(groups[0]):
                self._graph.count_steps(1 + len(parts) + len(groups))
                if not any(choice is part for part in parts):
                    stack.append(([*parts, choice], [*self._graph.combined(choice), *groups[1:]]))
                else:
                    stack.append((parts, groups[1:]))


def _types(parts: Sequence[Schema]) -> list[str]:
    types = set(JSON_TYPES)
    for stated in (part["type"] for part in parts if "type" in part):
        names = {stated} if isinstance(stated, str) else set(stated)
        types &= names | ({"integer"} if "number" in names else set())
    return [kind for kind in JSON_TYPES if kind in types and not (kind == "integer" and "number" in types)]


def _check(source: str, is_strict: bool) -> Schema:
    """Returns the normalized schema, or that of its first relaxed form that llguidance can enforce."""
    candidates = iter(()) if is_strict else relaxed_schemas(source, _FIELD)
    while True:
        try:
            compile_grammar(Grammar("json", source, "tools"))
            return prepare_schema(source, _FIELD, closed=False)
        except ValidationError as error:
            if (relaxed := next(candidates, None)) is not None:
                source = relaxed
            elif is_strict:
                raise ValidationError(f"{error}, or do not make the tool `strict`") from None
            else:
                raise


_cached_check = lru_cache(_CACHED_SCHEMAS)(_check)
