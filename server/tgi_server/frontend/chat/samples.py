"""The sample conversations with which a chat template is probed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tgi_server.frontend.chat.template import ChatTemplate, Message
from tgi_server.frontend.chat.thinking import EFFORTS, effort_variables
from tgi_server.protocol.errors import TemplateError

NAMES = ("probe_first", "probe_second")
CALL_IDS = ("probeid01", "probeid02")  # Mistral's templates require nine letters or digits
TEXT = "probe-text"
THOUGHT = "probe-thought"
SYSTEM = {"role": "system", "content": TEXT}
QUESTION = {"role": "user", "content": "probe-question"}
ANSWER = {"role": "assistant", "content": "probe-answer"}
RESULT = {"role": "tool", "content": TEXT, "tool_call_id": CALL_IDS[0]}

_USUAL_EFFORTS = ("low", "medium", "high")
_TYPE_BY_KEY = {"probe_flag": "boolean", "probe_key": "string", "probe_number": "integer"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A key."} for key, kind in _TYPE_BY_KEY.items()},
    "required": ["probe_key"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]


def call_message(arguments: Sequence[Mapping[str, Any]], ids: Sequence[str] = CALL_IDS) -> Message:
    """Returns an assistant message with one call for each set of arguments."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
        for call_id, name, each in zip(ids, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "tool_calls": calls}


class SampleRenderer:
    """Renders samples with one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.effort_levels = self._find_effort_levels()

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = False,
        thinks: bool = False,
        **variables: Any,
    ) -> str:
        """Returns the rendered text, which is empty if the template refuses the conversation."""
        thinking = effort_variables(self.template, self.effort_levels, "high") if thinks else {}
        variables = {"tools": TOOLS, **thinking, **variables}
        try:
            return self.template.render(messages, add_generation_prompt=add_generation_prompt, **variables)
        except TemplateError:
            return ""

    def _find_effort_levels(self) -> tuple[str, ...]:
        """Returns the levels that the template names. One that names at most its default prints any level."""
        if "reasoning_effort" not in self.template.variables:
            return ()
        named = [level for level in EFFORTS if re.search(f"['\"]{level}['\"]", self.template.source)]
        levels = (
            named if len(named) > 1 else [level for level in EFFORTS if level in (*named, *_USUAL_EFFORTS)]
        )
        return tuple(
            level
            for level in levels
            if self.render([QUESTION], add_generation_prompt=True, reasoning_effort=level)
        )
