"""/v1/messages, through the anthropic SDK and against its types, on a model that recites."""

from itertools import groupby

import anthropic
import msgspec
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

from reciter import serve_reciter
from sdk_types import REPORT, TEMPLATE, WEATHER_SCHEMA, Report, call, events_of, reply_of, thought
from tgi_server.entrypoints.http.anthropic.request import read_chat
from tgi_server.entrypoints.http.anthropic.schema import MessagesRequest

ROUTE = "/v1/messages"
KEY = "s3cret-Key"
CONTEXT = 2048
HI = {"model": "claude-any", "max_tokens": 400, "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"name": name, "input_schema": WEATHER_SCHEMA} for name in ("weather", "time")]
OSLO, LIMA = call("weather", city="Oslo"), call("time", city="Lima")
both_ways = pytest.mark.parametrize("ask", ["whole", "streamed"], indirect=True)


@pytest.fixture(scope="module")
def server():
    with serve_reciter(TEMPLATE, "--max-total-tokens", str(CONTEXT), "--api-key", KEY) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def ask(request, server, client):
    """Gives the function that returns the message for a script, from the SDK's helper if it is streamed."""

    def ask(script, **fields):
        server.recite(script)
        if getattr(request, "param", "whole") == "whole":
            return reply_of(Message, server.http.post(ROUTE, json=HI | fields))
        with client.messages.stream(**HI, extra_body=fields) as stream:
            stream.response.read()
            events_of(RawMessageStreamEvent, stream.response)
            return stream.get_final_message()

    return ask


def outline(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def turn(role, *blocks):
    return {"role": role, "content": [text(each) if isinstance(each, str) else each for each in blocks]}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


@both_ways
def test_thinking_text_and_calls_are_blocks(server, ask):
    message = ask(f"{thought('Two cities.')}Voilà 🦉\n{OSLO}\n{LIMA}", tools=TOOLS)
    assert outline(message) == [
        ("thinking", "Two cities."),
        ("text", "Voilà 🦉"),
        ("weather", {"city": "Oslo"}),
        ("time", {"city": "Lima"}),
    ]
    assert message.content[0].signature
    assert (message.stop_reason, message.stop_sequence) == ("tool_use", None)
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == len(
        server.tokenizer.encode(server.prompts[-1])
    )
    assert 0 < usage.output_tokens_details.thinking_tokens < usage.output_tokens


def test_a_stream_has_anthropics_sequence_of_events(server):
    server.recite(f"{thought('Hm.')}Wait.\n{OSLO}")
    reply = server.http.post(ROUTE, json=HI | {"tools": TOOLS, "stream": True})
    names = [
        (
            event.delta.type if event.type == "content_block_delta" else event.type,
            getattr(event, "index", None),
        )
        for event in events_of(RawMessageStreamEvent, reply)
    ]

    def block(index, *deltas):
        return [(name, index) for name in ("content_block_start", *deltas, "content_block_stop")]

    assert [name for name, _ in groupby(names)] == [
        ("message_start", None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_runner_finishes_a_tool_loop_with_structured_output(server, client, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Returns the temperature."""
        return f"21 degrees in {city}"

    server.recite(thought("Look it up.") + OSLO, thought("Done.") + REPORT.model_dump_json())
    runner = client.beta.messages.tool_runner(**HI, tools=[weather], output_format=Report, stream=stream)
    assert runner.until_done().parsed_output == REPORT
    assert all(each in server.prompts[-1] for each in ("Look it up.", OSLO, "21 degrees in Oslo"))


@pytest.mark.parametrize(
    ("ask", "display", "shown"),
    [("whole", "summarized", "Look it up."), ("whole", "omitted", ""), ("streamed", "omitted", "")],
    indirect=["ask"],
)
def test_a_history_gives_the_prompt_of_the_same_chat(server, ask, display, shown):
    settings = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    first = ask(f"{thought('Look it up.')}Wait.\n{OSLO}", **settings)
    assert first.content[0].thinking == shown
    call_id = first.content[-1].id
    result = {"type": "tool_result", "tool_use_id": call_id, "content": [text("No"), text("data")]}
    earlier = turn("assistant", *(block.to_dict() for block in first.content))
    ask("", messages=[*HI["messages"], earlier, turn("user", result | {"is_error": True}, "So?")], **settings)
    calls = [{"id": call_id, "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    messages = [
        *HI["messages"],
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look it up.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": "The tool failed.\n\nNo\n\ndata"},
        {"role": "user", "content": "So?"},
    ]
    tools = [
        {"type": "function", "function": {"name": tool["name"], "parameters": WEATHER_SCHEMA}}
        for tool in TOOLS
    ]
    assert server.http.post("/v1/chat/completions", json={"messages": messages, "tools": tools}).is_success
    assert server.prompts[-1] == server.prompts[-2]


@pytest.mark.parametrize(
    ("choice", "script", "names"),
    [
        ({"type": "any"}, f"{OSLO}\n{LIMA}", ["weather", "time"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, f"{OSLO}\n{LIMA}", ["weather"]),
        ({"type": "tool", "name": "time"}, f"{LIMA}\n{LIMA}", ["time"]),
        ({"type": "none"}, OSLO, []),
    ],
)
def test_the_tool_choice_binds(ask, choice, script, names):
    message = ask(script, tools=TOOLS, tool_choice=choice)
    assert [block.name for block in message.content if block.type == "tool_use"] == names


@both_ways
def test_each_ending_has_its_stop_reason(ask):
    def ending(script, **fields):
        message = ask(script, **fields)
        return outline(message), message.stop_reason, message.stop_sequence

    assert ending("One") == ([("text", "One")], "end_turn", None)
    assert ending("") == ([], "end_turn", None)
    assert ending("One; two", stop_sequences=["!", ";"]) == ([("text", "One")], "stop_sequence", ";")
    assert ending("One", max_tokens=0) == ([], "max_tokens", None)
    assert ending(call("time", city="x y " * 40), tools=TOOLS, max_tokens=60) == (
        [("time", {})],
        "max_tokens",
        None,
    )


@pytest.mark.parametrize("max_tokens", [100, 32000])
def test_max_tokens_may_exceed_the_context(server, client, max_tokens):
    messages = [turn("user", "x" * (CONTEXT - 60))]
    room = CONTEXT - client.messages.count_tokens(model="any", messages=messages).input_tokens
    server.recite("x y " * room)
    body = {"messages": messages, "max_tokens": max_tokens}
    message = reply_of(Message, server.http.post(ROUTE, json=body))
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", room)


def test_thinking_is_turned_off_or_held_to_its_budget(server, ask):
    ask("Hi", thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert server.prompts[-1].endswith("<think>\n\n</think>\n\n")
    message = ask(thought("x y " * 6) + "Hi", thinking={"type": "enabled", "budget_tokens": 10})
    assert message.content[0].type == "thinking"
    assert 10 <= message.usage.output_tokens_details.thinking_tokens < 15


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "adaptive"}}, "high"),
        ({"output_config": {"effort": "low"}}, "low"),
        ({"messages": [turn("user", "Hi"), turn("system") | {"output_config": {"effort": "max"}}]}, "max"),
    ],
)
def test_the_effort_reaches_the_chat(fields, effort):
    assert read_chat(msgspec.convert(HI | fields, MessagesRequest)).reasoning_effort == effort


def test_a_final_assistant_message_is_continued(server, ask):
    message = ask(" is blue.", messages=[turn("user", "Colour?"), turn("assistant", "The sky")])
    assert server.prompts[-1].endswith("<|open|>assistant\nThe sky")
    assert outline(message) == [("text", " is blue.")]


def test_claude_codes_requests_share_a_cached_prefix(server):
    def send(billing, *later):
        system = [text(f"x-anthropic-billing-header: cch={billing};"), text("Be useful. " * 30)]
        body = {
            "model": "claude-opus",
            "max_tokens": 64000,
            "system": [*system, text("Be brief.", cache_control={"type": "ephemeral", "ttl": "1h"})],
            "messages": [turn("user", "Hi"), {"role": "system", "content": "9 tokens left"}, *later],
            "tools": [tool | {"defer_loading": True, "eager_input_streaming": True} for tool in TOOLS],
            "cache_salt": "apart from the other tests",
            "metadata": {"user_id": "someone"},
            "thinking": {"type": "adaptive"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        server.recite("Hello")
        usage = reply_of(Message, server.http.post(f"{ROUTE}?beta=true", json=body)).usage
        count = reply_of(MessageTokensCount, server.http.post(f"{ROUTE}/count_tokens?beta=true", json=body))
        assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
        return usage

    assert send(1).cache_read_input_tokens == 0
    second = send(2, turn("assistant", "Hello"), turn("user", "More"), turn("system", "8 tokens left"))
    assert second.cache_read_input_tokens > second.input_tokens
    assert server.prompts[-1].startswith(server.prompts[-2])
    assert "8 tokens left" in server.prompts[-1]


def user(*blocks):
    return {"messages": [turn("user", *blocks)]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "`max_tokens`"),
        ({"temperature": -1}, "`temperature`"),
        ({"messages": [], "system": "Hi"}, "`messages` cannot be empty"),
        ({"mcp_servers": [{"type": "url"}]}, "`mcp_servers`"),
        ({"container": "c"}, "`container`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`compact_20260112`"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "`thinking.budget_tokens`"),
        ({"tools": [{"type": "web_search_20250305"}]}, "`tools[0]` of type `web_search_20250305`"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "`name`"),
        ({"output_format": {"type": "json_schema", "schema": {"type": "owl"}}}, "`output_format`"),
        (user({"type": "search_result", "source": "s"}), "`messages[0].content[0]` of type `search_result`"),
        (user({"type": "document", "source": {"type": "base64", "data": ""}}), "must be of type `text`"),
        (user({"type": "image", "source": {"type": "file"}}), "`messages[0].content[0].source`"),
        (user({"type": "tool_use", "id": "1", "name": "f"}), "an assistant's message"),
        (user({"type": "tool_result"}), "`tool_use_id`"),
        (user("x y " * CONTEXT), "prompt is too long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named):
    error = reply_of(ErrorResponse, server.http.post(ROUTE, json=HI | fields | {"stream": True}), 400).error
    assert error.type == "invalid_request_error"
    assert named in error.message


def test_other_failures_have_anthropics_form(server, client):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="other").messages.create(**HI)
    assert reply_of(ErrorResponse, server.http.post(f"{ROUTE}/batches"), 404).error.type == "not_found_error"
    assert "Content-Type" in reply_of(ErrorResponse, server.http.post(ROUTE), 400).error.message


def test_a_prompt_that_is_too_long_can_be_counted(client):
    assert client.messages.count_tokens(model="any", **user("x y " * CONTEXT)).input_tokens > CONTEXT
