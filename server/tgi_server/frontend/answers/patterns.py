"""Patterns, in which formats are written. The grammar and the parser are both made from them.

A pattern is marked text with placeholders and groups of alternatives. A model may write other short
whitespace in place of the pattern's, or none unless it separates two words.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

import regex

NAME = "\udff0"  # of a tool
KEY = "\udff1"  # of an argument
CALL_ID = "\udff2"
INDEX = "\udff3"  # of a call
OPEN, OR, CLOSE = "\udff4", "\udff5", "\udff6"
END = "\udfff"  # follows the last token of an answer

SPACE_REGEX = r"[ \n]{1,2}"  # short, or a confused model spends its tokens on blanks
CALL_ID_REGEX = r"[A-Za-z0-9_-]{1,40}"
INDEX_REGEX = "[0-9]{1,4}"

TAG = re.compile(r"<[^<>\s\ud800-\udfff]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf'{TAG.pattern}|</|"[\w{NAME}{CALL_ID}{INDEX}]+"|\w+|\s+|.', re.DOTALL)
_WORD = re.compile(rf"[\w{NAME}{KEY}]+")
_GROUP = re.compile(f"{OPEN}([^{OR}{CLOSE}]*)[^{CLOSE}]*{CLOSE}")
_REGEX_BY_PLACEHOLDER = {OPEN: "(?:", OR: "|", CLOSE: ")", INDEX: INDEX_REGEX}
_REGEX_BY_PLACEHOLDER[CALL_ID] = f"(?P<id>{CALL_ID_REGEX})"

Regex = regex.Pattern[str]
Match = regex.Match[str]


def either(*patterns: str) -> str:
    return OPEN + OR.join(patterns) + CLOSE


def optional(pattern: str) -> str:
    return either("", pattern)


def example(pattern: str) -> str:
    """Returns the pattern with the first alternative of each group."""
    return _GROUP.sub(r"\1", pattern)


def pieces(pattern: str) -> list[str]:
    """Splits a pattern into tags, quoted words, words, runs of whitespace and single characters."""
    return _PIECE.findall(pattern)


def spaced_pieces(pattern: str) -> Iterator[tuple[str, bool]]:
    """Yields each piece, and whether it is whitespace that may be left out."""
    split = ["", *pieces(pattern), ""]
    for before, piece, after in zip(split, split[1:], split[2:], strict=False):
        yield piece, piece.isspace() and not (_WORD.fullmatch(before) and _WORD.fullmatch(after))


def common_prefix(first: str, *others: str) -> str:
    """Returns the longest common prefix that ends between two pieces."""
    prefix = ""
    for group in zip(*map(pieces, (first, *others)), strict=False):
        if len(set(group)) > 1:
            break
        prefix += group[0]
    return prefix


@lru_cache(maxsize=1024)
def to_regex(pattern: str) -> str:
    """Returns a regular expression for the pattern, with `NAME` and `KEY` still to be replaced."""
    return "".join(
        f"(?:{re.escape(piece)}|{SPACE_REGEX}){'?' if is_optional else ''}"
        if piece.isspace()
        else "".join(_REGEX_BY_PLACEHOLDER.get(each) or re.escape(each) for each in piece)
        for piece, is_optional in spaced_pieces(pattern.strip())
    )


@lru_cache(maxsize=1024)
def compiled(expression: str) -> Regex:
    """Compiles with the regex library, which can tell a match that more text may complete."""
    return regex.compile(expression, regex.DOTALL, cache_pattern=False)


def after_space(pattern: str) -> Regex:
    """Compiles a pattern together with any whitespace before it."""
    return compiled(rf"\s*{to_regex(pattern)}" if pattern.strip() else "")
