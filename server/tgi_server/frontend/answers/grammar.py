"""The grammar of an answer that has tools, a thinking budget, or a format that binds only its text."""

from collections.abc import Iterable, Sequence

from tgi_server.frontend.answers.lark import LarkBuilder, any_of
from tgi_server.frontend.answers.syntax import AnswerSyntax, Section
from tgi_server.frontend.tool_calls.argument_grammar import ArgumentGrammar
from tgi_server.protocol.grammar import THINKING_ENDED, THINKING_STARTED

# The name under which the grammar refers to the request's own.
TEXT_GRAMMAR = "text"


def answer_grammar(syntax: AnswerSyntax) -> str:
    """Returns the grammar in llguidance's Lark."""
    return _AnswerGrammar(syntax).source()


class _AnswerGrammar:
    def __init__(self, syntax: AnswerSyntax) -> None:
        self._syntax = syntax
        self._format = syntax.format
        self._lark = lark = LarkBuilder(
            syntax.tokens, is_exact=bool(syntax.tool_set and not syntax.format.has_native_calls)
        )
        self._arguments = {
            name: ArgumentGrammar(lark, parameters).arguments(syntax.format.calls.pairs)
            for name, parameters in syntax.parameters.items()
        }
        self._must_call = syntax.tool_set is not None and syntax.tool_set.required
        self._is_text_free = not (self._must_call or syntax.has_grammar)
        self._ending = f"({lark.space} {lark.pattern(self._format.content_end)})?"
        self._after_first_call = self._later_calls()

    def source(self) -> str:
        lark, reasoning, section = self._lark, self._format.reasoning, self._syntax.section
        if reasoning is None or not self._syntax.may_think:
            return lark.source(self._answer(is_in_text=section is Section.TEXT))
        gap = "SPACE?" if self._must_call else r"/\n{1,8}/?"
        ending = f"{lark.until('BYTES', reasoning.end, capture=THINKING_ENDED)} {gap} {self._answer()}"
        # Unless something else must follow, the answer may also end while the model thinks.
        endings = [ending, "BYTES"] if self._is_text_free else [ending]
        thinking = f"{self._prose([reasoning.end])} {any_of(endings)}"
        if section is Section.THINKING:
            return lark.source(thinking)
        if self._is_text_free and not (self._format.content_start and self._arguments):
            start = lark.until(lark.terminal("SPACE?"), reasoning.start)
        else:
            start = f"SPACE? {lark.pattern(reasoning.start)}"
        start = lark.rule(start, f'capture="{THINKING_STARTED}"')
        return lark.source(f"{start} {thinking} | {self._answer(unless_first=reasoning.start)}")

    def _answer(self, *, is_in_text: bool = False, unless_first: str = "") -> str:
        """Returns the expression for all that follows the thinking."""
        lark, answer = self._lark, self._format
        if self._is_text_free and not self._arguments:
            return f"{self._prose([], unless_first)} BYTES"
        calls = (
            [f"{lark.space} {self._calls(answer.calls.first_headers)} {self._after_first_call}"]
            if self._arguments
            else []
        )
        if self._must_call:
            return calls[0]
        start = (
            f"SPACE? {lark.pattern(answer.content_start)}" if answer.content_start and not is_in_text else ""
        )
        if self._syntax.has_grammar:
            ending = f"({lark.pattern(answer.content_end)})?"
            return any_of([f"{start} @{TEXT_GRAMMAR} {ending}", *calls])
        if not answer.content_start:
            headers = answer.calls.first_headers
            first_call = any_of(
                f"{self._after_text(header, name)} {arguments}"
                for header in headers
                for name, arguments in self._arguments.items()
            )
            return f"{self._prose(headers, unless_first)} (BYTES | {first_call} {self._after_first_call})"
        # The text is a section with a header, which calls or another such section may follow.
        section = lark.new_name()
        gaps = [answer.content_gap] if answer.content_gap.strip() else []
        ends = [answer.content_end] if answer.content_end else []
        endings = [f"{lark.until('BYTES', gap)} {section}" for gap in gaps]
        endings += ["BYTES", *(lark.until("BYTES", end) for end in ends)]
        text = lark.rule(f"{self._prose(gaps + ends)} {any_of(endings)}")
        lark.define(section, any_of([f"SPACE? {lark.pattern(answer.content_start)} {text}", *calls]))
        return text if is_in_text else section

    def _prose(self, markers: Sequence[str], unless_first: str = "") -> str:
        """Returns the expression for free text up to its last special token, which begins no marker.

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

    def _after_text(self, header: str, name: str) -> str:
        trailing_space = header[len(header.rstrip()) :]
        return f"{self._lark.until('BYTES', header, name)} {self._lark.pattern(trailing_space)}"

    def _calls(self, headers: Iterable[str]) -> str:
        return any_of(
            f"{self._lark.pattern(header, name)} {arguments}"
            for header in headers
            for name, arguments in self._arguments.items()
        )

    def _later_calls(self) -> str:
        """Returns the expression for all that follows the arguments of the first call."""
        lark, calls, tools = self._lark, self._format.calls, self._syntax.tool_set
        if tools is None:
            return ""
        footer = lark.rule(lark.pattern(calls.footer))
        later = (
            f"({lark.space} {self._calls(calls.later_headers)} {footer})*"
            if tools.parallel and calls.later_headers
            else ""
        )
        return lark.rule(f"{footer} {later} ({lark.space} {lark.pattern(calls.closing)})? {self._ending}")
