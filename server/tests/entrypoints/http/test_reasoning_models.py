"""Thinking and native tool calls through a real server, on a checkpoint that recites families' answers."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from native_answers import LAMP, NATIVE, PING, STEPS, THOUGHT, TOOLS, families, native_answer
from reciter import serve_reciter
from scripted_answers import QUESTION, family

OWN = "reasoning and tools"
NAMED = {"type": "function", "function": {"name": "set_lamp"}}
# One family for each syntax runs by default.
QUICK = (OWN, "Qwen3.5.jinja", "Gemma-4.jinja", "gpt-oss.jinja", "Llama-4-pythonic.jinja")
OTHERS = [
    pytest.param(*each.values, marks=[*each.marks, pytest.mark.release])
    for each in families(name for name in NATIVE if name not in QUICK)
]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)


@pytest.fixture(scope="module")
def server():
    with serve_reciter(OWN) as server:
        yield server


def chat(server, script, *, stream=False, messages=(QUESTION,), **fields):
    """Returns the reply. A stream is joined by openai's own helper, and each of its chunks is validated."""
    server.recite(script)
    body = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 400}
    with client_of(server) as client:
        if not stream:
            reply = client.chat.completions.with_raw_response.create(**body, extra_body=fields)
            return ChatCompletion.model_validate_json(reply.text, strict=True)
        usage = {"include_usage": True}
        with client.chat.completions.stream(**body, stream_options=usage, extra_body=fields) as events:
            for event in events:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate_json(event.chunk.to_json(), strict=True)
            return events.current_completion_snapshot


def parts(reply):
    message = reply.choices[0].message
    reasoning = getattr(message, "reasoning", "")
    assert getattr(message, "reasoning_content", "") == reasoning
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    return reasoning, message.content or "", calls


@pytest.mark.parametrize("name", [*families(QUICK), *OTHERS])
def test_a_familys_thoughts_and_calls_come_back_whole_and_streamed(name):
    cases = [
        ("auto", "Let me see.", [LAMP, PING]),
        ("auto", "No need.", []),
        ("required", "", [STEPS, PING]),
        (NAMED, "", [LAMP]),
    ]
    with serve_reciter(name) as server:
        for choice, text, calls in cases:
            written, wanted = native_answer(name, THOUGHT, text, calls)
            split = family(name).encode(written, seed=None if name == "Gemma-3.jinja" else 1)
            for stream, script in (False, written), (True, split):
                reply = chat(
                    server, script, stream=stream, tools=TOOLS, tool_choice=choice, reasoning_effort="high"
                )
                assert parts(reply) == wanted
                assert bool(reply.usage.completion_tokens_details.reasoning_tokens) == bool(wanted[0])
        # The reply goes back as it came.
        message = reply.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It glows."}
        written, wanted = native_answer(name, "Fine.", "Done.")
        messages = [QUESTION, message.to_dict(), result]
        assert parts(chat(server, written, messages=messages, tools=TOOLS, reasoning_effort="high"))[
            1
        ].endswith("Done.")
        assert "It glows." in server.prompts[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_is_counted_and_can_be_left_out(server, stream):
    script = "<think>xxxxx</think>Yes."
    reply = chat(server, script, stream=stream)
    assert parts(reply) == ("xxxxx", "Yes.", [])
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    assert reply.usage.completion_tokens == len(server.tokenizer.encode(script)) + 1
    assert parts(chat(server, script, stream=stream, include_reasoning=False)) == ("", "Yes.", [])


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
    ],
)
def test_each_clients_switch_turns_thinking_off(server, fields):
    assert parts(chat(server, "Yes.", **fields)) == ("", "Yes.", [])
    assert server.prompts[-1].endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 3},
        {"reasoning": {"max_tokens": 3}},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
    ],
)
def test_a_budget_ends_the_thinking(server, fields):
    # The marker's two tokens replace the script's fourth and fifth.
    reply = chat(server, "<think>xxxxxYes.", **fields)
    assert parts(reply) == ("xxx", "Yes.", [])
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3


def test_a_schema_binds_only_after_the_thinking(server):
    class City(pydantic.BaseModel):
        name: str

    server.recite('<think>\nNot JSON: <tool_call>\n</think>\n\n{"name": "Oslo"}')
    with client_of(server) as client:
        reply = client.chat.completions.parse(
            model="any", messages=[QUESTION], response_format=City, temperature=0
        )
    assert reply.choices[0].message.parsed == City(name="Oslo")
    assert reply.choices[0].message.reasoning == "Not JSON: <tool_call>"


def test_an_answer_that_ends_while_thinking_can_be_sent_back_or_continued(server):
    [choice] = chat(server, "<think>" + "x" * 500).choices
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning) == (
        "length",
        "",
        "x" * 399,
    )
    earlier = {"role": "assistant", "content": None, "reasoning": "Hm."}
    assert parts(chat(server, "Yes.", messages=[QUESTION, earlier, QUESTION])) == ("", "Yes.", [])
    for prefill, wanted in ("<think>So", (" it is.", "Yes.", [])), ("So", ("", " it is.</think>Yes.", [])):
        messages = [QUESTION, {"role": "assistant", "content": prefill}]
        assert parts(chat(server, " it is.</think>Yes.", messages=messages)) == wanted


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reasoning_effort": "lots"}, "must be one of none, minimal"),
        ({"thinking_token_budget": -2}, "must be >= 0"),
    ],
)
def test_a_bad_setting_for_thinking_is_refused(server, fields, cause):
    with pytest.raises(openai.UnprocessableEntityError, match=cause):
        chat(server, "", **fields)
