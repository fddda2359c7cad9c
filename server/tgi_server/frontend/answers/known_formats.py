"""What a chat template does not show of a model's format, found by a marker and never by a model's name."""

from collections.abc import Callable

from msgspec.structs import replace

from tgi_server.frontend.answers.formats import JSON_TYPES, AnswerFormat, PairFormat, ToolCallFormat
from tgi_server.frontend.answers.patterns import INDEX, NAME, either, optional
from tgi_server.frontend.answers.special_tokens import SpecialTokens

_NAMED_OBJECT = f'{{"name": "{NAME}", "arguments": '
_KIMI_ID = f"functions.{NAME}:{INDEX}"
_KIMI_HEADER = f"<|tool_call_begin|>{_KIMI_ID}<|tool_call_argument_begin|>"


def _json_list(start: str, end: str) -> ToolCallFormat:
    return ToolCallFormat(
        first_headers=(f"{start}[{_NAMED_OBJECT}",),
        later_headers=(f", {_NAMED_OBJECT}",),
        footer="}",
        closing=f"]{end}",
    )


# The formats of models whose templates write no calls. The first whose marker the model knows is used.
_CALL_FORMATS = {
    "<|tool_calls_section_begin|>": ToolCallFormat(
        first_headers=(f"<|tool_calls_section_begin|>{_KIMI_HEADER}",),
        later_headers=(_KIMI_HEADER,),
        footer="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
    ),
    "<|tool_call_start|>": ToolCallFormat(
        first_headers=(f"<|tool_call_start|>[{NAME}(",),
        later_headers=(f", {NAME}(",),
        footer=")",
        closing="]<|tool_call_end|>",
        pairs=PairFormat(first="", next=", ", key_ends=dict.fromkeys(JSON_TYPES, "=")),
    ),
    "<|/tool_call|>": _json_list("<|tool_call|>", "<|/tool_call|>"),
    "<|tool_call|>": _json_list("<|tool_call|>", ""),
    "[TOOL_CALLS]": _json_list("[TOOL_CALLS]", ""),
    "<tool_call>": ToolCallFormat(
        first_headers=(f"<tool_call>\n{_NAMED_OBJECT}",),
        later_headers=(f"\n<tool_call>\n{_NAMED_OBJECT}",),
        footer="}\n</tool_call>",
    ),
}
# Any other model is taught this format in its prompt.
FALLBACK_FORMAT = _json_list("<tool_call>", "</tool_call>")

# The markers of thinking that are no pair of an opening and a closing tag with the same name.
REASONING_MARKERS = (
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("◁think▷", "◁/think▷"),
)


def known_call_format(knows: Callable[[str], bool]) -> ToolCallFormat | None:
    """Returns the format that goes with a marker of the model, as plain text."""
    return next((each for marker, each in _CALL_FORMATS.items() if knows(marker)), None)


def mark_format(calls: ToolCallFormat, tokens: SpecialTokens) -> ToolCallFormat:
    return replace(
        calls,
        first_headers=tuple(map(tokens.mark, calls.first_headers)),
        later_headers=tuple(map(tokens.mark, calls.later_headers)),
        footer=tokens.mark(calls.footer),
        closing=tokens.mark(calls.closing),
    )


def with_variants(answer: AnswerFormat, tokens: SpecialTokens) -> AnswerFormat:
    """Adds the forms that a model writes although its template does not."""
    calls, header = answer.calls, answer.calls.first_headers[0]
    if answer.content_start == tokens.mark("<|channel|>final<|message|>"):
        return _with_harmony_variants(answer, tokens)
    if _KIMI_ID in header:
        calls = replace(calls, id_form=_KIMI_ID)
    elif header.startswith("{") and "<|python_tag|>" in tokens.text_by_id.values():
        # Llama 3 may announce a call with this token, and puts semicolons between calls.
        first_headers = header, tokens.mark("<|python_tag|>") + header
        later_headers = calls.later_headers or (f"{optional(';')} {header}",)
        calls = replace(calls, first_headers=first_headers, later_headers=later_headers)
    return replace(answer, calls=calls)


def _with_harmony_variants(answer: AnswerFormat, tokens: SpecialTokens) -> AnswerFormat:
    """In gpt-oss's format, the recipient may follow the channel, and text before a call is commentary."""
    channel, recipient = f"<|channel|>{either('commentary', 'analysis')}", f"to=functions.{NAME}"
    message = f" {optional('<|constrain|>')} {either('', 'json', 'JSON')}<|message|>"
    headers = f"{channel} {recipient}{message}", f"{recipient}{channel}{message}"
    return replace(
        answer,
        calls=replace(answer.calls, first_headers=(*answer.calls.first_headers, *map(tokens.mark, headers))),
        content_start=tokens.mark(f"<|channel|>{either('final', 'commentary')}{message}"),
    )
