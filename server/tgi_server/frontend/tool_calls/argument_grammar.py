"""The grammar of a tool's arguments, in the model's own syntax.

An object's keys may come in any order: a model that wrote a later key first would otherwise lose the
earlier ones. Numbers, JSON strings, and the few schemas that need more are left to llguidance's `%json`.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llguidance import LLMatcher

from tgi_server.frontend.answers.formats import Notation, PairFormat
from tgi_server.frontend.answers.lark import LarkBuilder, any_of, literal, split_trigger
from tgi_server.frontend.answers.patterns import KEY
from tgi_server.frontend.answers.special_tokens import MARK, SpecialTokens
from tgi_server.frontend.structured_output.regex_ambiguity import byte_vocabulary
from tgi_server.frontend.structured_output.schema_graph import Schema
from tgi_server.frontend.tool_calls.parameters import Branch, Parameters
from tgi_server.frontend.tool_calls.string_grammar import string_constraints
from tgi_server.frontend.tool_calls.tool_set import ToolError
from tgi_server.protocol.grammar import PARSER_LIMITS

_MAX_TRACKED_KEYS = 64  # the bits of a rule's parameter in llguidance
_COUNTING_KEYWORDS = ("patternProperties", "minProperties", "maxProperties")
_SCALAR_KEYWORDS = frozenset(
    (
        *("const", "enum", "format", "pattern", "minLength", "maxLength"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    )
)
_LOCAL_REFERENCE = re.compile(r'(?<=[{ ]"\$ref": "#)(?=[/"])')
_ESCAPE = r"""\\(["'\\\/bfnrt]|u[0-9a-cA-Ce-fE-F][0-9a-fA-F]{3})"""
_PAIRED_ESCAPES = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[dD][0-7][0-9a-fA-F]{2}"

# Returns the expression for one member of an object, given its key's expression, its name and its schemas.
_Member = Callable[[str, str | None, list[Schema | bool]], str]


class ArgumentGrammar:
    """Adds the rules for one tool to a grammar."""

    def __init__(self, lark: LarkBuilder, parameters: Parameters) -> None:
        self._lark = lark
        self._parameters = parameters
        self._notation = Notation()
        self._rules: dict[frozenset[int], str] = {}
        self._undefined: list[tuple[str, list[Branch]]] = []

    def arguments(self, pairs: PairFormat | None) -> str:
        """Returns the rule for all the arguments, as pairs or as a JSON object."""
        if pairs is None:
            return self.finish(self._parameters.objects)
        self._notation = pairs.notation
        return self._finish(any_of(self._pairs(pairs, branch) for branch in self._parameters.objects))

    def finish(self, branches: Iterable[Branch]) -> str:
        """Returns the rule for a JSON value, and defines all that it refers to."""
        return self._finish(any_of(map(self._literal, branches)))

    def _finish(self, body: str) -> str:
        while self._undefined:  # not recursion, as references can chain hundreds of schemas
            name, branches = self._undefined.pop()
            self._lark.define(name, any_of(map(self._literal, branches)))
        return self._lark.rule(body)

    def _pairs(self, pairs: PairFormat, branch: Branch) -> str:
        lark = self._lark
        if self._parameters.is_strict and (keyword := self._keyword_for_json(branch)):
            raise ToolError(
                f"`tools` cannot be enforced with {keyword} at the top of its parameters, as this model "
                f"writes them one by one: leave that out, or do not make {self._parameters.name!r} `strict`"
            )

        def pair(key: str, name: str | None, schemas: list[Schema | bool]) -> str:
            by_end: dict[str, list[Branch]] = {}
            for each in self._parameters.branches(schemas):
                for kind in ("number", "integer") if each.type == "number" else (each.type,):
                    by_end.setdefault(pairs.key_ends[kind], []).append(each)
            values = (
                f"{lark.pattern(_with_key(end, name))} {self._argument(pairs, name, branches)}"
                for end, branches in by_end.items()
            )
            return f"{key} {lark.rule(any_of(values))}"

        first, separator = (f"{lark.space} {lark.pattern(each)}" for each in (pairs.first, pairs.next))
        # The lexer could not tell one form's number from the same key as another form's free text.
        named = sorted(self._parameters.keys)
        other_key = f"BARE_KEY & ~{any_of(map(literal, named))}" if named else "BARE_KEY"
        return self._members(branch, literal, other_key, pair, first, lark.rule(separator)) + f" {lark.space}"

    def _argument(self, pairs: PairFormat, name: str | None, branches: list[Branch]) -> str:
        """Returns the expression for the value of one pair, with the marker that ends it."""
        strings = [each for each in branches if each.type == "string"]
        if not pairs.value_end:
            value = any_of(map(self._literal, branches))
            return (
                f"SPACE? {value}"
                if strings or self._notation.delimiter
                else f'SPACE? ({value} | "\\"" {value} "\\"")'
            )
        lark, end = self._lark, _with_key(pairs.value_end, name)
        padding = f"{literal(pairs.padding)}?" if pairs.padding else ""
        if any(not string_constraints(each) for each in strings):
            return lark.until("TEXT", end)  # any other value is such text too
        others = [each for each in branches if each.type != "string"]
        alternatives = []
        if others:
            space = padding if strings else "SPACE?"  # with more, the value would be read as a string
            alternatives.append(f"{space} {any_of(map(self._literal, others))} {space} {lark.pattern(end)}")
        if strings:
            # The lexer could not return from a string such as `normal` to `null`, so it reads both here.
            texts = [self._raw_text(each, end, pairs.padding) for each in strings]
            texts += (self._literal(each) for each in others if each.type in ("null", "boolean"))
            alternatives.append(lark.until(lark.terminal(f"{padding} {any_of(texts)} {padding}"), end))
        return any_of(alternatives)

    def _raw_text(self, branch: Branch, end: str, padding: str = "") -> str:
        """Returns a terminal for a string that has neither its end marker nor padding at its ends."""
        constraints = string_constraints(branch) or ["TEXT"]
        if not MARK.search(trigger := split_trigger(end)[0]):
            constraints.append(f"~(TEXT {self._lark.pattern(trigger)} TEXT)")
        if padding:
            constraints.append(f"~({literal(padding)} TEXT | TEXT {literal(padding)})")
        return self._lark.terminal(" & ".join(constraints))

    def _value(self, schemas: Sequence[Schema | bool]) -> str | None:
        """Returns the rule for a value that satisfies all the schemas, or None if there is no such value."""
        key = frozenset(id(schema) for schema in schemas if schema not in (True, {}))
        if key not in self._rules:
            if not (branches := self._parameters.branches(schemas)):
                return None
            self._rules[key] = self._lark.new_name()
            self._undefined.append((self._rules[key], branches))
        return self._rules[key]

    def _literal(self, branch: Branch) -> str:
        if self._keyword_for_json(branch):
            is_typed = not self._parameters.has_unresolved_reference(branch)
            return self._json({"allOf": branch.parts} | ({"type": branch.type} if is_typed else {}))
        if branch.type in ("null", "boolean"):
            values = branch.values() or ([None] if branch.type == "null" else [True, False])
            spellings = (json.dumps, repr) if self._notation.is_python else (json.dumps,)
            return any_of(literal(spell(value)) for value in values for spell in spellings)
        if branch.type == "array":
            return self._array(branch)
        if branch.type == "object":
            return self._object(branch)
        parts = [{key: part[key] for key in part if key in _SCALAR_KEYWORDS} for part in branch.parts]
        as_json = {"type": branch.type} | ({"allOf": [*filter(None, parts)]} if any(parts) else {})
        return self._string(branch, as_json) if branch.type == "string" else self._json(as_json)

    def _string(self, branch: Branch, as_json: Schema) -> str:
        lark, delimiter, is_free = self._lark, self._notation.delimiter, "allOf" not in as_json
        if delimiter:
            text = "TEXT" if is_free else self._raw_text(branch, delimiter)
            return lark.rule(f"{lark.pattern(delimiter)} {lark.until(text, delimiter)}")
        if not self._notation.is_python:
            return self._json(as_json)
        if is_free:
            return any_of(
                lark.terminal(f"/(?u:{q}([^{q}\\\\]|{_ESCAPE}|{_PAIRED_ESCAPES})*{q})/") for q in "\"'"
            )
        text = lark.terminal(" & ".join([*string_constraints(branch), r"/(?u:[^'\\]*)/"]))
        return any_of([self._json(as_json), lark.terminal(f'"\'" {text} "\'"')])

    def _array(self, branch: Branch) -> str:
        item = self._value(branch.keywords("items"))
        least = int(max(branch.keywords("minItems"), default=0))
        most = 0 if item is None else min(branch.keywords("maxItems"), default=None)
        if most == 0:
            return '"[" "]"'
        more = f'("," " "? {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return self._lark.rule(f'"[" ({item} {"" if most == 1 else more}){"" if least else "?"} "]"')

    def _object(self, branch: Branch) -> str:
        lark, notation = self._lark, self._notation

        def member(key: str, name: str | None, schemas: list[Schema | bool]) -> str:
            return f'{key} ":" " "? {self._value(schemas)}'

        def spell(name: str) -> str:
            spellings = [literal(name), *([repr(name)] if notation.is_python and name.isprintable() else [])]
            return any_of(map(literal, [name] if notation.delimiter and ":" not in name else spellings))

        quotes = "\"'" if notation.is_python else '"'
        other_key = any_of(rf'/(?u:{q}([^{q}\\\x00-\x1F]|\\[\\"bfnrt])*{q})/' for q in quotes)
        if notation.delimiter:
            other_key = '(BARE_KEY (" " BARE_KEY)*)'
        members = self._members(branch, spell, other_key, member, "", lark.rule('"," " "?'))
        return lark.rule(f'"{{" {members} "}}"')

    def _members(
        self,
        branch: Branch,
        spell: Callable[[str], str],
        other_key: str,
        member: _Member,
        first: str,
        separator: str,
    ) -> str:
        """Returns the expression for an object's members, each of which comes at most once, in any order."""
        lark, branches, names = self._lark, self._parameters.branches, branch.property_names()
        allowed = [name for name in names if branches(branch.property_schemas(name))]
        required = min(
            len({name for each in branch.keywords("required") for name in each}), _MAX_TRACKED_KEYS
        )
        members = [member(spell(name), name, branch.property_schemas(name)) for name in allowed]
        others = members[_MAX_TRACKED_KEYS:]
        if branches(schemas := branch.property_schemas(None)):
            key = lark.terminal(f"{other_key} & ~{any_of(map(spell, names))}" if names else other_key)
            others.append(member(key, None, schemas))
        untracked = lark.rule(f"({separator} {any_of(others)})*") if others else ""
        # The parameter has a bit for each member that has been written.
        next_member, rest = lark.new_name(), lark.new_name()
        choices = [
            f"{lark.rule(each)} {untracked} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, each in enumerate(members[:_MAX_TRACKED_KEYS])
        ]
        starts = [f"{next_member}::0x0"] if choices else []
        if choices:
            lark.define(f"{next_member}::_", " | ".join(choices))
            end = f'"" %if is_ones([0:{required}])' if required else '""'
            lark.define(
                f"{rest}::_",
                f"{end} | {separator} {next_member}::_ %if ne([0:{len(choices)}], {2 ** len(choices) - 1})",
            )
        if others:
            starts.append(f"{any_of(others)} {untracked} {f'{rest}::0x0' if choices else ''}")
        if not starts:
            return '""'
        return f"({first} {lark.rule(' | '.join(starts))}){'' if required else '?'}"

    def _keyword_for_json(self, branch: Branch) -> str | None:
        """Names what only `%json` can enforce in the branch, if anything."""
        if self._parameters.has_unresolved_reference(branch):
            return "a `$ref` to an anchor"
        keywords: Iterable[str] = ()
        if branch.type == "array":
            if any(isinstance(items, list) for items in branch.keywords("items")):
                return "a list of `items`"
            keywords = ("enum", "const", "prefixItems")
        elif branch.type == "object":
            if len(branch.property_names()) > _MAX_TRACKED_KEYS:
                return f"over {_MAX_TRACKED_KEYS} `properties`"
            keywords = ("enum", "const", *_COUNTING_KEYWORDS)
        return next((f"`{keyword}`" for keyword in keywords if branch.keywords(keyword)), None)

    def _json(self, schema: dict[str, Any]) -> str:
        root = self._parameters.root
        if '"$ref"' in json.dumps(schema):
            schema = json.loads(
                _LOCAL_REFERENCE.sub("/$defs/root", json.dumps({**schema, "$defs": {"root": root}}))
            )
        return self._lark.rule(f"%json {json.dumps(schema | {'x-guidance': root['x-guidance']})}")


def is_valid_argument(parameters: Parameters, key: str, json_text: str) -> bool:
    """Returns whether the value satisfies the argument's schema."""
    lark = LarkBuilder(SpecialTokens("{}", ()))
    source = lark.source(ArgumentGrammar(lark, parameters).finish(parameters.argument_branches(key)))
    matcher = LLMatcher(byte_vocabulary(), source, log_level=0, limits=PARSER_LIMITS)
    return matcher.consume_tokens(list(json_text.encode())) and matcher.is_accepting()


def _with_key(pattern: str, name: str | None) -> str:
    return pattern if name is None else pattern.replace(KEY, name)
