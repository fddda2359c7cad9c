"""How a model writes its calls, learned by showing its chat template some."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from msgspec import Struct

from tgi_server.frontend.chat.template import ChatTemplate, Message
from tgi_server.frontend.tool_calls.marks import Marks
from tgi_server.protocol.errors import TemplateError


class CallFormat(Struct, frozen=True):
    """opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing"""

    opening: str
    middle: str
    separator: str | None  # None if a turn holds one call only
    closing: str

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        separator = self.separator or f"{self.closing}\n{self.opening}"
        written = (name + self.middle + arguments for name, arguments in calls)
        return self.opening + separator.join(written) + self.closing


# For a model whose template shows no format of its own.
PLAIN_FORMAT = CallFormat('<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>")


class TurnShape(NamedTuple):
    """What a template needs of an assistant's turn with calls."""

    text_arguments: bool
    empty_content: bool


class Habits(Struct, frozen=True, kw_only=True):
    """What a template does with tools, system messages and reasoning."""

    shows_tools: bool
    shows_system: bool
    hides_system_once_answered: bool  # it shows the system message only beside a last question
    drops_opened_reasoning: bool  # its prompt opens a block of reasoning, which it cuts from every answer
    shows_results: bool
    turn_shape: TurnShape | None  # None if it leaves calls out
    format: CallFormat


THINK_END = "</think>"

_THINK = "<think>"
_NAMES = ("probe_first", "probe_second")
_IDS = ("probeid01", "probeid02")  # Mistral's templates demand nine letters or digits
_TEXT = "probe-text"
_ARGUMENTS = {"probe_key": "probe_value"}
_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "Yes."}
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in _NAMES
]
_WRITTEN_ARGUMENTS = r'\{\s*"probe_key"\s*:\s*"probe_value"\s*\}'
_ONE_CALL = re.compile(f"(.*?){_NAMES[0]}(.*?){_WRITTEN_ARGUMENTS}(.*)", re.DOTALL)
_SEPARATOR = re.compile(f"{_WRITTEN_ARGUMENTS}(.*?){_NAMES[1]}", re.DOTALL)
# The server gives a call its id, so a model does not write the member that its template shows.
_ID_MEMBER = re.compile(r',\s*"\w+":\s*"probeid0\d"|"\w+":\s*"probeid0\d",\s*')


def learn_habits(template: ChatTemplate, marks: Marks) -> Habits:
    probe = _Probe(template, marks)
    shapes = [TurnShape(*flags) for flags in product((False, True), repeat=2)]
    shapes = [shape for shape in shapes if _NAMES[0] in probe.calls(1, shape)]
    shape = min(shapes, key=probe.problems, default=None)
    shows_tools = _NAMES[0] in probe.prompt
    result = {"role": "tool", "content": _TEXT, "tool_call_id": _IDS[0]}
    with_result = probe.render([_QUESTION, _ANSWER, result])
    with_system = [{"role": "system", "content": _TEXT}, _QUESTION]
    shows_system = _TEXT in probe.render(with_system)
    reasoned = probe.render([_QUESTION, {"role": "assistant", "content": f"{_THINK}{_TEXT}{THINK_END}Yes."}])
    return Habits(
        drops_opened_reasoning=probe.prompt.rstrip().endswith(_THINK) and _TEXT not in reasoned,
        shows_tools=shows_tools,
        shows_system=shows_system,
        hides_system_once_answered=shows_system and _TEXT not in probe.render([*with_system, _ANSWER]),
        # A template that prints any role would show a result too, in a form that its model never saw.
        shows_results=shape is not None or (shows_tools and _TEXT in with_result),
        turn_shape=shape,
        format=(probe.format(shape) if shape else None) or PLAIN_FORMAT,
    )


def call_turn(turn: Message, shape: TurnShape) -> dict[str, Any]:
    """`turn` in that shape."""
    calls = [_with_arguments(call, shape.text_arguments) for call in turn["tool_calls"]]
    content = {"content": ""} if shape.empty_content and not turn.get("content") else {}
    return {**turn, "tool_calls": calls, **content}


def probe_exchange(shape: TurnShape, result: str) -> list[Message]:
    """Returns a call and its result, to see how a template writes them."""
    return [_turn_with_calls(1, shape), {"role": "tool", "content": result, "tool_call_id": _IDS[0]}]


def _turn_with_calls(count: int, shape: TurnShape) -> Message:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for call_id, name in zip(_IDS[:count], _NAMES, strict=False)
    ]
    return call_turn({"role": "assistant", "tool_calls": calls}, shape)


def arguments_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _with_arguments(call: Mapping[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if as_text:
        arguments = arguments_text(arguments)
    elif isinstance(arguments, str):
        # A call that was cut off comes back too, with the tool's complaint.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


class _Probe:
    def __init__(self, template: ChatTemplate, marks: Marks) -> None:
        self._template = template
        self._marks = marks
        self.prompt = self.render([_QUESTION], add_generation_prompt=True)

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(messages, add_generation_prompt=add_generation_prompt, tools=_TOOLS)
        except TemplateError:
            return ""

    def calls(self, count: int, shape: TurnShape) -> str:
        return _ID_MEMBER.sub("", self._answer(_turn_with_calls(count, shape)))

    def problems(self, shape: TurnShape) -> tuple[bool, bool]:
        """Says whether calls in that shape fail once later turns follow, and whether they are garbled."""
        later = self.render([_QUESTION, *probe_exchange(shape, _TEXT), _ANSWER, _QUESTION])
        written = self.calls(1, shape)
        # An object is garbled if it is printed as Python would; text, if it is quoted or put in braces.
        if shape.text_arguments:
            return not later, not _ONE_CALL.fullmatch(written) or '{{"' in written
        return not later, repr(_ARGUMENTS) in written

    def format(self, shape: TurnShape) -> CallFormat | None:
        """None unless a call is a name and then JSON."""
        # What also frames plain text, such as an empty block of reasoning, is no part of a call.
        before, _, after = self._answer({"role": "assistant", "content": _TEXT}).partition(_TEXT)
        one, two = (
            self._marks.before_end(self.calls(count, shape).removeprefix(before).removesuffix(after))
            for count in (1, 2)
        )
        if (parts := _ONE_CALL.fullmatch(one)) is None:
            return None
        separator = _SEPARATOR.search(two)
        learned = CallFormat(parts[1], parts[2], separator[1] if separator else None, parts[3])
        return None if _NAMES[0] in learned.middle + learned.closing else learned

    def _answer(self, turn: Message) -> str:
        """What the model would have written for that turn."""
        text = self.render([_QUESTION, turn])
        # A template may show the tools only beside a last question, so the two can differ before it.
        question = _QUESTION["content"]
        text, prompt = text.rpartition(question)[2], self.prompt.rpartition(question)[2]
        return text[self._marks.common_length(text, prompt) :]
