"""Tests that a record in any trainer's format gives the same tokens and labels as its canonical form."""

import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from sample_tokenizers import BYTE_FALLBACK, SMOLLM, files, ours
from tgi_server.frontend.chat.renderer import ChatRenderer
from tgi_server.frontend.data_files.training_data import ExampleReader
from tgi_server.frontend.validation import Limits, Validator
from tgi_server.protocol.errors import ValidationError

# It prints all that it is given of tools and calls, so that a stray null would show.
TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}{% if mood %}{{ mood }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content or "" }}{% for call in m.tool_calls or [] %}
<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@cache
def reader(template=TEMPLATE, name=SMOLLM):
    tokenizer_files = replace(files(name), chat_template=template)
    limits = Limits(
        vocab_size=49152, max_input_tokens=1, max_total_tokens=2, max_stop_sequences=0, max_top_n_tokens=0
    )
    return ExampleReader(Validator(ours(name), ChatRenderer(tokenizer_files), limits), [2], 1000, False)


def example(record, *settings):
    content = record if isinstance(record, bytes) else json.dumps(record).encode()
    [found] = reader(*settings).read(content, "training_file")
    return found


def text(token_ids):
    return "".join(map(ours(SMOLLM).token_text, token_ids))


def user(content, **others):
    return {"role": "user", "content": content, **others}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


def chat(*messages, **others):
    return {"messages": list(messages), **others}


def sharegpt(*turns, **others):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **others}


SYSTEM = {"role": "system", "content": "Be kind"}
ONE = user("Who?"), assistant("Tom")
TWO = user("Why?"), assistant("For fun")
SKIPPED = chat(user("Who?"), assistant("Tom", weight=0), *TWO)
JOINED = chat(user("Who?\n\nTom did."), assistant("Tom"))


@pytest.mark.parametrize(
    ("record", "canonical"),
    [
        (sharegpt(("system", "Be kind"), ("human", "Who?"), ("gpt", "Tom"), id="a"), chat(SYSTEM, *ONE)),
        (sharegpt(("Human:", "Who?"), ("gpt", "Tom"), system="Be kind", tools=""), chat(SYSTEM, *ONE)),
        ({"conversation": [{"human": "Who?", "assistant": "Tom"}], "system": "Be kind"}, chat(SYSTEM, *ONE)),
        (chat(*ONE, system="Be kind"), chat(SYSTEM, *ONE)),
        ({"system_prompt": "Be kind", "question": "Who?", "response": "Tom"}, chat(SYSTEM, *ONE)),
        ({"system": "Be kind", "prompt": "Who?", "completion": "Tom"}, chat(SYSTEM, *ONE)),
        ({"instruction": "Why?", "output": "For fun", "history": [["Who?", "Tom"]]}, chat(*ONE, *TWO)),
        ({"query": "Why?", "response": "For fun", "history": json.dumps(ONE)}, chat(*ONE, *TWO)),
        ({"instruction": "Who?", "context": "Tom did.", "response": "Tom", "category": "qa"}, JOINED),
        ({"instruction": "Who?", "context": "Tom did.", "output": "Tom", "input": ""}, JOINED),
        ({"article": "Tom did.", "question": "Who?", "answer": "Tom"}, JOINED),
        (b"Instruction,Input,Output\nWho?,Tom did.,Tom\n", JOINED),
        ({"instruction": "Who?", "output": "Tom", "text": "### Task: Who?\n### Answer: Tom"}, chat(*ONE)),
        ({"instruction": "Who?", "output": "Tom", "prompt": "### Task: Who?\n### Answer: Tom"}, chat(*ONE)),
        ({"problem": "Why?", "solution": "For fun", "answer": "fun"}, chat(*TWO)),
        ({"instruction": "Add one", "input": 0, "output": "1"}, chat(user("Add one\n\n0"), assistant("1"))),
        ({"instruction": "Halve 1", "output": 0.5}, chat(user("Halve 1"), assistant("0.5"))),
        ({"input": "Is it?", "output": False}, chat(user("Is it?"), assistant("false"))),
        ({"input": "Who?", "output": {"é": 1}}, chat(user("Who?"), assistant('{"é": 1}'))),
        ({"prompt": "1 + 1 =", "completion": 2}, {"prompt": "1 + 1 =", "completion": "2"}),
        (chat(user("Who?"), response="Tom"), chat(*ONE)),
        (chat(*ONE, prompt="Who?", prompt_id="a", label=True, images=[]), chat(*ONE)),
        ({"messages": json.dumps(ONE)}, chat(*ONE)),
        (chat(user("Who?", weight=None, tool_calls=None), assistant("Tom", weight=None)), chat(*ONE)),
        (chat(user([{"type": "text", "text": "Who?", "image": None}]), assistant("Tom")), chat(*ONE)),
        (
            {"messages": None, "prompt": None, "input": float("nan"), "query": "Who?", "output": "Tom"},
            chat(*ONE),
        ),
        (chat(user("Who?"), assistant("Tom", loss=False), *TWO), SKIPPED),
        (chat(user("Who?", train=False), assistant("Tom", train=False), *TWO), SKIPPED),
        (chat(user("Who?", weight=1.0), assistant("Tom", weight="0"), *TWO), SKIPPED),
        ({"prompt": [*ONE, user("Why?")], "completion": "For fun"}, SKIPPED),
        (chat(assistant("Tom")), {"text": "Tom"}),
        ({"text": "Tom<|im_end|>", "url": "a"}, {"text": "Tom"}),
        (
            {"segments": [{"label": False, "text": "Who?"}, {"label": True, "text": " Tom<|im_end|>"}]},
            {"prompt": "Who?", "completion": " Tom"},
        ),
    ],
)
def test_a_record_trains_like_its_canonical_form(record, canonical):
    assert example(record) == example(canonical)


