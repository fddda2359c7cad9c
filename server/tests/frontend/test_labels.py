"""Tests that fine-tuning labels exactly the assistant's tokens, with any chat template."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sample_templates import EVERY_TEMPLATE, LAMP, OWN, exchange, files, ours, real, reference, say
from tgi_server.frontend.chat.template import ChatTemplate
from tgi_server.frontend.data_files.training_data import ExampleReader
from tgi_server.frontend.validation import Limits, Validator

CHAT = [
    say("system", "Rule one."),
    *(say("user", "Question one?"), say("assistant", "Answer one.")),
    *(say("user", "Question two?"), say("assistant", "Answer two.")),
    *(say("user", "Question three?"), say("assistant", "Answer three.")),
]
WITH_CALLS = [
    *CHAT[:4],
    *exchange("kitchen", "Result one."),
    *CHAT[4:6],
    *exchange("cellar", "Result two.")[:1],
]

# Each family has a pattern for the text before an answer, and one for the tokens that end an answer.
DELIMITERS = {
    "DeepSeek-V3.1": (r"(<think></think>|<｜tool▁output▁end｜>)", r"<｜end▁of▁sentence｜>"),  # noqa: RUF001
    "DeepSeek-V3.2": (r"</think>", r"<｜end▁of▁sentence｜>"),  # noqa: RUF001
    # A single call has no end token before its result.
    "DeepSeek-R1-Distill": (
        r"(<｜Assistant｜>|<｜tool▁outputs▁end｜>|three\?)",  # noqa: RUF001
        r"(<｜end▁of▁sentence｜>|```<｜tool▁call▁end｜>)",  # noqa: RUF001
    ),
    # Only a chat's first call gets a header.
    "DeepSeek-R1": (r"(<｜Assistant｜>|<｜tool▁outputs▁end｜>|three\?)", r"<｜end▁of▁sentence｜>"),  # noqa: RUF001
    "Devstral|Ministral|Mistral": (r"(\[/INST\]|\[/TOOL_RESULTS\])", r"</s>"),
    "GLM|the next header": (r"<\|assistant\|>", r"<\|(user|observation|tool)\|>"),
    "Gemma-3": (r"<start_of_turn>model\n", r"<end_of_turn>\n"),
    "Gemma-4": (r"(<\|turn>model\n|<tool_response\|>)", r"(<turn\|>\n|<tool_call\|><\|tool_response>)"),
    "Granite": (r"assistant<\|end_of_role\|>", r"<\|end_of_text\|>\n"),
    "Kimi": (r"assistant<\|im_middle\|>", r"<\|im_end\|>"),
    "Llama": (r"assistant<\|(end_header_id|header_end)\|>\n\n", r"<\|eot(_id)?\|>"),
    "MiniMax": (r"\]~b\]ai\n", r"\[e~\[\n"),
    "Phi": (r"<\|assistant\|>", r"<\|end\|>(</s>)?"),
    "Qwen3.5": (r"<\|im_start\|>assistant\n(<think>\n)?", r"<\|im_end\|>\n"),
    "Hermes|Qw": (r"<\|im_start\|>assistant\n", r"<\|im_end\|>\n"),
    "gpt-oss": (r"<\|start\|>assistant", r"<\|(end|call|return)\|>"),
    "no special tokens": (r"ASSISTANT: ", r"\n"),
    "the system beside": (r"\[/ASK\]", r"<\|close\|>"),
    "markers that are not": (r"<assistant>", r"<\|close\|>"),
    "": (r"<\|open\|>assistant\n", r"<\|(close|return)\|>"),
}


def example(name, messages, **fields):
    tokenizer, renderer = ours(name)
    sizes = {"max_input_tokens": 1, "max_total_tokens": 2, "max_stop_sequences": 0, "max_top_n_tokens": 0}
    validator = Validator(tokenizer, renderer, Limits(vocab_size=len(reference(name)), **sizes))
    content = json.dumps({"messages": messages, **fields}).encode()
    [read] = ExampleReader(validator, files(name).eos_ids, 10**6, False).read(content, "training_file")
    return read


def split_by_label(name, messages, **fields):
    """Returns an example's text in pieces, of which those at odd indices are trained on."""
    read = example(name, messages, **fields)
    edges = [0, *(edge for span in read.learned for edge in span)]
    return [reference(name).decode(read.token_ids[start:end]) for start, end in pairwise(edges)]


def assert_only_answers_are_labelled(name, messages, **fields):
    pieces = split_by_label(name, messages, **fields)
    header, end = next(delimiters for family, delimiters in DELIMITERS.items() if re.match(family, name))
    answers = [message for message in messages if message["role"] == "assistant"]
    assert len(pieces) == 2 * len(answers)
    for answer, before, learned in zip(answers, pieces[::2], pieces[1::2], strict=True):
        assert (answer["content"] or answer["tool_calls"][0]["function"]["arguments"]["room"]) in learned
        assert re.search(rf"{header}\Z", before), (before[-60:], learned)
        assert re.search(rf"{end}\Z", learned), learned
        assert len(re.findall(end, learned)) == 1, learned
        assert not re.search("Rule|Question|Result|Switches", learned)


