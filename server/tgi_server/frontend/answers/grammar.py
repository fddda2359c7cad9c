"""The grammar of an answer that has tools, a thinking budget, or a format that binds only its text."""

from collections.abc import Iterable, Sequence

from tgi_server.frontend.answers.formats import ReasoningFormat
from tgi_server.frontend.answers.lark import LarkBuilder, any_of, split_trigger
from tgi_server.frontend.answers.syntax import AnswerSyntax, Section
from tgi_server.frontend.tool_calls.argument_grammar import ArgumentGrammar
from tgi_server.protocol.grammar import THINKING_ENDED, THINKING_STARTED

# The name under which the grammar refers to the request's own.
TEXT_GRAMMAR = "text"


def answer_grammar(syntax: AnswerSyntax) -> str:
    """Returns the grammar in llguidance's Lark."""
    return _AnswerGrammar(syntax).source()


class _AnswerGrammar:
    """Each method returns the Lark expression for one part of the answer."""

    def __init__(self, syntax: AnswerSyntax) -> None:
        self._syntax = syntax
        self._format = answer = syntax.format
        self._lark = lark = LarkBuilder(
            syntax.tokens, is_exact=syntax.tool_set is not None and not answer.has_native_calls
        )
        self._arguments = {
            name: ArgumentGrammar(lark, parameters).arguments(answer.calls.pairs)
            for name, parameters in syntax.parameters.items()
        }
        self._must_call = syntax.tool_set is not None and syntax.tool_set.required
        self._is_text_free = not (self._must_call or syntax.has_grammar)

    def source(self) -> str:
        reasoning, section = self._format.reasoning, self._syntax.section
        if reasoning is None or not self._syntax.may_think:
            return self._lark.source(self._answer(is_in_text=section is Section.TEXT))
        if section is Section.THINKING:
            return self._lark.source(self._rest_of_thinking(reasoning))
        with_thinking = f"{self._start_of_thinking(reasoning)} {self._rest_of_thinking(reasoning)}"
        return self._lark.source(f"{with_thinking} | {self._answer(unless_first=reasoning.start)}")

    def _start_of_thinking(self, reasoning: ReasoningFormat) -> str:
        lark = self._lark
        start = f"SPACE? {lark.pattern(reasoning.start)}"
        if self._is_text_free and not (self._format.content_start and self._arguments):
            # Free text could begin here too, and would take in a marker that is no token.
            start = lark.until(lark.terminal("SPACE?"), reasoning.start)
        return lark.rule(start, f'capture="{THINKING_STARTED}"')

    def _rest_of_thinking(self, reasoning: ReasoningFormat) -> str:
        end = self._lark.until("BYTES", reasoning.end, capture=THINKING_ENDED)
        endings = [rf"{end} /\n{{1,4}}/? {self._answer()}"]
        if self._is_text_free:  # nothing has to follow, so the answer may end while the model thinks
            endings.append("BYTES")
        return f"{self._prose([reasoning.end])} {any_of(endings)}"

    def _answer(self, *, is_in_text: bool = False, unless_first: str = "") -> str:
        """All that follows the thinking."""
        lark, answer = self._lark, self._format
        if self._must_call:
            return self._only_calls()
        if self._syntax.has_grammar:
            start = self._content_start() if answer.content_start and not is_in_text else ""
            text = f"{start} @{TEXT_GRAMMAR} ({lark.pattern(answer.content_end)})?"
            return any_of([text, self._only_calls()]) if self._arguments else text
        if not self._arguments:
            return f"{self._prose([], unless_first)} BYTES"
        return self._sections(is_in_text) if answer.content_start else self._text_and_calls(unless_first)

    def _text_and_calls(self, unless_first: str) -> str:
        """Free text, in which a call may begin anywhere."""
        lark, answer, headers = self._lark, self._format, self._format.calls.first_headers
        first_call = any_of(
            f"{lark.until('BYTES', header, name)} {lark.pattern(header[len(header.rstrip()) :])} {arguments}"
            for header in headers
            for name, arguments in self._arguments.items()
        )
        endings = ["BYTES"]
        if split_trigger(answer.content_end)[0] in (split_trigger(header)[0] for header in headers):
            endings.append(lark.until("BYTES", answer.content_end))
        prose = self._prose(headers, unless_first)
        if not self._syntax.has_text_after_calls:
            return f"{prose} {any_of([*endings, f'{first_call} {self._after_first_call()}'])}"
        # Without a closing, each call begins as the first one does.
        closing = f"{self._later_calls()} {lark.space} {lark.pattern(answer.calls.closing)}"
        footer = lark.pattern(answer.calls.footer)
        calls = f"{footer} {closing if answer.calls.closing.strip() else ''}"
        first_call = lark.rule(first_call)
        endings.append(
            f"{first_call} {self._after_first_call()}" if answer.calls.closing.strip() else "BYTES"
        )
        return f"{prose} ({first_call} {calls} {self._prose(headers)})* {any_of(endings)}"

    def _sections(self, is_in_text: bool) -> str:
        """Text that has a header, and that calls or more such text may follow."""
        lark, answer = self._lark, self._format
        section = lark.new_name()
        gaps = [answer.content_gap] if answer.content_gap.strip() else []
        ends = [answer.content_end] if answer.content_end else []
        endings = [f"{lark.until('BYTES', gap)} {section}" for gap in gaps]
        endings += ["BYTES", *(lark.until("BYTES", end) for end in ends)]
        text = lark.rule(f"{self._prose(gaps + ends)} {any_of(endings)}")
        lark.define(section, any_of([f"{self._content_start()} {text}", self._only_calls()]))
        return text if is_in_text else section

    def _content_start(self) -> str:
        return f"SPACE? {self._lark.pattern(self._format.content_start)}"

    def _prose(self, markers: Sequence[str], unless_first: str = "") -> str:
        """Free text up to its last special token. It has no token that begins one of the markers.

        The text does not begin with the marker `unless_first` either.
        """
        lark = self._lark
        if (token := lark.other_tokens(markers)) is None:
            return ""
        later = f"(BYTES {token})*"
        if not unless_first:
            return later
        not_blank = lark.terminal(r"SPACE? /(?-u:[\x21-\xFE])/ BYTES")
        firsts = [f"{not_blank} {token}"]
        if (first_token := lark.other_tokens([*markers, unless_first])) is not None:
            firsts.append(f"BYTES {first_token}")
        return f"({any_of(firsts)} {later})?"

    def _only_calls(self) -> str:
        return f"{self._lark.space} {self._call(self._format.calls.first_headers)} {self._after_first_call()}"

    def _call(self, headers: Iterable[str]) -> str:
        calls = (
            f"{self._lark.pattern(header, name)} {arguments}"
            for header in headers
            for name, arguments in self._arguments.items()
        )
        return self._lark.rule(any_of(calls))

    def _later_calls(self) -> str:
        lark, calls, tools = self._lark, self._format.calls, self._syntax.tool_set
        if not (tools and tools.parallel and calls.later_headers):
            return ""
        return f"({lark.space} {self._call(calls.later_headers)} {lark.pattern(calls.footer)})*"

    def _after_first_call(self) -> str:
        """All that follows the first call's arguments, if no text does. It may end after any whole call."""
        lark, answer = self._lark, self._format
        ends = (
            f"({lark.space} {lark.pattern(each)})?" for each in (answer.calls.closing, answer.content_end)
        )
        return lark.rule(
            f"{lark.pattern(answer.calls.footer)} {self._later_calls()} {' '.join(ends)} {lark.space}"
        )