def function(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


def nested(each, **others):
    return {"type": "function", "function": each, **others}


FUNCTIONS = [function("rain", city="string"), function("add", count="integer")]
TOOLS = list(map(nested, FUNCTIONS))
RAIN, ADD = {"name": "rain", "arguments": {"city": "Ulm"}}, {"name": "add", "arguments": {"count": 0}}
RESULT = {"role": "tool", "content": '{"wet": true}'}
CALLED = user("Rain?"), assistant(None, tool_calls=[nested(RAIN)]), RESULT, assistant("Yes")


def as_arrow_writes(values):
    """Pads objects as Arrow does: those in one column get the same keys, with null for missing ones."""
    if any(isinstance(value, list) for value in values):
        filled = iter(as_arrow_writes([each for value in values for each in value or ()]))
        return [value and [next(filled) for _ in value] for value in values]
    keys = dict.fromkeys(key for value in values if isinstance(value, dict) for key in value)
    columns = {key: as_arrow_writes([value and value.get(key) for value in values]) for key in keys}
    return [
        {key: columns[key][at] for key in keys} if isinstance(value, dict) else value
        for at, value in enumerate(values)
    ]


@pytest.mark.parametrize(
    "record",
    [
        chat(*CALLED, tools=json.dumps(TOOLS)),
        chat(*CALLED, tools=[json.dumps(each) for each in FUNCTIONS]),
        chat(*CALLED, tools=[each | {"parameters": json.dumps(each["parameters"])} for each in FUNCTIONS]),
        chat(
            user("Rain?"),
            assistant(None, function_call=RAIN | {"arguments": json.dumps(RAIN["arguments"])}),
            RESULT | {"role": "function", "name": "rain"},
            assistant("Yes"),
            functions=FUNCTIONS,
        ),
        sharegpt(
            *(("human", "Rain?"), ("function_call", json.dumps(RAIN))),
            *(("observation", RESULT["content"]), ("gpt", "Yes")),
            tools=json.dumps(FUNCTIONS),
        ),
        chat(
            user("Rain?"),
            assistant("", tool_calls=[RAIN]),
            {"role": "tool_response", "content": {"wet": True}},
            assistant("Yes"),
            tools=TOOLS,
        ),
    ],
)
def test_tools_and_calls_train_like_openais(record):
    assert example(record) == example(chat(*CALLED, tools=TOOLS))


def test_calls_in_turns_of_their_own_join_the_assistants_turn():
    calls = ({"role": "tool_call", "content": json.dumps(each)} for each in (RAIN, ADD))
    canonical = chat(user("Rain?"), assistant("Wait", tool_calls=[nested(RAIN), nested(ADD)]))
    assert example(chat(user("Rain?"), assistant("Wait"), *calls)) == example(canonical)


def test_an_arrow_export_trains_like_the_records_that_it_was_made_from():
    records = [
        chat(*CALLED, tools=TOOLS),
        chat(user("Add"), assistant(None, tool_calls=[nested(ADD, id="a")]), tools=TOOLS[1:]),
        SKIPPED,
        {"instruction": "Who?", "output": "Tom"},
    ]
    exported = as_arrow_writes(records)
    assert exported[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["count"] is None
    assert list(map(example, exported)) == list(map(example, records))


def test_an_intended_null_is_kept():
    tool = {"name": "f", "parameters": {"properties": {"a": {"default": None}}}}
    call = {"name": "f", "arguments": {"a": None}}
    found = text(example(chat(user("Go"), assistant(None, tool_calls=[call]), tools=[tool])).token_ids)
    assert '"default": null' in found
    assert '{"a": null}' in found


def test_plain_text_is_trained_on_whole_with_one_start_and_one_end_token():
    found = example({"text": "hello a"}, None, BYTE_FALLBACK)
    assert list(found.token_ids) == [*ours(BYTE_FALLBACK).encode("hello a"), 2]
    assert found.learned == ((1, len(found.token_ids)),)
    token_ids = example({"text": "<s>hello a</s>"}, None, BYTE_FALLBACK).token_ids
    assert token_ids.count(1) == 1
    assert token_ids.count(2) == 1


def test_reasoning_and_template_variables_reach_the_template():
    record = chat(
        user("Who?"), assistant("Tom", reasoning_content="Hm"), chat_template_kwargs={"mood": "Glad"}
    )
    found = example(record)
    [(start, end)] = found.learned
    assert text(found.token_ids).startswith("Glad")
    assert text(found.token_ids[start:end]).startswith("(Hm)Tom")
    with pytest.raises(ValidationError, match='"reasoning_content" is not shown'):
        example(chat(*record["messages"]), files(SMOLLM).chat_template)


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (chat(*ONE, rejected_response="Tim"), "rejected_response"),
        ({"prompt": "Who?", "completion": "Tom", "label": False}, "label"),
        (chat(*ONE, kto_tag=False), "kto_tag"),
        ({"text": "A fine day", "label": 1}, "label"),
        (chat(*ONE, images=["a.png"]), "images"),
        (chat(*ONE, documents=[{"text": "Tom did."}]), "documents"),
        (chat(*ONE, weight=0.5), "weight"),
        (chat(*ONE, context="Tom did."), "context"),
        (chat(*ONE, response="Tim"), "response"),
        (chat(SYSTEM, *ONE, system="Be rude"), "system"),
        (chat(user("Who?"), assistant("Tom", loss_scale=2)), "loss_scale"),
        (chat(user("Who?"), assistant("Wait", loss=False), {"role": "tool_call", "content": RAIN}), "loss"),
        (chat(user("Who?", train=True), assistant("Tom")), "train"),
        (chat(user("Who?"), assistant("Tom", train_detail=[{"end_offset": 1}])), "train_detail"),
        (chat(user([{"type": "image_url", "text": ""}]), assistant("Tom")), "image_url"),
        ({"instruction": "Who?", "output": "Tom", "response": "Tim"}, "response"),
        ({"instruction": "Who?", "output": ["Tom", "Tim"]}, "output"),
        ({"instruction": "Who?", "output": "Tom", "choices": ["Tom", "Tim"]}, "choices"),
        ({"instruction": "Who?", "output": "Tom", "reasoning": "Hm"}, "reasoning"),
        ({"prompt": "Who?", "input": "Tom did.", "completion": "Tom"}, "input"),
    ],
)
def test_a_field_that_cannot_be_used_is_refused_by_name(record, name):
    with pytest.raises(ValidationError, match=f'line 1: .*"{name}"'):
        example(record)


