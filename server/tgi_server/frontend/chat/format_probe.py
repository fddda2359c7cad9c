"""Finds the format of a model's answers, by rendering sample answers with its chat template.

The result is checked with the real parser, so a format that is misread falls back to one that is not.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tgi_server.frontend.answers import known_formats
from tgi_server.frontend.answers.formats import (
    JSON_TYPES,
    PYTHON,
    AnswerFormat,
    Notation,
    PairFormat,
    ReasoningFormat,
    ToolCallFormat,
    arguments_object,
)
from tgi_server.frontend.answers.parser import AnswerParser
from tgi_server.frontend.answers.patterns import (
    CALL_ID,
    INDEX,
    KEY,
    NAME,
    TAG,
    common_prefix,
    compiled,
    either,
    optional,
    pieces,
    to_regex,
)
from tgi_server.frontend.answers.special_tokens import MARK, SpecialTokens
from tgi_server.frontend.answers.syntax import AnswerSyntax
from tgi_server.frontend.chat.history import HistoryStyle
from tgi_server.frontend.chat.samples import (
    ANSWER,
    CALL_IDS,
    NAMES,
    QUESTION,
    THOUGHT,
    TOOLS,
    SampleRenderer,
    call_message,
)
from tgi_server.frontend.chat.template import Message
from tgi_server.frontend.tool_calls.tool_set import validate_tools

_TEXT = ANSWER["content"]
_KEYS, _VALUE = ("probe_key", "probe_other"), "probe_value"
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{_KEYS[0]}"\s*:\s*"{_VALUE}"\s*\}}')
# A sample of each other type, and an expression for the ways in which templates write it.
_SAMPLES: dict[str, tuple[Any, str]] = {
    "integer": (7531, "7531"),
    "number": (75.31, r"75\.31"),
    "boolean": (False, r"[Ff]alse(?!\")"),
    "null": (None, r"(null|None)(?!\")"),
    "array": ([7531], r"\[7531"),
    "object": ({"z": 7531}, r"\{"),
}
_CHECKED_ARGUMENTS = {"probe_flag": True, _KEYS[0]: "two words", "probe_number": 7531}
_INDEX = re.compile(r"(?<![\w.])[012](?![\w.])")
# The server can assign ids, so the model need not write those that follow a tool's name.
_ID_FIELD = re.compile(rf',\s*"\w+":\s*"{CALL_ID}"|(?<={NAME})(?:{MARK.pattern}|{TAG.pattern}){CALL_ID}')
_REASONING = {"reasoning_content": THOUGHT}
_LAST_MARKER = re.compile(f"(?:{MARK.pattern}(?:think|thought))?(?:{MARK.pattern}|{TAG.pattern})$")
_CLOSING_THOUGHT_TAG = re.compile(r"</[^<>\s]*(?:think|thought|reasoning)[^<>\s]*>|\[/THINK\]")
_CLOSING_THOUGHT_TOKEN = re.compile(r"</(?:\w+:)?think>|\[/THINK\]")


class FormatProbe:
    """Reads a template's renderings of sample answers. All the texts in it are marked."""

    def __init__(self, samples: SampleRenderer, tokens: SpecialTokens, style: HistoryStyle) -> None:
        self._samples = samples
        self._tokens = tokens
        self._style = style
        self._added = {token.content for token in tokens.added_tokens}
        self._prompt = self._render([], add_generation_prompt=True)
        earlier = self._render([ANSWER, {**QUESTION, "content": "probe-next"}])
        self._reasoned = self._render([{**ANSWER, **_REASONING}])
        self._header = common_prefix(self._prompt, *filter(None, (earlier, self._reasoned)))
        self._before_text = self._after_header(earlier).partition(_TEXT)[0].strip()
        self._after_text = self._render([ANSWER]).partition(_TEXT)[2]
        self._reasoning, self._content_start = self._find_reasoning()

    def answer_format(self) -> AnswerFormat:
        content_end = self._tokens.before_eos(self._after_text).strip()
        answer = AnswerFormat(
            calls=known_formats.mark_format(known_formats.FALLBACK_FORMAT, self._tokens),
            reasoning=self._reasoning,
            content_start=self._content_start,
            content_end=content_end if MARK.match(content_end) or TAG.match(content_end) else "",
        )
        if self._style.renders_calls and (found := self._with_calls(answer)) and self._parses_samples(found):
            return known_formats.with_variants(found, self._tokens)
        if (known := known_formats.known_call_format(self._knows)) is None:
            return replace(answer, has_native_calls=False)
        answer = replace(answer, calls=known_formats.mark_format(known, self._tokens))
        return known_formats.with_variants(answer, self._tokens)

    def _knows(self, marker: str) -> bool:
        return marker in self._added or marker in self._samples.template.source

    def _find_reasoning(self) -> tuple[ReasoningFormat | None, str]:
        """Returns the markers of the thinking, and the header of the text if it has one."""
        start, found, rest = self._after_header(self._reasoned).partition(THOUGHT)
        end, has_text, _ = rest.partition(_TEXT)
        with_call = self._after_header(self._render([{**call_message([{}]), **_REASONING}]))
        before_thought, _, before_call = with_call.partition(THOUGHT)
        plain, content_start = self._before_text, None
        if found and has_text:
            if plain and end.strip() != plain and end.rstrip().endswith(plain):
                end, content_start = end.rstrip().removesuffix(plain), plain
            elif (shared := common_prefix(end, before_call)).strip():
                end, content_start = shared, end[len(shared) :].strip()
        elif NAMES[0] in before_call:
            first_pieces = pieces(before_call)
            start, end = before_thought, "".join(first_pieces[: 1 + first_pieces[0].isspace()])
        else:
            start = end = ""
        # The marker may be in the generation prompt alone, or in every answer's header.
        in_header = _LAST_MARKER.search(self._header.rstrip())
        start = (
            start.strip() or self._after_header(self._prompt).strip() or (in_header[0] if in_header else "")
        )
        reasoning = (
            ReasoningFormat(start, end.rstrip()) if start and end.strip() else self._reasoning_from_tags()
        )
        return reasoning, self._header_of_text(reasoning) if content_start is None else content_start

    def _reasoning_from_tags(self) -> ReasoningFormat | None:
        """Finds the markers of a template that never writes an earlier answer's thinking."""
        closing = _CLOSING_THOUGHT_TAG.findall(self._samples.template.source)
        closing += filter(_CLOSING_THOUGHT_TOKEN.fullmatch, sorted(self._added))
        closing += ["</think>"] * self._knows("<think>")
        pairs = [(tag.replace("/", "", 1), tag) for tag in closing]
        pairs += (pair for pair in known_formats.REASONING_MARKERS if self._knows(pair[1]))
        return ReasoningFormat(*map(self._tokens.mark, pairs[0])) if pairs else None

    def _header_of_text(self, reasoning: ReasoningFormat | None) -> str:
        """Returns the token with which the model itself begins its text, such as Cohere's."""
        before = _without_empty_thought(self._before_text, reasoning).strip()
        return before if MARK.fullmatch(before) and before not in self._prompt else ""

    def _with_calls(self, answer: AnswerFormat) -> AnswerFormat | None:
        sample = {_KEYS[0]: _VALUE}
        one, two = self._calls([sample]), self._calls([sample] * 2)
        pairs = None
        if _JSON_ARGUMENTS.search(one):
            texts = _JSON_ARGUMENTS.split(two if two.count(_VALUE) == 2 else one)
        elif (found := self._find_pairs()) is not None:
            pairs, arguments = found
            texts = (two if two.count(_VALUE) == 2 else one).split(arguments)
        else:
            return None
        first, *separators, closing = (_INDEX.sub(INDEX, text) for text in texts)
        first, gap = self._without_text_section(first)
        if NAME not in first or NAME in closing or (first.startswith(NAME) and not answer.content_start):
            return None
        footer = common_prefix(closing, *separators)
        calls = ToolCallFormat(
            first_headers=(_with_optional_id(first),),
            later_headers=tuple(_with_optional_id(each[len(footer) :]) for each in separators),
            footer=_with_optional_id(footer),
            closing=closing[len(footer) :],
            pairs=pairs,
        )
        if answer.content_start and (other_start := self._text_start_before_calls()):
            answer = replace(answer, content_start=either(answer.content_start, other_start))
        if answer.content_start and not gap.strip():
            # The template never writes calls after text, so that section is taken to end like the others.
            ends = answer.reasoning.end if answer.reasoning else "", answer.content_end
            gap = next(each for each in ends if each.startswith(answer.content_end))
        return replace(answer, calls=calls, content_gap=gap) if footer.strip() or not pairs else None

    def _without_text_section(self, first: str) -> tuple[str, str]:
        """Returns the first header without an empty text before it, and the gap after a real text."""
        rendered = self._calls([{_KEYS[0]: _VALUE}], content=_TEXT).partition(NAME)[0]
        _, has_text, after_text = rendered.partition(_TEXT)
        opening, name, rest = first.lstrip().partition(NAME)
        after_text = _INDEX.sub(INDEX, after_text)
        if has_text and after_text.endswith(opening):
            return opening + name + rest, after_text.removesuffix(opening)
        if has_text and opening.endswith(bare := after_text.lstrip()):
            return bare + name + rest, after_text.removesuffix(bare)
        return opening + name + rest, ""

    def _text_start_before_calls(self) -> str:
        """Returns the header of a text that calls follow, if neither other text nor thinking has it."""
        start, has_text, _ = self._calls([{}], content=_TEXT).partition(_TEXT)
        usual = self._content_start, self._reasoning.start if self._reasoning else ""
        return start.strip() if has_text and start.strip() not in usual else ""

    def _find_pairs(self) -> tuple[PairFormat, str] | None:
        """Returns the format of arguments that are written one by one, and the text of a sample one."""
        first_key, other_key = _KEYS
        none, one = self._calls([{}]), self._calls([{first_key: _VALUE}])
        two = self._calls([dict.fromkeys(_KEYS, _VALUE)])
        before_key, _, rest = one.partition(first_key)
        key_end, has_value, after_value = rest.partition(_VALUE)
        if not has_value or other_key not in two:
            return None
        between = two.partition(_VALUE)[2].partition(other_key)[0]
        value_end = common_prefix(after_value, between)
        first = before_key[len(common_prefix(before_key, none)) :]
        written = first + first_key + key_end + _VALUE + value_end
        following = between[len(value_end) :]
        if not (end := value_end.strip()):
            return None
        if key_end.endswith(end):
            notation = PYTHON if end in ("'", '"') else Notation(is_python=True, delimiter=end)
            key_ends = dict.fromkeys(JSON_TYPES, key_end.removesuffix(end))
            return PairFormat(first=first, next=following, key_ends=key_ends, notation=notation), written
        key_ends = {"string": key_end}
        for kind, (value, spelling) in _SAMPLES.items():
            match = re.match(
                f"(.+?)(?:{spelling})", self._calls([{first_key: value}]).partition(first_key)[2], re.DOTALL
            )
            is_sound = (
                match is not None and end not in match[1] and match[1].rstrip()[-1:] == key_end.rstrip()[-1:]
            )
            key_ends[kind] = match[1] if match and is_sound else key_ends.get("integer", key_end)
        pairs = PairFormat(
            first=first,
            next=value_end[len(value_end.rstrip()) :] + following,
            key_ends={kind: each.rstrip().replace(first_key, KEY) for kind, each in key_ends.items()},
            value_end=end.replace(first_key, KEY),
            padding=key_end[len(key_end.rstrip()) :],
            has_cdata="<![CDATA[<" in self._calls([{first_key: "<"}]),
        )
        return pairs, written

    def _parses_samples(self, answer: AnswerFormat) -> bool:
        wanted = [_CHECKED_ARGUMENTS, {}][: 1 + len(answer.calls.later_headers)]
        parser = AnswerParser(AnswerSyntax(answer, self._tokens, validate_tools(TOOLS)))
        rendered = _without_empty_thought(
            self._after_header(self._render([call_message(wanted)])), self._reasoning
        )
        parser.push_text(self._tokens.before_eos(rendered), is_last=True)
        found = [(call.name, arguments_object(call.arguments) or call.arguments) for call in parser.calls]
        return found == [(name, each or json.dumps(each)) for name, each in zip(NAMES, wanted, strict=False)]

    def _calls(self, arguments: Sequence[Mapping[str, Any]], content: str | None = None) -> str:
        """Returns what the model would have written for these calls, with placeholders for names and ids."""
        text = self._after_header(self._render([{**call_message(arguments), "content": content}]))
        text = _without_empty_thought(text, self._reasoning).removesuffix(self._after_text)
        text = re.sub("|".join(NAMES), NAME, self._tokens.before_eos(text))
        return re.sub("|".join(CALL_IDS), CALL_ID, text)

    def _render(self, answers: Sequence[Message], *, add_generation_prompt: bool = False) -> str:
        """Returns the text after the question. A template may write the tools only beside a final one."""
        messages = [QUESTION, *map(self._style.adapt_message, answers)]
        text = self._samples.render(messages, add_generation_prompt=add_generation_prompt, thinks=True)
        return self._tokens.mark(text.rpartition(QUESTION["content"])[2])

    def _after_header(self, text: str) -> str:
        return text[len(common_prefix(self._header, text)) :]


def _without_empty_thought(text: str, reasoning: ReasoningFormat | None) -> str:
    if reasoning is None:
        return text
    return compiled(rf"^\s*(?:{to_regex(reasoning.start)})?\s*{to_regex(reasoning.end)}").sub("", text)


def _with_optional_id(pattern: str) -> str:
    return _ID_FIELD.sub(lambda match: optional(match[0]), pattern)
