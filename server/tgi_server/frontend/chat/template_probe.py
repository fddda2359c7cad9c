"""Finds out what a chat template supports, by rendering sample conversations and reading the result.

No model family has a parser or a setting of its own: the format of its answers, its control tokens and its
handling of system messages and reasoning all come from here.
"""

import re
from itertools import product
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.frontend.answers.formats import AnswerFormat
from tgi_server.frontend.answers.special_tokens import SpecialTokens
from tgi_server.frontend.chat.format_probe import FormatProbe
from tgi_server.frontend.chat.history import CallContent, HistoryStyle
from tgi_server.frontend.chat.samples import (
    ANSWER,
    NAMES,
    QUESTION,
    RESULT,
    SYSTEM,
    TEXT,
    THOUGHT,
    SampleRenderer,
    call_message,
)
from tgi_server.frontend.chat.template import ChatTemplate, Message

THINK_END = "</think>"

_THINK = "<think>"
_ARGUMENTS = {"probe_key": "probe_value"}
_CALL = call_message([_ARGUMENTS])
_JSON_ARGUMENTS = re.compile(r'(?<!\{)\{\s*"probe_key"\s*:\s*"probe_value"\s*\}')
# Templates write these between turns too, but they belong to an answer's text.
_REASONING_TAG = re.compile("think|thought|reasoning", re.IGNORECASE)
# Some vocabularies have added tokens for line breaks, indentation or common words.
_ORDINARY_TEXT = re.compile(r"[\s▁]*[^\W_]*[\s▁]*")


class TemplateTraits(Struct, frozen=True, kw_only=True):
    """What a chat template does with tools, system messages, reasoning and control tokens."""

    supports_tools: bool
    takes_tools_in_system: bool  # it reads them as JSON text, from the key `tools` of a system message
    supports_tool_results: bool
    supports_user_after_results: bool  # or else it wants an answer between a result and a user's message
    supports_system: bool
    drops_system_once_answered: bool  # the system message is rendered only beside a final user message
    drops_reasoning: bool  # the generation prompt opens a reasoning block, which is cut from every answer
    effort_levels: tuple[str, ...]  # the values that its variable `reasoning_effort` takes, if it has one
    history: HistoryStyle
    answer_format: AnswerFormat
    user_control_tokens: set[str]  # these must stay text in a user's message
    tool_control_tokens: set[str]  # these must stay text in a tool's result; they include the user's


def probe_template(template: ChatTemplate, special_tokens: SpecialTokens) -> TemplateTraits:
    samples = SampleRenderer(template)
    render, history = samples.render, _history_style(samples)
    answer_format = FormatProbe(samples, special_tokens, history).answer_format()
    prompt = render([QUESTION], add_generation_prompt=True)
    supports_tools = NAMES[0] in prompt
    supports_system = TEXT in render([SYSTEM, QUESTION])
    call, result = (_CALL, RESULT) if history.renders_calls else (ANSWER, QUESTION)
    reasoned = render([QUESTION, {"role": "assistant", "content": f"{_THINK}{TEXT}{THINK_END}Yes."}])
    user_control_tokens, tool_control_tokens = _control_tokens(samples, special_tokens, history)
    return TemplateTraits(
        supports_tools=supports_tools,
        takes_tools_in_system=answer_format.has_native_calls
        and NAMES[0] in render([{**SYSTEM, "tools": NAMES[0]}, QUESTION], tools=None),
        # A template that prints any role would render a result too, in a form that its model never saw.
        supports_tool_results=history.renders_calls
        or (supports_tools and TEXT in render([QUESTION, ANSWER, RESULT])),
        supports_user_after_results=bool(render([QUESTION, *history.adapt([call, result]), QUESTION])),
        supports_system=supports_system,
        drops_system_once_answered=supports_system and TEXT not in render([SYSTEM, QUESTION, ANSWER]),
        drops_reasoning=prompt.rstrip().endswith(_THINK) and TEXT not in reasoned,
        effort_levels=samples.effort_levels,
        history=history,
        answer_format=answer_format,
        user_control_tokens=user_control_tokens,
        tool_control_tokens=tool_control_tokens,
    )


