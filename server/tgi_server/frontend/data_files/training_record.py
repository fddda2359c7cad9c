"""Turns a training record, in the format of any common trainer, into a text or chat example."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tgi_server.frontend.chat.history import REASONING_FIELDS
from tgi_server.frontend.chat.template import message_text
from tgi_server.frontend.data_files.messages import (
    WEIGHT_FIELDS,
    Message,
    non_text_part_types,
    read_messages,
    require_known_roles,
)
from tgi_server.frontend.data_files.prompt import (
    INPUT_FIELDS,
    QUESTION_FIELDS,
    RecordPrompt,
    read_prompt,
    read_template_kwargs,
    require_prompt,
)
from tgi_server.frontend.data_files.record import (
    as_bool,
    as_text,
    is_empty,
    list_alternatives,
    read_fields,
    read_objects,
)
from tgi_server.protocol.errors import ValidationError

# The first of these that a record has is its answer.
_ANSWER_FIELDS = (
    *("completion", "output", "response", "generation", "solution", "answer"),
    *("outputs", "target", "targets"),
)
_PARTIAL_WEIGHT_FIELDS = ("train_detail", "training_detail", "train_details", "mask", "masked")
_TEMPLATE_FIELDS = ("chat_template_kwargs", "enable_thinking")

_UNSUPPORTED = {
    **dict.fromkeys(
        ("chosen", "rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
        "is for preference training, and a job is supervised: keep only the answer to learn",
    ),
    **dict.fromkeys(
        ("input_ids", "completion_mask", "assistant_masks", "loss_mask"),
        "is for tokenized data: give the text alone",
    ),
    **dict.fromkeys(
        (*REASONING_FIELDS, "reflection", "corrected", "revision", "critiques", "completions", "answers"),
        "would not be learned: write it into the answer, or remove it",
    ),
    "chat_template": "cannot replace the model's own: remove it",
}
_RECORD_WEIGHT_FIELDS = ("weight", "sample_weight", "loss", "loss_scale", "loss_weight")

KNOWN_FIELDS = frozenset((*INPUT_FIELDS, *_ANSWER_FIELDS, *_TEMPLATE_FIELDS, "segments"))


class TextExample(NamedTuple):
    """A training example of plain text, which goes through no chat template."""

    segments: list[tuple[str, bool]]  # each text, and whether it is trained on
    adds_special_tokens: bool = True


class ChatExample(NamedTuple):
    """A training example that the chat template renders."""

    messages: list[Message]
    answers: list[int]  # the indices of the messages that are trained on
    tools: list[dict[str, Any]]
    variables: dict[str, Any]  # the chat template's variables
    prompt: RecordPrompt


def read_example(fields: Mapping[str, Any]) -> TextExample | ChatExample:
    _refuse_unsupported(fields)
    answer_field = _answer_field(fields)
    if not is_empty(fields.get("segments")):
        return _from_segments(fields, answer_field)
    prompt = read_prompt(_without_rendered_prompt(fields, answer_field))
    answer = fields.get(answer_field or "")
    # In OpenAI's older format, an empty prompt trains unconditional generation.
    is_raw = prompt.text is not None and "prompt" in fields and prompt.field in ("prompt", "")
    if is_raw and answer_field == "completion" and not isinstance(answer, list):
        _refuse_template_fields(fields)
        completion = as_text(answer, "completion", allow_json=True)
        return TextExample([(prompt.text or "", False), (completion, True)])
    require_prompt(fields, prompt)
    roles = [message["role"] for message in prompt.messages]
    is_text = prompt.field == "text" and prompt.text is not None
    # ms-swift writes plain text as a single assistant message.
    if answer_field is None and (is_text or (roles == ["assistant"] and _is_plain_text(prompt))):
        _refuse_template_fields(fields)
        if name := next((name for name in ("label", "summary") if not is_empty(fields.get(name))), None):
            raise ValidationError(f'"{name}" would not be learned: name it "output", or remove it')
        return TextExample([(message_text(prompt.messages[0]), True)])
    return _from_chat(fields, prompt, answer_field)


def reasoning_field(message: Message) -> str | None:
    """Returns the name of the field that holds the message's reasoning, if it has any."""
    return next((name for name in REASONING_FIELDS if message.get(name)), None)


def without_reasoning(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS}


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if is_empty(value):
            continue
        if name in _UNSUPPORTED:
            raise ValidationError(f'"{name}" {_UNSUPPORTED[name]}')
        if name in _RECORD_WEIGHT_FIELDS and as_bool(value) is not True:
            raise ValidationError(f'"{name}" cannot weigh a whole record: remove the field, or the record')
        # A label of 0 is more often a class, which the answer spells out.
        if (name == "kto_tag" and not as_bool(value)) or (name == "label" and str(value).lower() == "false"):
            raise ValidationError(
                f'"{name}" marks an answer to avoid, which a job would learn: remove the record or the field'
            )


def _refuse_template_fields(fields: Mapping[str, Any]) -> None:
    if name := next((name for name in _TEMPLATE_FIELDS if not is_empty(fields.get(name))), None):
        raise ValidationError(f'"{name}" needs "messages": this record goes through no chat template')


