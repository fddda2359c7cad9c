"""How the parts of a JSON schema refer to each other, and which of them describe the same value."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any
from urllib.parse import unquote

from tgi_server.protocol.errors import ValidationError

Schema = dict[str, Any]

# Combinations can multiply. Schemas that llguidance accepts need far fewer steps than this.
_MAX_STEPS = 1_000_000
_NAMED_PARTS = ("properties", "patternProperties")
_UNNAMED_PARTS = ("additionalItems", "additionalProperties", "items", "prefixItems")


class SchemaGraph:
    """Malformed parts are skipped here, and left for llguidance to refuse."""

    def __init__(self, root: Schema, field: str) -> None:
        self.root = root
        self._field = field
        self._steps = 0

    def parts(self) -> Iterator[Schema]:
        """Yields each part that the root uses. The caller may change a part before its own are read."""
        seen: set[int] = set()
        stack = [self.root]
        definitions = [part for key in ("$defs", "definitions") for _, part in _named(self.root.get(key))]
        while stack:
            if id(schema := stack.pop()) in seen:
                continue
            seen.add(id(schema))
            yield schema
            stack += (part for _, part in value_parts(schema))
            stack += (part for choices in self.combined(schema) for part in choices)
            if "$ref" in schema and self._target(schema) is None:
                # The reference names an anchor or an id, which any definition may have.
                stack, definitions = stack + definitions, []

    def in_context(self) -> Iterator[tuple[Schema, list[Schema]]]:
        """Yields each use of a part, with the other parts that may describe the same value there."""
        uses: dict[int, set[frozenset[int]]] = {}
        for start in list(self.parts()):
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
        """Returns the parts that `schema` applies to its own value. One of each inner list must hold."""
        groups = [
            [part] for part in (self._target(schema), *_listed(schema.get("allOf"))) if part is not None
        ]
        return groups + [choices for key in ("anyOf", "oneOf") if (choices := _listed(schema.get(key)))]

    def with_combined(self, schemas: list[Schema]) -> list[Schema]:
        """Returns `schemas` and all that they apply to the same value, directly or not."""
        found: dict[int, Schema] = {}
        stack = schemas[::-1]
        while stack:
            self.count_steps(1)
            if id(schema := stack.pop()) not in found:
                found[id(schema)] = schema
                stack += reversed([part for choices in self.combined(schema) for part in choices])
        return list(found.values())

    def has_endless_reference(self) -> bool:
        """Says whether some part only ever leads to further references, and so describes no value."""
        undecided = {id(part): groups for part in self.parts() if (groups := self.combined(part))}
        count = 0
        while count != (count := len(undecided)):
            for key, groups in reversed(list(undecided.items())):
                self.count_steps(len(groups))
                if all(any(id(choice) not in undecided for choice in choices) for choices in groups):
                    del undecided[key]
        return bool(undecided)

    def count_steps(self, count: int) -> None:
        self._steps += count
        if self._steps > _MAX_STEPS:
            raise ValidationError(
                f"{self._field} combines too many parts: use fewer `allOf`, `anyOf` and `oneOf`"
            )

    def _uses_below(self, schema: Schema, others: list[Schema]) -> Iterator[tuple[Schema, list[Schema]]]:
        groups = self.combined(schema)
        expanded = [self.with_combined(choices) for choices in groups]
        for index, choices in enumerate(groups):
            beside = [part for at, parts in enumerate(expanded) if at != index for part in parts]
            self.count_steps(len(choices) * (1 + len(others) + len(beside)))
            yield from ((choice, [*others, schema, *beside]) for choice in choices)
        if not (own := list(value_parts(schema))):
            return
        by_place: dict[tuple[str, str | int], list[Schema]] = {}
        for other in [*others, *(part for parts in expanded for part in parts)]:
            for place, part in value_parts(other):
                self.count_steps(1)
                by_place.setdefault(place, []).append(part)
        yield from ((part, self.with_combined(by_place.get(place, []))) for place, part in own)

    def _target(self, schema: Schema) -> Schema | None:
        """Returns what `$ref` names, if that is a JSON pointer into the root."""
        reference = schema.get("$ref")
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            with suppress(LookupError, TypeError, ValueError):
                target = reduce(_follow, unquote(reference).split("/")[1:], self.root)
                return target if isinstance(target, dict) else None
        return None


def value_parts(schema: Schema) -> Iterator[tuple[tuple[str, str | int], Schema]]:
    """Yields the parts that describe the members of an object or array, each with its place."""
    for key in _NAMED_PARTS:
        yield from (((key, name), part) for name, part in _named(schema.get(key)))
    for key in _UNNAMED_PARTS:
        if isinstance(value := schema.get(key), dict):
            yield (key, ""), value
        yield from (((key, index), part) for index, part in enumerate(_listed(value)))


def _named(value: Any) -> list[tuple[str, Schema]]:
    return [item for item in value.items() if isinstance(item[1], dict)] if isinstance(value, dict) else []


def _listed(value: Any) -> list[Schema]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _follow(container: Any, token: str) -> Any:
    return container[
        int(token) if isinstance(container, list) else token.replace("~1", "/").replace("~0", "~")
    ]