def test_without_a_template_only_a_single_question_is_accepted():
    record = {"instruction": "Who?", "context": "Tom did.", "response": "Tom"}
    assert text(example(record, None).token_ids) == "Who?\n\nTom did.\n\nTom<|im_end|>"
    with pytest.raises(ValidationError, match=r'no chat template.*"system"'):
        example(record | {"system": "Be kind"}, None)


_NAMES = """messages prompt completion instruction input output text history system tools segments label role
    content from value weight tool_calls function_call function name arguments parameters type id thinking
    chat_template_kwargs context"""
_KEYS = st.sampled_from(_NAMES.split())
_VALUES = st.recursive(
    st.sampled_from([None, 0, True, "", "a", "[]", "assistant", "tool", "tool_call", user("a"), RAIN]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=6,
)
_FIELDS = st.dictionaries(_KEYS, _VALUES, max_size=2)


@given(_FIELDS, _FIELDS, st.booleans())
def test_any_fields_give_an_example_or_a_refusal(fields, of_answer, is_chat):
    record = chat(user("a"), assistant("b") | of_answer) if is_chat else {"input": "a", "output": "b"}
    try:
        found = example(record | fields)
    except ValidationError as error:
        assert "line 1: " in str(error)  # noqa: PT017
    else:
        assert all(0 < start < end <= len(found.token_ids) for start, end in found.learned)