def _answer_field(fields: Mapping[str, Any]) -> str | None:
    """Returns the name of the field that holds the answer.

    Another answer field may only repeat part of it, as a final result repeats the end of a solution.
    """
    present = [name for name in _ANSWER_FIELDS if name in fields]
    if not (filled := [name for name in present if not is_empty(fields[name])]):
        is_chat = any(isinstance(fields.get(name), list) for name in ("messages", "conversations"))
        # An empty answer teaches the model to stay silent, unless it only pads a column.
        is_padding = is_chat or not any(fields.get(name) for name in ("prompt", *QUESTION_FIELDS))
        return None if is_padding else next((name for name in present if fields[name] == ""), None)
    first, *others = filled
    for name in others:
        if as_text(fields[name], name, allow_json=True) not in as_text(fields[first], first, allow_json=True):
            raise ValidationError(f'it has both "{first}" and "{name}": remove or rename one')
    return first


def _without_rendered_prompt(fields: Mapping[str, Any], answer_field: str | None) -> Mapping[str, Any]:
    """Drops a "prompt" that holds the whole example with its answer, which some datasets add."""
    prompt, answer = fields.get("prompt"), fields.get(answer_field or "")
    questions = [fields[name] for name in QUESTION_FIELDS if isinstance(fields.get(name), str)]
    if answer_field == "completion" or not (isinstance(prompt, str) and isinstance(answer, str) and answer):
        return fields
    before, found, after = prompt.rpartition(answer.strip() or answer)
    ends_with_answer = found and not after.strip() and before.rstrip(" ").endswith((":", "\n"))
    if ends_with_answer and any(questions) and all(each in before for each in questions):
        return {name: value for name, value in fields.items() if name != "prompt"}
    return fields


def _from_segments(fields: Mapping[str, Any], answer_field: str | None) -> TextExample:
    """Reads axolotl's template-free format, whose text already holds every special token."""
    if other := answer_field or next((name for name in INPUT_FIELDS if not is_empty(fields.get(name))), None):
        raise ValidationError(f'it has both "segments" and "{other}": remove or rename one')
    _refuse_template_fields(fields)
    segments = []
    for segment in map(read_fields, read_objects(fields["segments"], "segments")):
        if (is_trained := as_bool(segment.get("label"))) is None:
            raise ValidationError('each of "segments" needs a "label" of true or false')
        segments.append((as_text(segment.get("text"), "text"), is_trained))
    return TextExample(segments, adds_special_tokens=False)


def _is_plain_text(prompt: RecordPrompt) -> bool:
    return not (prompt.tools or non_text_part_types(prompt.messages)) and len(prompt.messages[0]) == 2


def _from_chat(fields: Mapping[str, Any], prompt: RecordPrompt, answer_field: str | None) -> ChatExample:
    added = _answer_messages(fields, prompt, answer_field)
    messages = [*prompt.messages, *added]
    require_known_roles(messages)
    if parts := non_text_part_types(messages):
        raise ValidationError(f'it has a part of type "{parts[0]:.40}", and a job trains on text alone')
    # TRL trains only on the completion of a record whose prompt is a conversation.
    is_completion_only = bool(added) and prompt.field == "prompt" and isinstance(fields["prompt"], list)
    first = len(prompt.messages) if is_completion_only else 1
    weights = list(map(_is_trained, messages))
    answers = [index for index, is_trained in enumerate(weights) if is_trained and index >= first]
    if not answers:
        raise ValidationError("it has no answer by the assistant to learn from")
    return ChatExample(
        list(map(_for_template, messages)), answers, prompt.tools, read_template_kwargs(fields), prompt
    )


def _answer_messages(fields: Mapping[str, Any], prompt: RecordPrompt, name: str | None) -> list[Message]:
    """Returns the messages that the answer field `name` adds to the prompt."""
    last = prompt.messages[-1]
    if name is None:
        if last["role"] == "user" and not prompt.is_conversation:
            raise ValidationError(
                f"its answer is empty or missing: give {list_alternatives(_ANSWER_FIELDS[:6])}"
            )
        return []
    value = fields[name]
    is_objects = isinstance(value, list) and all(isinstance(each, dict) for each in value)
    if is_objects and value[0].keys() & {"role", "from"}:
        return read_messages(value, name, prompt.tools)
    # A list of texts is refused, as it may hold several answers to choose from.
    text = as_text(value, name, allow_json=is_objects or isinstance(value, dict))
    if last["role"] != "assistant":
        return [{"role": "assistant", "content": text}]
    if text.strip() not in message_text(last):
        raise ValidationError(f'it has an answer in both "{prompt.field}" and "{name}": remove or rename one')
    return []


def _is_trained(message: Message) -> bool:
    """Returns whether the message counts in the loss: it is the assistant's, and no weight turns it off."""
    for name in _PARTIAL_WEIGHT_FIELDS:
        if message.get(name):
            raise ValidationError(f'"{name}" is not supported: give the turn a "weight" of 0 or 1')
    flags = {name: as_bool(message[name]) for name in WEIGHT_FIELDS if not is_empty(message.get(name))}
    for name, flag in flags.items():
        if flag is None:
            raise ValidationError(f'a "{name}" must be 0 or 1, or false or true')
        # Only axolotl's flag applies to other turns. Exports write the others on every turn.
        if flag and name in ("train", "training") and message["role"] != "assistant":
            raise ValidationError(f'"{name}" is true on a turn that is not the assistant\'s, and cannot be')
    return message["role"] == "assistant" and all(flags.values())


def _for_template(message: Message) -> Message:
    kept = {name: value for name, value in message.items() if name not in WEIGHT_FIELDS}
    for name in REASONING_FIELDS:
        if not is_empty(kept.get(name)):
            kept[name] = as_text(kept[name], name)
    return kept if kept["content"] is None else kept | {"content": message_text(kept)}