def _history_style(samples: SampleRenderer) -> HistoryStyle:
    """Returns the style that the template renders best."""

    def render(style: HistoryStyle, *messages: Message) -> str:
        """Returns the text after the first question, before which the tools are listed."""
        text = samples.render([QUESTION, *map(style.adapt_message, messages)], thinks=True)
        return text.partition(QUESTION["content"])[2]

    def problems(style: HistoryStyle) -> tuple[bool, bool, bool]:
        """Returns whether calls fail once later turns follow, lose their arguments, or garble them."""
        call = render(style, _CALL)
        # An object is garbled if Python's repr prints it, and text if it is quoted or put in braces.
        is_garbled = not _JSON_ARGUMENTS.search(call) if style.text_arguments else repr(_ARGUMENTS) in call
        return not render(style, _CALL, RESULT, ANSWER, QUESTION), "probe_value" not in call, is_garbled

    base = HistoryStyle(needs_reasoning=True)
    if render(HistoryStyle(), ANSWER) or not render(base, ANSWER):
        base = HistoryStyle()
    styles = [
        replace(base, text_arguments=is_text, call_content=content)
        for content, is_text in product(get_args(CallContent), (False, True))
    ]
    shown = [each for each in styles if re.search(f"{NAMES[0]}|probe_value", render(each, _CALL))]
    style = min(shown, key=problems, default=replace(base, renders_calls=False))
    if style.renders_calls:
        truncated = {
            **_CALL,
            "tool_calls": [{**_CALL["tool_calls"][0], "function": {"name": NAMES[0], "arguments": "{"}}],
        }
        style = replace(
            style,
            needs_object=not render(style, truncated),
            portable_ids=not render(style, call_message([_ARGUMENTS], ["call_1"])),
            single_calls=render(style, call_message([_ARGUMENTS] * 2)).count("probe_value") < 2,
            reasoning_excludes_text=not render(
                style, {**_CALL, "content": TEXT, "reasoning_content": THOUGHT}
            ),
        )
    reasoned, as_part = {**ANSWER, "reasoning_content": THOUGHT}, replace(style, reasoning_as_part=True)
    # A template that does not know such a part prints it with its quotes, or leaves it out.
    is_shown_as_part = re.search(f"(?<!['\"]){THOUGHT}", render(as_part, reasoned))
    return as_part if is_shown_as_part and THOUGHT not in render(style, reasoned) else style


def _control_tokens(
    samples: SampleRenderer, special_tokens: SpecialTokens, style: HistoryStyle
) -> tuple[set[str], set[str]]:
    """Returns the tokens to escape in a user's message, and those to escape in a tool's result.

    They are the special tokens, and the other added tokens with which the template delimits turns.
    """

    def render_prompt(*messages: Message) -> str:
        return samples.render(messages, add_generation_prompt=True, tools=None)

    added = special_tokens.added_tokens
    special = {token.content for token in added if token.special}
    candidates = [
        text
        for text in (token.content for token in added if not token.special)
        if not (_ORDINARY_TEXT.fullmatch(text) or _REASONING_TAG.search(text))
    ]
    turns = QUESTION, ANSWER, QUESTION
    chat = render_prompt(SYSTEM, *turns) + render_prompt(*turns)
    user_tokens = special | {token for token in candidates if token in chat}
    if not style.renders_calls:
        return user_tokens, user_tokens

    before, _, after = render_prompt(QUESTION, style.adapt_message(_CALL), RESULT, ANSWER).partition(TEXT)
    tool_tokens = user_tokens | {token for token in candidates if token in after}
    tool_tokens |= set(sorted((token for token in candidates if token in before), key=before.rfind)[-1:])
    # Where results are tags within a user's turn, applications write those tags in user messages too.
    user_header = chat.partition(ANSWER["content"])[2].partition(QUESTION["content"])[0].strip()
    is_in_user_turn = bool(user_header) and user_header in before.partition(QUESTION["content"])[2]
    return user_tokens if is_in_user_turn else tool_tokens, tool_tokens
