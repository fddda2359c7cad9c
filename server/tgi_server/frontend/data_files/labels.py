"""Builds the loss mask of a chat: finds the assistant's tokens, on which fine-tuning trains.

A template may write a turn differently once later turns follow it, so the chat is rendered whole, once.
A unique string, an anchor, is inserted into each message to locate it in that text. An answer starts after
the generation prompt that follows the message before it, and ends as it would if it were the last. Both
are read from renderings of a few messages each, so the cost is linear in the length of the chat.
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
from tgi_server.frontend.chat.renderer import Chat, ChatRenderer
from tgi_server.frontend.chat.template import SYSTEM_ROLES, Message, message_text
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.protocol.errors import TemplateError, ValidationError

Range = tuple[int, int]

_ANCHOR_PREFIX = f"at{secrets.token_hex(6)}"
_ANCHOR = re.compile(rf"{_ANCHOR_PREFIX}n(-?\d+)n")
_TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]"
_PIECE = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_LAST_TAG = re.compile(rf"(?:{_TAG})\Z")
_MAX_TAG_LENGTH = 68
_QUESTION = {"role": "user", "content": "question"}


class _Rendering(NamedTuple):
    """A rendered chat without its anchors, and the positions that they had."""

    text: str
    # This maps a message's index to a position within it. The text beside its calls has the negated index.
    anchors: dict[int, int]

    def after(self, index: int) -> str:
        return self.text[self.position(index) :]

    def position(self, index: int) -> int:
        if index not in self.anchors:
            raise ValidationError(f"the model's chat template leaves out message {index + 1}: remove it")
        return self.anchors[index]


def label_chat(
    tokenizer: TextTokenizer, renderer: ChatRenderer, chat: Chat, answers: Sequence[int]
) -> tuple[list[int], list[Range]]:
    """Returns the ids of the chat up to its last answer, and the ranges of ids that the answers take.

    `answers` holds the ascending indices of the assistant's messages to train on, none of them the first.
    """
    chat = replace(chat, messages=chat.messages[: answers[-1] + 1], add_generation_prompt=False)
    finder = _AnswerFinder(renderer, chat)
    ranges = [each for index in answers for each in finder.ranges(index)]
    end_token = finder.missing_end_token(answers[-1])
    ranges[-1] = (ranges[-1][0], ranges[-1][1] + len(end_token))

    ids, offsets = tokenizer.encode_with_offsets(finder.escaped_text + end_token, add_special_tokens=False)
    starts, stops = [start for start, _ in offsets], [stop for _, stop in offsets]
    # A token that spans a boundary is included. Offsets may leave out spaces, and so be empty.
    return ids, [
        (bisect_right(stops, start), max(bisect_left(starts, end), bisect_right(stops, end)))
        for start, end in ranges
    ]


class _AnswerFinder:
    """Finds the characters that each answer takes in the rendering of the whole chat."""

    def __init__(self, renderer: ChatRenderer, chat: Chat) -> None:
        self._renderer = renderer
        self._end_tokens = tuple(
            filter(None, map(renderer.special_tokens.text_by_id.get, renderer.special_tokens.eos_ids))
        )
        self._messages = [_with_anchor(message, index) for index, message in enumerate(chat.messages)]
        anchored = renderer.render_escaped(replace(chat, messages=self._messages))
        self.escaped_text = _ANCHOR.sub("", anchored)
        self._full = _without_anchors(unescape(anchored))
        # How many tools there are makes no difference to the text around an answer.
        self._chat = replace(chat, tools=chat.tools and replace(chat.tools, tools=chat.tools.tools[:1]))

    def ranges(self, index: int) -> Iterator[Range]:
        """Yields the character ranges of the assistant message at `index`."""
        end = self._end(index, index)
        yield self._start(index), end
        # A template may write the text of a turn with calls after their results.
        if (text_end := self._full.anchors.get(-index, 0)) > end:
            text = message_text(self._chat.messages[index]).strip()
            if self._full.text.endswith(text, end, text_end):
                yield text_end - len(text), self._end(index, -index)

    def _start(self, index: int) -> int:
        before, anchors = index - 1, self._full.anchors
        # Some templates move every system message to the top.
        while before and self._messages[before]["role"] in SYSTEM_ROLES:
            if self._full.position(before) > anchors.get(before - 1, 0):
                break
            before -= 1
        text, start = self._full.text, self._full.position(before)
        prompt = self._render_around(before, add_generation_prompt=True).after(before)
        closing_length = _common_prefix_length(self._render_around(before).after(before), prompt, 0)
        header = _PIECE.match(prompt, closing_length)
        if header and _common_prefix_length(prompt, text, start) < closing_length:
            # The message before is closed differently once an answer follows it.
            found = text.find(header[0], start, self._full.position(index))
            start, prompt = (start, prompt) if found < 0 else (found, prompt[closing_length:])
        length = _common_prefix_length(prompt, text, start)
        start += length
        # The prompt may have `<think></think>` where an earlier answer has only `</think>`.
        for tag in re.findall(_TAG, prompt[length:]):
            if text.startswith(tag, start):
                start += len(tag)
        return start

    def _end(self, index: int, key: int) -> int:
        text, anchor = self._full.text, self._full.position(key)
        ending = self._render_around(index).after(key)
        end = anchor + _common_prefix_length(ending, text, anchor)
        if _ends_turn(text[anchor:end], self._end_tokens):
            return end
        # The turn has another end token when more follows, or the next turn's header is its end token.
        if ending[end - anchor :].strip() and text.startswith(self._end_of_earlier_answer, end):
            return end + len(self._end_of_earlier_answer)
        return end + len(self._end_token_at(text, end))

    @cached_property
    def _end_of_earlier_answer(self) -> str:
        """Returns the tag, word or character that closes an answer when another turn follows it."""
        messages = [_QUESTION, {"role": "assistant", "content": _anchor(1)}, _QUESTION]
        following = self._render(self._chat, messages).after(1)
        return next(iter(_PIECE.findall(following)), "")

    def missing_end_token(self, index: int) -> str:
        """Returns the token that ends the last answer, if the template writes it only with the next turn."""
        ending = self._full.after(index)
        if _ends_turn(ending, self._end_tokens):
            return ""
        calls = self._messages[index].get("tool_calls")
        results = [
            {"role": "tool", "content": "result", "tool_call_id": call.get("id")} for call in calls or ()
        ]
        following = self._render_around(index, results or [_QUESTION]).after(index)
        # DeepSeek's first template writes no end token at all after a single call.
        usual = self._end_token_at(self._end_of_earlier_answer, 0) if calls else ""
        return self._end_token_at(following, len(ending)) or usual

    def _end_token_at(self, text: str, position: int) -> str:
        return next((token for token in self._end_tokens if text.startswith(token, position)), "")

    def _render_around(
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
        return _without_anchors(self._renderer.render(replace(chat, messages=messages)))


def _ends_turn(text: str, end_tokens: Sequence[str]) -> bool:
    return any(token in text for token in end_tokens)


def _with_anchor(message: Message, index: int) -> Message:
    if message["role"] in SYSTEM_ROLES and not message_text(message).strip():
        return message  # templates write their own in place of an empty one
    if not (calls := message.get("tool_calls")):
        return _with_text_anchor(message, index)
    function = {**calls[0]["function"], "name": calls[0]["function"]["name"] + _anchor(index)}
    message = {**message, "tool_calls": [{**calls[0], "function": function}, *calls[1:]]}
    return _with_text_anchor(message, -index) if index and message_text(message).strip() else message


def _with_text_anchor(message: Message, key: int) -> Message:
    # Templates trim a message, and some test which tag a user's message ends with.
    text = message_text(message)
    position = len(text.rstrip())
    if message["role"] != "assistant" and (
        tag := _LAST_TAG.search(text, max(position - _MAX_TAG_LENGTH, 0), position)
    ):
        position = tag.start()
    return {**message, "content": text[:position] + _anchor(key) + text[position:]}


def _anchor(key: int) -> str:
    return f"{_ANCHOR_PREFIX}n{key}n"


def _without_anchors(text: str) -> _Rendering:
    parts = _ANCHOR.split(text)
    anchors: dict[int, int] = {}
    for index, position in zip(parts[1::2], accumulate(map(len, parts[::2])), strict=False):
        anchors.setdefault(int(index), position)  # a tool's name may come again with its result
    return _Rendering("".join(parts[::2]), anchors)


def _common_prefix_length(prefix: str, text: str, start: int) -> int:
    """Returns how much of `prefix` the text has at `start`, in whole tags and words."""
    for piece in _PIECE.finditer(prefix):
        if not text.startswith(piece[0], start + piece.start()):
            return piece.start()
    return len(prefix)
