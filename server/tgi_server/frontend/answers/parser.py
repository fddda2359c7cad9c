"""Splits an answer into its thinking, its text and its tool calls, token by token."""

import re
import secrets
import string
from collections.abc import Sequence

from msgspec import Struct

from tgi_server.frontend.answers.patterns import END, INDEX, NAME, Match, after_space, compiled, to_regex
from tgi_server.frontend.answers.stream import Reading, TextStream
from tgi_server.frontend.answers.syntax import AnswerSyntax, Section
from tgi_server.frontend.tool_calls.parser import Call, CallDelta, read_arguments

# Mistral's templates refuse a history whose ids have any other form.
_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
PORTABLE_CALL_ID = re.compile(f"[{_ID_CHARACTERS}]{{{_ID_LENGTH}}}")

_ONLY_SPACE = compiled(rf"\s*{END}")
_NOTHING = compiled("(?!)")
_LINE_BREAKS = compiled(r"\n*(?=[^\n])")
# As in the grammar, a marker cannot span another token or lie in its text. This character stands for one.
_OTHER_TOKEN = "\udffe"


class ParsedDelta(Struct, gc=False):
    """What one token settles."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[CallDelta] = ()


class AnswerParser:
    """The parser of one answer. It validates nothing, since the grammar keeps the calls well formed."""

    def __init__(self, syntax: AnswerSyntax) -> None:
        self.calls: list[Call] = []
        self.section = syntax.section
        self.reasoning_tokens = 0  # without the markers
        self._syntax = syntax
        self._tokens = syntax.tokens
        self._stream = TextStream()
        self._delta = ParsedDelta()
        self._other_tokens: list[str] = []  # the text of each `_OTHER_TOKEN` in the stream
        self._unsettled_tokens = 0  # those that may be thinking, or the marker that ends it
        self._reader = self._read()

    def is_special(self, token_id: int) -> bool:
        return token_id in self._tokens.text_by_id

    def push(self, token_id: int, text: str, before: str = "", *, is_last: bool) -> ParsedDelta:
        """Takes a token, the text that it decodes to, and any text that is settled before a special token."""
        if token_id in self._tokens.eos_ids and is_last and self.is_special(token_id):
            text = ""
        elif token_id in self._tokens.mark_by_id:
            text = self._tokens.mark_by_id[token_id]
        elif self.is_special(token_id):
            self._other_tokens.append(text)
            text = _OTHER_TOKEN
        was_thinking = self.section is Section.THINKING
        delta = self.push_text(before + text, is_last=is_last)
        self._unsettled_tokens += was_thinking and token_id not in self._tokens.eos_ids
        if delta.reasoning:
            self.reasoning_tokens += self._unsettled_tokens
            self._unsettled_tokens = 0
        elif self.section is not Section.THINKING:
            self._unsettled_tokens = 0
        return delta

    def push_text(self, marked: str, *, is_last: bool = False) -> ParsedDelta:
        self._delta = delta = ParsedDelta()
        self._stream.text += marked + END if is_last else marked
        next(self._reader)
        if is_last:
            self._reader.close()  # it refers to this parser, which could otherwise not be freed at once
        return delta

    def _read(self) -> Reading[None]:
        syntax, stream = self._syntax, self._stream
        while True:
            if self.section is Section.THINKING:
                yield from self._read_thinking()
            elif self.section is Section.TEXT:
                yield from self._begin((yield from stream.read_until(syntax.text_end, self._add_content)))
            elif match := (yield from stream.match(syntax.next_section)):
                yield from self._begin(match)
            else:
                self.section = Section.TEXT

    def _begin(self, marker: Match) -> Reading[None]:
        """Goes on to the section that a marker begins."""
        groups = marker.groupdict()
        if groups.get("call"):
            yield from self._read_calls(marker)
        if groups.get("thinking"):
            self.section = Section.THINKING
        else:
            self.section = Section.TEXT if groups.get("text") else Section.START

    def _read_thinking(self) -> Reading[None]:
        reasoning = self._syntax.format.reasoning
        assert reasoning is not None
        # A model may repeat the marker with which its prompt ends.
        yield from self._stream.match(after_space(reasoning.start))
        yield from self._stream.match(_LINE_BREAKS)
        yield from self._stream.read_until(
            compiled(rf"\n{{0,2}}{to_regex(reasoning.end)}"), self._add_reasoning
        )
        self.section = Section.AFTER_THINKING
        yield from self._stream.match(_LINE_BREAKS)

    def _read_calls(self, header: Match | None) -> Reading[None]:
        """Reads the calls. It returns only if text or further calls follow them."""
        self.section, syntax, stream = Section.CALLS, self._syntax, self._stream
        calls, is_whole = syntax.format.calls, False
        while header is not None:
            name = header["name"]
            self.calls.append(call := Call(self._call_id(name, header.groupdict().get("id")), name))
            self._delta.calls = [*self._delta.calls, CallDelta(len(self.calls) - 1, call, True, "")]
            is_whole = yield from read_arguments(stream, calls, syntax.parameters[name], self._add_arguments)
            header = yield from stream.match(syntax.later_call)
        if is_whole and syntax.has_text_after_calls and (yield from stream.match(after_space(calls.closing))):
            if self._delta.calls:
                yield  # a delta's text comes before its calls, so this text waits for the next one
            if not (yield from stream.match(_ONLY_SPACE)):
                return
        yield from stream.read_until(_NOTHING)

    def _call_id(self, name: str, written: str | None) -> str:
        """Returns an id that is new to the conversation. The model's own keeps its tokens in the cache."""
        taken = {*self._syntax.earlier_call_ids, *(call.id for call in self.calls)}
        if form := self._syntax.format.calls.id_form:
            ids = (
                form.replace(INDEX, str(len(taken) + more)).replace(NAME, name)
                for more in range(len(taken) + 1)
            )
            return next(each for each in ids if each not in taken)
        if written is not None and PORTABLE_CALL_ID.fullmatch(written) and written not in taken:
            return written
        return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))

    def _add_reasoning(self, marked: str) -> None:
        self._delta.reasoning += self._visible(marked)

    def _add_content(self, marked: str) -> None:
        self._delta.content += self._visible(marked)

    def _add_arguments(self, marked: str) -> None:
        text, call, deltas = self._visible(marked), self.calls[-1], list(self._delta.calls)
        call.arguments += text
        earlier = deltas.pop() if deltas and deltas[-1].call is call else CallDelta(0, call, False, "")
        self._delta.calls = [
            *deltas,
            CallDelta(len(self.calls) - 1, call, earlier.is_first, earlier.arguments + text),
        ]

    def _visible(self, marked: str) -> str:
        if marked.isascii():
            return marked
        text = self._tokens.visible(marked).replace(END, "")
        return re.sub(_OTHER_TOKEN, lambda _: self._other_tokens.pop(0), text)
