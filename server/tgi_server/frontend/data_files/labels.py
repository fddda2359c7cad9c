"""Finds the tokens of a chat that the assistant wrote, which are the ones that fine-tuning learns.

A template may write a turn differently once later turns follow it, so the chat is rendered whole, once.
Anchors put in the messages show where each lies in that text. An answer starts after the generation
prompt that follows the message before it, and ends as it would if it were the last. Both are read from
renderings of a few messages each, so the cost is linear in the length of the chat.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from tgi_server.frontend.chat.escaping import unescape
from tgi_server.frontend.chat.prompt import Chat, ChatWriter, message_text
from tgi_server.frontend.chat.template import Message
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.protocol.errors import TemplateError, ValidationError

Range = tuple[int, int]

_ANCHOR_PREFIX = f"at{secrets.token_hex(6)}"
_ANCHOR = re.compile(rf"{_ANCHOR_PREFIX}n(-?\d+)n")
_TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]"
_PIECE = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_LAST_TAG = re.compile(rf"(?:{_TAG})\Z")
_LONGEST_TAG = 68
_SYSTEM_ROLES = ("system", "developer")
_QUESTION = {"role": "user", "content": "question"}


class _Rendering(NamedTuple):
    text: str
    # For a message's index, a position within it. The text beside a message's calls has the negated index.
    anchors: dict[int, int]

    def after(self, index: int) -> str:
        return self.text[self.position(index) :]

    def position(self, index: int) -> int:
        if index not in self.anchors:
            raise ValidationError(f"the model's chat template leaves out message {index + 1}: remove it")
        return self.anchors[index]


def label_chat(
    tokenizer: TextTokenizer, writer: ChatWriter, chat: Chat, answers: Sequence[int]
) -> tuple[list[int], list[Range]]:
    """Returns the ids of the chat up to its last answer, and the ranges of ids that the answers take.

    `answers` holds the ascending indices of the assistant's messages to learn, none of them the first.
    """
    chat = replace(chat, messages=chat.messages[: answers[-1] + 1], add_generation_prompt=False)
    finder = _AnswerFinder(writer, chat)
    ranges = [each for index in answers for each in finder.ranges(index)]
    end_token = finder.missing_end_token(answers[-1])
    ranges[-1] = (ranges[-1][0], ranges[-1][1] + len(end_token))

    ids, offsets = tokenizer.encode_with_offsets(finder.escaped_text + end_token, add_special_tokens=False)
    starts, stops = [start for start, _ in offsets], [stop for _, stop in offsets]
    # A token that lies across a boundary is learned. Offsets may leave out spaces, and so be empty.
    return ids, [
        (bisect_right(stops, start), max(bisect_left(starts, end), bisect_right(stops, end)))
        for start, end in ranges
    ]


class _AnswerFinder:
    """Finds the characters that each answer takes in the rendering of the whole chat."""

    def __init__(self, writer: ChatWriter, chat: Chat) -> None:
        self._writer = writer
        self._end_tokens = tuple(filter(None, map(writer.marks.spellings.get, writer.marks.end_ids)))
        self._messages = [_with_anchor(message, index) for index, message in enumerate(chat.messages)]
        anchored = writer.render_escaped(replace(chat, messages=self._messages))
        self.escaped_text = _ANCHOR.sub("", anchored)
        self._whole = _without_anchors(unescape(anchored))
        # How many tools there are makes no difference to the text around an answer.
        self._chat = replace(chat, tools=chat.tools and replace(chat.tools, tools=chat.tools.tools[:1]))

    def ranges(self, index: int) -> Iterator[Range]:
        end = self._end(index, index)
        yield self._start(index), end
        # A template may write the text of a turn with calls after their results.
        if (text_end := self._whole.anchors.get(-index, 0)) > end:
            text = message_text(self._chat.messages[index]).strip()
            if self._whole.text.endswith(text, end, text_end):
                yield text_end - len(text), self._end(index, -index)

    def _start(self, index: int) -> int:
        before, anchors = index - 1, self._whole.anchors
        # Some templates move every system message to the top.
        while before and self._messages[before]["role"] in _SYSTEM_ROLES:
            if self._whole.position(before) > anchors.get(before - 1, 0):
                break
            before -= 1
        text, start = self._whole.text, self._whole.position(before)
        prompt = self._render_near(before, add_generation_prompt=True).after(before)
        closing_length = _common_length(self._render_near(before).after(before), prompt, 0)
        header = _PIECE.match(prompt, closing_length)
        if header and _common_length(prompt, text, start) < closing_length:
            # The message before is closed differently once an answer follows it.
            found = text.find(header[0], start, self._whole.position(index))
            start, prompt = (start, prompt) if found < 0 else (found, prompt[closing_length:])
        length = _common_length(prompt, text, start)
        start += length
        # The prompt may have `<think></think>` where an earlier answer has only `</think>`.
        for tag in re.findall(_TAG, prompt[length:]):
            if text.startswith(tag, start):
                start += len(tag)
        return start

    def _end(self, index: int, key: int) -> int:
        text, anchor = self._whole.text, self._whole.position(key)
        ending = self._render_near(index).after(key)
        end = anchor + _common_length(ending, text, anchor)
        if _ends_turn(text[anchor:end], self._end_tokens):
            return end
        # The turn has another end token when more follows, or the next turn's header is its end token.
        if ending[end - anchor :].strip() and text.startswith(self._end_of_earlier_answer, end):
            return end + len(self._end_of_earlier_answer)
        return end + len(self._end_token_at(text, end))

    @cached_property
    def _end_of_earlier_answer(self) -> str:
        messages = [_QUESTION, {"role": "assistant", "content": _anchor(1)}, _QUESTION]
        following = self._render(self._chat, messages).after(1)
        return next(iter(_PIECE.findall(following)), "")

    def missing_end_token(self, index: int) -> str:
        """Returns the token that ends the last answer, if the template writes it only with the next turn."""
        ending = self._whole.after(index)
        if _ends_turn(ending, self._end_tokens):
            return ""
        calls = self._messages[index].get("tool_calls")
        results = [
            {"role": "tool", "content": "result", "tool_call_id": call.get("id")} for call in calls or ()
        ]
        return self._end_token_at(self._render_near(index, results or [_QUESTION]).after(index), len(ending))

    def _end_token_at(self, text: str, position: int) -> str:
        return next((token for token in self._end_tokens if text.startswith(token, position)), "")

    def _render_near(
        self, index: int, later: Sequence[Message] = (), *, add_generation_prompt: bool = False
    ) -> _Rendering:
        """Renders the shortest valid chat that has this message."""
        first = index
        while first and self._messages[first]["role"] == "tool":
            first -= 1
        opening, rest = self._messages[first], [*self._messages[first + 1 : index + 1], *later]
        chat = replace(self._chat, add_generation_prompt=add_generation_prompt)
        if opening["role"] in ("assistant", "tool"):
            return self._render(chat, [_QUESTION, opening, *rest])
        try:
            return self._render(chat, [opening, *rest])
        except TemplateError:  # some templates refuse a system message that has no question after it
            return self._render(chat, [{**opening, "role": "user"}, *rest])

    def _render(self, chat: Chat, messages: Sequence[Message]) -> _Rendering:
        return _without_anchors(self._writer.render(replace(chat, messages=messages)))


def _ends_turn(text: str, end_tokens: Sequence[str]) -> bool:
    return any(token in text for token in end_tokens)


def _with_anchor(message: Message, index: int) -> Message:
    if message["role"] in _SYSTEM_ROLES and not message_text(message).strip():
        return message  # templates write their own in place of an empty one
    if not (calls := message.get("tool_calls")):
        return _with_text_anchor(message, index)
    function = {**calls[0]["function"], "name": calls[0]["function"]["name"] + _anchor(index)}
    message = {**message, "tool_calls": [{**calls[0], "function": function}, *calls[1:]]}
    return _with_text_anchor(message, -index) if index and message_text(message).strip() else message


def _with_text_anchor(message: Message, key: int) -> Message:
    # Templates trim a message, and some test which tag a user's message ends with.
    text = message_text(message)
    at = len(text.rstrip())
    if message["role"] != "assistant" and (tag := _LAST_TAG.search(text, max(at - _LONGEST_TAG, 0), at)):
        at = tag.start()
    return {**message, "content": text[:at] + _anchor(key) + text[at:]}


def _anchor(key: int) -> str:
    return f"{_ANCHOR_PREFIX}n{key}n"


def _without_anchors(text: str) -> _Rendering:
    parts = _ANCHOR.split(text)
    anchors: dict[int, int] = {}
    for index, position in zip(parts[1::2], accumulate(map(len, parts[::2])), strict=False):
        anchors.setdefault(int(index), position)  # a tool's name may come again with its result
    return _Rendering("".join(parts[::2]), anchors)


def _common_length(piece_source: str, text: str, start: int) -> int:
    """Returns how much of `piece_source` the text has at `start`, in whole tags and words."""
    for piece in _PIECE.finditer(piece_source):
        if not text.startswith(piece[0], start + piece.start()):
            return piece.start()
    return len(piece_source)