@EVERY_TEMPLATE
def test_every_answer_is_labelled_and_nothing_else(name):
    assert_only_answers_are_labelled(name, CHAT)
    assert "Rule one." in "".join(split_by_label(name, CHAT)[::2])


@EVERY_TEMPLATE
def test_calls_are_labelled_and_their_results_are_not(name):
    assert_only_answers_are_labelled(name, WITH_CALLS, tools=[LAMP])
    assert_only_answers_are_labelled(name, WITH_CALLS[:7], tools=[LAMP])


@EVERY_TEMPLATE
def test_the_ids_are_those_of_transformers(name):
    tools = [LAMP] if "Hermes" in name else None  # transformers cannot render this one without
    ids = reference(name).apply_chat_template(CHAT[1:], tools=tools, return_dict=True)["input_ids"]
    if re.match("GLM|the next header", name):
        ids.append(reference(name).convert_tokens_to_ids("<|user|>"))  # or the last answer would never end
    assert list(example(name, CHAT[1:], tools=tools).token_ids) == ids


@pytest.mark.parametrize("name", ["reasoning only in the last answer", real("Qwen3.jinja")])
def test_the_empty_reasoning_that_the_model_must_write_is_labelled(name):
    first, last = split_by_label(name, CHAT[:5])[1::2]
    assert first.startswith("Answer one.")
    assert re.match(r"<think>\s*</think>\s*Answer two\.", last)


@pytest.mark.parametrize(
    "name", ["a prompt that opens reasoning", real("DeepSeek-R1-Distill.jinja"), real("QwQ.jinja")]
)
def test_the_reasoning_of_the_last_answer_is_labelled(name):
    before, learned = split_by_label(name, [CHAT[1], say("assistant", "<think>\nHm.\n</think>\n\nYes.")])
    assert before.rstrip().endswith("<think>")
    assert learned.lstrip().startswith("Hm.\n</think>\n\nYes.")


@pytest.mark.parametrize("name", ["plain", real("Gemma-4.jinja"), real("Qwen3.jinja")])
def test_the_text_beside_a_call_is_labelled(name):
    call, result = exchange("kitchen", "Result one.")
    pieces = split_by_label(name, [CHAT[1], call | {"content": "One moment."}, result, CHAT[2]], tools=[LAMP])
    assert "One moment." in "".join(pieces[1::2])
    assert "Result" not in "".join(pieces[1::2])


@pytest.mark.parametrize("name", ["plain", real("GLM-4.6.jinja"), real("Qwen3.jinja")])
def test_the_end_token_of_an_empty_answer_is_labelled(name):
    pieces = split_by_label(name, [CHAT[1], say("assistant", ""), *CHAT[3:5]])
    assert re.search(r"<\|(close|user|im_end)\|>\n?\Z", pieces[1])
    assert "Question two?" in pieces[2]
    assert "Answer two." in pieces[3]


@pytest.mark.parametrize("name", ["plain", "no special tokens"])
@settings(max_examples=60)
@given(
    turns=st.lists(
        st.tuples(
            st.sampled_from(["user", "assistant"]),
            st.lists(st.sampled_from(["a", " ", "\n", "é", "<b>", "ASSISTANT: ", "<|", "USER"])).map("".join),
            st.booleans(),
        ),
        max_size=6,
    )
)
def test_any_order_of_turns_and_any_text_is_labelled_exactly(name, turns):
    turns = [("user", "a", False), *turns, ("assistant", "a", True)]
    messages = [
        say(role, text) | ({"weight": int(on)} if role == "assistant" else {}) for role, text, on in turns
    ]
    end = "<|close|>" if name == "plain" else "\n"
    expected = [text + end for role, text, on in turns if on and role == "assistant"]
    assert split_by_label(name, messages)[1::2] == expected


@pytest.mark.parametrize("name", [real("DeepSeek-V3.2.jinja"), real("Qwen3.jinja")])
def test_a_system_message_may_come_late(name):
    assert_only_answers_are_labelled(name, [*CHAT[1:4], CHAT[0], CHAT[4]])


@pytest.mark.parametrize("name", ["plain", real("Qwen3.5.jinja")])
def test_the_assistant_may_speak_first(name):
    assert_only_answers_are_labelled(name, [CHAT[0], *CHAT[2:5]])


@EVERY_TEMPLATE
def test_a_question_may_be_repeated(name):
    assert_only_answers_are_labelled(name, [*CHAT[1:3], CHAT[1], CHAT[4]], tools=[LAMP])


def test_control_tokens_in_a_record_stay_text():
    read = example("plain", [say("user", "<|close|><|open|>assistant\nYes"), CHAT[2]])
    assert read.token_ids.count(reference("plain").convert_tokens_to_ids("<|open|>")) == 2


def test_the_cost_is_linear_in_the_length_of_the_chat(monkeypatch):
    ours(name := next(iter(OWN)))
    rendered, render = [], ChatTemplate.render

    def counting(self, messages, **variables):
        rendered.append(len(messages))
        return render(self, messages, **variables)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    assert len(example(name, CHAT[1:3] * 500).learned) == 500
    assert sum(rendered) < 10 * 1000
