"""The syntax of one request's answer, which its grammar and its parser share."""

import re
from collections.abc import Collection
from enum import Enum, auto
from functools import cached_property

from tgi_server.frontend.answers.formats import AnswerFormat
from tgi_server.frontend.answers.lark import split_trigger
from tgi_server.frontend.answers.patterns import END, NAME, Regex, compiled, to_regex
from tgi_server.frontend.answers.special_tokens import SpecialTokens
from tgi_server.frontend.tool_calls.parameters import Parameters
from tgi_server.frontend.tool_calls.tool_set import ToolSet

_NEVER = "(?!)"


class Section(Enum):
    """A place in an answer."""

    START = auto()  # thinking, text or calls may come
    THINKING = auto()
    AFTER_THINKING = auto()  # text or calls may come
    TEXT = auto()
    CALLS = auto()


class AnswerSyntax:
    """A model's format, together with a request's tools and the section in which its prompt ends."""

    def __init__(
        self,
        answer_format: AnswerFormat,
        tokens: SpecialTokens,
        tool_set: ToolSet | None = None,
        section: Section = Section.START,
        *,
        has_grammar: bool = False,
        thinking_budget: int | None = None,
        earlier_call_ids: Collection[str] = (),
    ) -> None:
        self.format = answer_format
        self.tokens = tokens
        self.tool_set = tool_set
        self.section = section
        self.has_grammar = has_grammar  # the text follows a grammar of the request's own
        self.may_think = answer_format.reasoning is not None and section in (Section.START, Section.THINKING)
        self.thinking_budget = thinking_budget if self.may_think else None
        self.earlier_call_ids = earlier_call_ids

    @property
    def is_constrained(self) -> bool:
        return self.has_grammar or self.tool_set is not None or self.thinking_budget is not None

    @property
    def has_text_after_calls(self) -> bool:
        """Whether text may follow the calls. A model that is taught its format would invent results."""
        answer, tools = self.format, self.tool_set
        is_free = tools is not None and tools.parallel and not (tools.required or self.has_grammar)
        return is_free and answer.has_native_calls and not answer.content_start and answer.calls.is_delimited

    @property
    def field(self) -> str:
        """The request's field that error messages about the answer's grammar name."""
        return (
            "tools" if self.tool_set else "response_format" if self.has_grammar else "thinking_token_budget"
        )

    @cached_property
    def parameters(self) -> dict[str, Parameters]:
        """The checked schema of each tool that may be called. It is slow, and the grammar reads it first."""
        tools = self.tool_set
        if tools is None:
            return {}
        return {name: Parameters(name, each, name in tools.strict) for name, each in tools.schemas.items()}

    @cached_property
    def next_section(self) -> Regex:
        """Matches the marker that begins a section, in the group `thinking`, `text` or `call`."""
        reasoning, content_start = self.format.reasoning, self.format.content_start
        thinking = to_regex(reasoning.start) if reasoning else _NEVER
        text = to_regex(content_start) or _NEVER
        return compiled(rf"\s*(?:(?P<thinking>{thinking})|(?P<text>{text})|{self._first_call})")

    @cached_property
    def text_end(self) -> Regex:
        """Matches what ends the text: a call, the gap before another section, or the text's own closing."""
        answer = self.format
        endings = [rf"{to_regex(answer.content_end)}\s*{END}"] if answer.content_end else []
        if answer.content_start:
            endings.append(to_regex(answer.content_gap) or _NEVER)
        elif self.tool_set is not None and not self.has_grammar:
            endings.append(f"(?:{re.escape(answer.content_gap)})?(?:{self._first_call})")
        return compiled("|".join(endings) or _NEVER)

    @cached_property
    def later_call(self) -> Regex:
        return compiled(rf"\s*(?:{self._headers(self.format.calls.later_headers)})")

    @cached_property
    def _first_call(self) -> str:
        """The expression for the first header, or for one that the length limit has cut off."""
        if self.tool_set is None:
            return _NEVER
        headers = self.format.calls.first_headers
        triggers = "|".join(self._with_names(split_trigger(header)[0]) for header in headers)
        # The whole headers of a format with sections begin with the markers of other sections too.
        call = f"(?P<call>{(whole := self._headers(headers))})"
        if self.format.content_start or self.has_grammar:
            return call
        return f"{call}|(?:{triggers})(?:(?!{whole}).)*{END}"

    def _headers(self, headers: Collection[str]) -> str:
        # One tool's name may begin another's.
        ends = (rf"(?=[^\w.:/{END}-])" if header.strip().endswith(NAME) else "" for header in headers)
        return (
            "|".join(self._with_names(each) + end for each, end in zip(headers, ends, strict=True)) or _NEVER
        )

    def _with_names(self, pattern: str) -> str:
        assert self.tool_set is not None
        names = "|".join(map(re.escape, sorted(self.tool_set.schemas, key=len, reverse=True)))
        return to_regex(pattern).replace(NAME, f"(?P<name>{names})")
