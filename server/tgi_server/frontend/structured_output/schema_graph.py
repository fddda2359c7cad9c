"""Walks the subschemas of a JSON schema, through references and through `allOf`, `anyOf` and `oneOf`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any
from urllib.parse import unquote

from tgi_server.protocol.errors import ValidationError

Schema = dict[str, Any]

# Combinations can multiply. Schemas that llguidance accepts need far fewer steps than this.
_MAX_STEPS = 1_000_000
_NAMED_MEMBER_KEYWORDS = ("properties", "patternProperties")
_UNNAMED_MEMBER_KEYWORDS = ("additionalItems", "additionalProperties", "items", "prefixItems")


class SchemaGraph:
    """The subschemas of one JSON schema. Malformed ones are skipped, and left for llguidance to refuse."""

    def __init__(self, root: Schema, field: str) -> None:
        self.root = root
        self._field = field
        self._steps = 0

    def subschemas(self) -> Iterator[Schema]:
        """Yields each subschema that the root uses. The caller may change it before its children are read."""
        seen: set[int] = set()
        stack = [self.root]
        definitions = [
            subschema
            for key in ("$defs", "definitions")
            for _, subschema in _schemas_by_name(self.root.get(key))
        ]
        while stack:
            if id(schema := stack.pop()) in seen:
                continue
            seen.add(id(schema))
            yield schema
            stack += (subschema for _, subschema in _member_schemas(schema))
            stack += (subschema for choices in self.combined(schema) for subschema in choices)
            if "$ref" in schema and self.resolve_ref(schema) is None:
                # The reference names an anchor or an id, which any definition may have.
                stack, definitions = stack + definitions, []

    def in_context(self) -> Iterator[tuple[Schema, list[Schema]]]:
        """Yields each use of a subschema, with the others that may describe the same value there."""
        uses: dict[int, set[frozenset[int]]] = {}
        for start in list(self.subschemas()):
            # The first is the root. A later one that is still unseen is reached only by an anchor or an id.
            stack: list[tuple[Schema, list[Schema]]] = [] if id(start) in uses else [(start, [])]
            while stack:
                schema, others = stack.pop()
                others = list({id(other): other for other in others if other is not schema}.values())
                if (use := frozenset(map(id, others))) not in uses.setdefault(id(schema), set()):
                    uses[id(schema)].add(use)
                    yield schema, others
                    stack += self._uses_below(schema, others)

    def combined(self, schema: Schema) -> list[list[Schema]]:
        """Returns the subschemas that `schema` applies to its own value. One of each group must hold."""
        groups = [
            [subschema]
            for subschema in (self.resolve_ref(schema), *_schemas_in_list(schema.get("allOf")))
            if subschema is not None
        ]
        return groups + [
            choices for key in ("anyOf", "oneOf") if (choices := _schemas_in_list(schema.get(key)))
        ]

    def with_combined(self, schemas: list[Schema]) -> list[Schema]:
        """Returns `schemas` and all that they apply to the same value, directly or not."""
        found: dict[int, Schema] = {}
        stack = schemas[::-1]
        while stack:
            self.count_steps(1)
            if id(schema := stack.pop()) not in found:
                found[id(schema)] = schema
                stack += reversed([subschema for choices in self.combined(schema) for subschema in choices])
        return list(found.values())

    def has_endless_reference(self) -> bool:
        """Returns whether a subschema leads only to further references, and so describes no value."""
        undecided = {
            id(subschema): groups for subschema in self.subschemas() if (groups := self.combined(subschema))
        }
        count = 0
        while count != (count := len(undecided)):
            for key, groups in reversed(list(undecided.items())):
                self.count_steps(len(groups))
                if all(any(id(choice) not in undecided for choice in choices) for choices in groups):
                    del undecided[key]
        return bool(undecided)

    def count_steps(self, count: int) -> None:
        """Adds to the work done on this schema, and refuses the schema once that exceeds the limit."""
        self._steps += count
        if self._steps > _MAX_STEPS:
            raise ValidationError(
                f"{self._field} combines too many parts: use fewer `allOf`, `anyOf` and `oneOf`"
            )

    def _uses_below(self, schema: Schema, others: list[Schema]) -> Iterator[tuple[Schema, list[Schema]]]:
        groups = self.combined(schema)
        expanded = [self.with_combined(choices) for choices in groups]
        for index, choices in enumerate(groups):
            siblings = [
                subschema for other, group in enumerate(expanded) if other != index for subschema in group
            ]
            self.count_steps(len(choices) * (1 + len(others) + len(siblings)))
            yield from ((choice, [*others, schema, *siblings]) for choice in choices)
        if not (members := list(_member_schemas(schema))):
            return
        by_location: dict[tuple[str, str | int], list[Schema]] = {}
        for other in [*others, *(subschema for group in expanded for subschema in group)]:
            for location, subschema in _member_schemas(other):
                self.count_steps(1)
                by_location.setdefault(location, []).append(subschema)
        yield from (
            (subschema, self.with_combined(by_location.get(location, []))) for location, subschema in members
        )

    def resolve_ref(self, schema: Schema) -> Schema | None:
        """Returns the target of `$ref`, if that is a JSON pointer into the root."""
        reference = schema.get("$ref")
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            with suppress(LookupError, TypeError, ValueError):
                target = reduce(_follow_pointer, unquote(reference).split("/")[1:], self.root)
                return target if isinstance(target, dict) else None
        return None


def _member_schemas(schema: Schema) -> Iterator[tuple[tuple[str, str | int], Schema]]:
    """Yields the subschemas for the members of an object or an array, each with its keyword and key."""
    for key in _NAMED_MEMBER_KEYWORDS:
        yield from (((key, name), subschema) for name, subschema in _schemas_by_name(schema.get(key)))
    for key in _UNNAMED_MEMBER_KEYWORDS:
        if isinstance(value := schema.get(key), dict):
            yield (key, ""), value
        yield from (((key, index), subschema) for index, subschema in enumerate(_schemas_in_list(value)))


def _schemas_by_name(value: Any) -> list[tuple[str, Schema]]:
    return [item for item in value.items() if isinstance(item[1], dict)] if isinstance(value, dict) else []


def _schemas_in_list(value: Any) -> list[Schema]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _follow_pointer(container: Any, token: str) -> Any:
    return container[
        int(token) if isinstance(container, list) else token.replace("~1", "/").replace("~0", "~")
    ]
