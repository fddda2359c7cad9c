"""Finds the tokens that give a chat its structure: the special ones, and the template's turn markers."""

import re
from collections.abc import Sequence

from tgi_server.frontend.chat.template import ChatTemplate, Message
from tgi_server.frontend.tool_calls.call_format import Habits, probe_exchange
from tgi_server.frontend.tool_calls.marks import Marks
from tgi_server.protocol.errors import TemplateError

_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_SYSTEM = {"role": "system", "content": "probe-system"}
_RESULT = "probe-result"
# Templates write these between turns too, but they belong to an answer's text.
_REASONING_TAG = re.compile("think|thought|reasoning", re.IGNORECASE)
# Some vocabularies have added tokens for line breaks, indentation or common words.
_ORDINARY_TEXT = re.compile(r"[\s▁]*[^\W_]*[\s▁]*")


def control_tokens(template: ChatTemplate, habits: Habits, marks: Marks) -> tuple[set[str], set[str]]:
    """Returns the tokens that must stay text in a user's message, and those that must in a tool's.

    The second set includes the first.
    """
    others = [
        token.content
        for token in marks.added_tokens
        if not (
            token.special or _ORDINARY_TEXT.fullmatch(token.content) or _REASONING_TAG.search(token.content)
        )
    ]
    turns = [_QUESTION, _ANSWER, _QUESTION]
    chat = _render(template, [_SYSTEM, *turns]) + _render(template, turns)
    in_user_text = {token.content for token in marks.added_tokens if token.special}
    in_user_text |= {token for token in others if token in chat}
    if habits.turn_shape is None:
        return in_user_text, in_user_text

    with_result = _render(template, [_QUESTION, *probe_exchange(habits.turn_shape, _RESULT), _ANSWER])
    before, _, after = with_result.partition(_RESULT)
    frame = {token for token in others if token in after}
    frame |= set(sorted((token for token in others if token in before), key=before.rfind)[-1:])
    # Where results are tags within a user's turn, applications write those tags in user messages themselves.
    user_header = chat.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0].strip()
    is_in_user_turn = bool(user_header) and user_header in before.partition(_QUESTION["content"])[2]
    return in_user_text if is_in_user_turn else in_user_text | frame, in_user_text | frame


def _render(template: ChatTemplate, messages: Sequence[Message]) -> str:
    try:
        return template.render(messages)
    except TemplateError:
        return ""
