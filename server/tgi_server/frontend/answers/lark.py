"""Builds a grammar in llguidance's Lark from patterns.

llguidance's lexer is greedy and never backtracks. So each piece of a pattern is a lexeme of its own, and
free text is one lexeme together with the start of the marker that ends it.
"""

import json
import re
from collections.abc import Collection, Iterable
from itertools import groupby

from tgi_server.frontend.answers import patterns
from tgi_server.frontend.answers.patterns import CALL_ID, CLOSE, INDEX, KEY, NAME, OPEN, OR, TAG, pieces
from tgi_server.frontend.answers.special_tokens import MARK, SpecialTokens
from tgi_server.protocol.errors import ValidationError

# This is several times the size of 128 tools with 30 parameters each.
MAX_LARK_CHARACTERS = 4_000_000

_TERMINALS = (
    f"SPACE: /{patterns.SPACE_REGEX}/",
    r"BYTES: /(?-u:[\x00-\xFE])*/",  # 0xFF is llguidance's marker for a special token
    r"TEXT: /(?su:.*)/",
    r"BARE_KEY: /(?u:[\w.$@-]+)/",
)
_LARK_BY_PLACEHOLDER = {
    OPEN: '( ""',
    OR: '| ""',
    CLOSE: ")",
    KEY: "BARE_KEY",
    CALL_ID: f"/{patterns.CALL_ID_REGEX}/",
    INDEX: f"/{patterns.INDEX_REGEX}/",
    f'"{CALL_ID}"': f'/"{patterns.CALL_ID_REGEX}"/',
    f'"{INDEX}"': f'/"{patterns.INDEX_REGEX}"/',
}


class LarkBuilder:
    """Collects the rules of one grammar. Equal rules share a name.

    A model knows best how to write its own format. One that has to be taught a format gets an `is_exact`
    grammar, which leaves it no choice of whitespace, and spells each fixed text in the usual tokens.
    """

    def __init__(self, tokens: SpecialTokens, *, is_exact: bool = False) -> None:
        self.tokens = tokens
        self.space = "" if is_exact else "SPACE?"  # where two patterns meet
        self._is_exact = is_exact
        options = {"allow_invalid_utf8": True, "no_forcing": not is_exact}
        self._lines = [f"%llguidance {json.dumps(options)}", *_TERMINALS]
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = self._characters = 0

    def source(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._characters += len(body)
        if self._characters > MAX_LARK_CHARACTERS:
            raise ValidationError(
                f"`tools` makes a grammar of over {MAX_LARK_CHARACTERS} characters: send fewer tools, or "
                "simpler parameters"
            )

    def rule(self, body: str, attributes: str = "", *, prefix: str = "rule") -> str:
        if (key := (body, attributes, prefix)) not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + (f"[{attributes}]" if attributes else ""), body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, prefix="TERMINAL")

    def pattern(self, pattern: str, name: str = "") -> str:
        """Returns an expression for the pattern. `name` replaces its placeholder for a tool's name."""
        parts = []
        for piece, is_optional in patterns.spaced_pieces(pattern):
            if piece.isspace() and not self._is_exact:
                space = (
                    "SPACE" if re.fullmatch(patterns.SPACE_REGEX, piece) else f"(SPACE | {literal(piece)})"
                )
                parts.append(f"{space}?" if is_optional else space)
            elif MARK.fullmatch(piece):
                parts.append(f"<[{self.tokens.id_by_mark[piece]}]>")
            else:
                parts.append(_LARK_BY_PLACEHOLDER.get(piece) or literal(piece.replace(NAME, name)))
        return " ".join(parts) or '""'

    def until(self, text: str, marker: str, name: str = "", capture: str = "") -> str:
        """Returns an expression for the terminal `text` and the marker, of which the first one ends it."""
        trigger, rest = split_trigger(marker)
        attributes = [f"capture={literal(capture)}"] if capture else []
        if MARK.fullmatch(trigger[-1]):
            start = self.terminal(f"{text} {self.pattern(trigger[:-1], name)}") if trigger[:-1] else text
            body = f"{start} {self.pattern(trigger[-1])}"
        else:
            body, attributes = f"{text} {self.pattern(trigger, name)}", ["lazy", *attributes]
        return f"{self.rule(body, ', '.join(attributes))} {self.pattern(rest, name)}"

    def other_tokens(self, markers: Iterable[str]) -> str | None:
        """Returns an expression for any special token that neither ends the answer nor begins a marker."""
        marks = (split_trigger(marker)[0][-1] for marker in markers)
        excluded = {self.tokens.id_by_mark.get(mark) for mark in marks} | self.tokens.eos_ids
        token_ids = self.tokens.text_by_id.keys() - excluded
        return self.rule(_token_ranges(token_ids)) if token_ids else None


def split_trigger(marker: str) -> tuple[str, str]:
    """Returns the shortest start of a marker that shows that it has begun, and the rest.

    That is its first token or a leading tag. Plain text may hold JSON or a list that starts just like a
    call, so without those the tool's whole name must follow.
    """
    trigger, marker = "", marker.strip()
    for piece in pieces(marker):
        is_after_name = trigger.endswith(NAME)
        trigger += piece
        if MARK.fullmatch(piece) or TAG.fullmatch(trigger) or is_after_name or piece == f'"{NAME}"':
            break
    return trigger, marker[len(trigger) :]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def _token_ranges(token_ids: Collection[int]) -> str:
    runs = groupby(enumerate(sorted(token_ids)), lambda pair: pair[1] - pair[0])
    ranges = ([token_id for _, token_id in run] for _, run in runs)
    return "<[" + ",".join(f"{ids[0]}-{ids[-1]}" for ids in ranges) + "]>"
