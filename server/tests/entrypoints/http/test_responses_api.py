"""/v1/responses, through the openai SDK and against its types, on a model that recites."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

from reciter import serve_reciter
from schemas.replies import refusal
from sdk_types import REPORT, TEMPLATE, WEATHER_SCHEMA, Report, call, events_of, reply_of, thought

ROUTE = "/v1/responses"
KEY, OTHER_KEY = "first-key", "another-tenants-key"
TOOLS = [{"type": "function", "name": name, "parameters": WEATHER_SCHEMA} for name in ("weather", "time")]
OSLO, LIMA = call("weather", city="Oslo"), call("time", city="Lima")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(f"other: {{keys: {OTHER_KEY}}}")
    with serve_reciter(
        TEMPLATE, "--max-total-tokens", "2048", "--api-key", KEY, "--api-keys-file", str(keys)
    ) as it:
        it.http.headers["authorization"] = f"Bearer {KEY}"
        yield it


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def respond(server, script, stream=False, **body):
    """Returns the response. Of a stream, it also checks that the events add up to it."""
    server.recite(script)
    reply = server.http.post(ROUTE, json={"input": "Hi", "stream": stream} | body)
    if not stream:
        return reply_of(Response, reply)
    events = events_of(ResponseStreamEvent, reply)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own[-1].item == item
        assert {event.item.id if hasattr(event, "item") else event.item_id for event in own} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in own) == text_of(item)
    return response


def text_of(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


def outline(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, text_of(item))
        for item in response.output
    ]


@both_ways
def test_thinking_text_and_calls_are_items(server, stream):
    response = respond(server, f"{thought('Two cities.')}Voilà 🦉\n{OSLO}\n{LIMA}", stream, tools=TOOLS)
    assert outline(response) == [
        ("reasoning", "Two cities."),
        ("message", "Voilà 🦉"),
        ("weather", {"city": "Oslo"}),
        ("time", {"city": "Lima"}),
    ]
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert response.output[2].call_id != response.output[3].call_id
    usage = response.usage
    assert usage.input_tokens == len(server.tokenizer.encode(server.prompts[-1]))
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert reply_of(Response, server.http.get(f"{ROUTE}/{response.id}")) == response


def test_a_stream_has_openais_sequence_of_events(server):
    server.recite(f"{thought('Hm.')}Wait.\n{OSLO}")
    reply = server.http.post(ROUTE, json={"input": "Hi", "tools": TOOLS, "stream": True})
    names = [event.type.removeprefix("response.") for event in events_of(ResponseStreamEvent, reply)]

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    assert [name for name, _ in groupby(names)] == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]


@both_ways
def test_the_sdk_finishes_a_tool_loop_with_structured_output(server, client, stream):
    def ask(**request):
        request |= {"model": "any", "tools": TOOLS, "text_format": Report}
        if not stream:
            return client.responses.parse(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    server.recite(thought("Look it up.") + OSLO, thought("Done.") + REPORT.model_dump_json())
    first = ask(input="Weather?", instructions="Be brief.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "21 degrees"}
    assert ask(input=[result], previous_response_id=first.id).output_parsed == REPORT
    assert "Be brief." not in server.prompts[-1]  # as at OpenAI, instructions are not inherited
    assert all(text in server.prompts[-1] for text in ("Weather?", "Look it up.", OSLO, "21 degrees"))


def test_every_way_to_send_a_history_gives_the_prompt_of_the_same_chat(server):
    question = {"role": "user", "content": "Weather?"}
    script = f"{thought('Look it up.')}Wait.\n{OSLO}"
    first = respond(server, script, input=[question], tools=TOOLS, include=["reasoning.encrypted_content"])
    reasoning, *rest = output = [item.to_dict() for item in first.output]
    call_id = rest[-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "21"}
    calls = [{"id": call_id, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    messages = [
        question,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look it up.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": "21"},
    ]
    tools = [
        {"type": "function", "function": {"name": t["name"], "parameters": WEATHER_SCHEMA}} for t in TOOLS
    ]
    assert server.http.post("/v1/chat/completions", json={"messages": messages, "tools": tools}).is_success
    wanted, bare = server.prompts[-1], {"type": "reasoning", "summary": []}
    for earlier in (
        output,
        [bare | {"encrypted_content": reasoning["encrypted_content"]}, *rest],
        [bare | {"id": reasoning["id"]}, *rest],
        [bare | {"summary": [{"type": "summary_text", "text": "Look it up."}]}, *rest],
        [{"type": "item_reference", "id": item["id"]} for item in output],
        [{"id": item["id"]} for item in output],
    ):
        respond(server, "", input=[question, *earlier, result], tools=TOOLS)
        assert server.prompts[-1] == wanted
    respond(server, "", input=[result], previous_response_id=first.id, tools=TOOLS)
    assert server.prompts[-1] == wanted


@pytest.mark.parametrize(
    ("fields", "script", "names"),
    [
        ({"tool_choice": "required"}, f"{OSLO}\n{LIMA}", ["weather", "time"]),
        ({"parallel_tool_calls": False}, f"{OSLO}\n{LIMA}", ["weather"]),
        ({"tool_choice": {"type": "function", "name": "time"}}, f"{LIMA}\n{LIMA}", ["time"]),
        (
            {"tool_choice": {"type": "allowed_tools", "tools": [TOOLS[1]]}},
            f"{LIMA}\n{LIMA}",
            ["time", "time"],
        ),
        ({"tool_choice": "none"}, OSLO, []),
    ],
)
def test_the_tool_choice_binds(server, fields, script, names):
    response = respond(server, script, tools=TOOLS, **fields)
    assert [item.name for item in response.output if item.type == "function_call"] == names


def test_a_function_keeps_its_namespace(server):
    tools = [{"type": "namespace", "name": "sky", "description": "About the sky.", "tools": TOOLS}]
    script = call("sky__weather", city="Oslo")
    first = respond(server, script, tools=tools)
    assert [(item.namespace, item.name) for item in first.output] == [("sky", "weather")]
    assert server.prompts[-1].count("About the sky.") == 1
    respond(server, "", previous_response_id=first.id, tools=tools)
    assert script in server.prompts[-1]


@both_ways
@pytest.mark.parametrize(
    ("script", "kind"),
    [(thought("x y " * 40), "reasoning"), (call("time", city="x y " * 40), "function_call")],
)
def test_the_length_limit_leaves_the_response_incomplete(server, stream, script, kind):
    response = respond(server, script, stream, tools=TOOLS, max_output_tokens=60)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in response.output] == [(kind, "incomplete")]
    assert response.usage.output_tokens == 60
    assert respond(server, "Sorry.", previous_response_id=response.id, tools=TOOLS).output_text == "Sorry."


@both_ways
def test_an_empty_answer_is_an_empty_message(server, stream):
    assert outline(respond(server, "", stream)) == [("message", "")]


@both_ways
def test_logprobs_cover_the_text_and_not_the_thinking(server, stream):
    response = respond(server, thought("Hm.") + "An 🦉.", stream, top_logprobs=2)
    logprobs = response.output[1].content[0].logprobs
    assert bytes(byte for each in logprobs for byte in each.bytes).decode() == "An 🦉."
    assert {len(each.top_logprobs) for each in logprobs} == {2}


def test_instructions_become_one_system_message_and_no_effort_turns_thinking_off(server):
    roles = ("developer", "user", "system", "assistant")
    items = [{"role": role, "content": [{"type": "input_text", "text": role.upper()}]} for role in roles]
    respond(server, "Hi", input=items, instructions="FIRST", reasoning={"effort": "none"})
    assert server.prompts[-1] == (
        "<|open|>system\nFIRST\n\nDEVELOPER<|close|><|open|>user\nUSER\n\nSYSTEM<|close|>"
        "<|open|>assistant\nASSISTANT<|close|><|open|>assistant\n<think>\n\n</think>\n\n"
    )


def test_tokens_are_counted_and_a_repeated_prompt_is_cached(server, client):
    request = {"input": "Count me. " * 30, "tools": TOOLS, "cache_salt": "counted"}
    first, second = (respond(server, "Hi", **request).usage for _ in range(2))
    assert first.input_tokens_details.cached_tokens == 0 < second.input_tokens_details.cached_tokens
    count = client.responses.input_tokens.count(input=request["input"], tools=TOOLS)
    assert count.input_tokens == first.input_tokens == second.input_tokens


def test_input_items_come_in_pages(server, client):
    first = respond(server, thought("Hm.") + OSLO, input="One", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "21"}
    items = [result, {"role": "assistant", "content": "Two"}, {"role": "user", "content": "Three"}]
    second = respond(server, "Four", input=items, previous_response_id=first.id)
    page = reply_of(ResponseItemList, server.http.get(f"{ROUTE}/{second.id}/input_items"))
    kinds = ["message", "reasoning", "function_call", "function_call_output", "message", "message"]
    assert [item.type for item in reversed(page.data)] == kinds
    paged = client.responses.input_items.list(second.id, limit=4, order="asc")
    assert [item.id for item in paged] == [item.id for item in reversed(page.data)]
    for query in "limit=0", "after=other", "order=up":
        assert query.split("=")[0] in refusal(server.http.get(f"{ROUTE}/{second.id}/input_items?{query}"))


@pytest.mark.parametrize("cause", ["another key", "not stored", "deleted"])
def test_a_response_is_out_of_reach(server, client, cause):
    response = respond(server, "Secret", store=cause != "not stored")
    if cause == "deleted":
        client.responses.delete(response.id)
    reader = client.with_options(api_key=OTHER_KEY if cause == "another key" else KEY).responses
    for read in reader.retrieve, reader.input_items.list, reader.delete:
        with pytest.raises(openai.NotFoundError, match="No such response"):
            read(response.id)
    with pytest.raises(openai.NotFoundError, match="names no stored item"):
        reader.create(input=[{"id": response.output[0].id}])
    with pytest.raises(openai.BadRequestError) as raised:
        reader.create(input="Go on", previous_response_id=response.id)
    assert (raised.value.code, raised.value.param) == ("previous_response_not_found", "previous_response_id")
    if cause == "another key":
        assert client.responses.retrieve(response.id).output_text == "Secret"


def user(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"background": True}, "`background`"),
        ({"conversation": "conv_1"}, "`conversation`"),
        ({"prompt": {"id": "pmpt_1"}}, "`prompt`"),
        ({"context_management": [{"type": "compaction"}]}, "`context_management`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"reasoning": {"mode": "pro"}}, "`reasoning.mode`"),
        ({"max_tokens": 5}, "`max_tokens`"),
        ({"max_output_tokens": 0}, "`max_output_tokens`"),
        ({"tools": [{"type": "web_search"}]}, "`tools[0]` of type `web_search`"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "`tools[0].name`"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "`tool_choice`"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "`text.format`"),
        ({"input": []}, "`input` cannot be empty"),
        ({"input": [{"content": "Hi"}]}, "`input[0].role`"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "`input[0]` of type `web_search_call`"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "`input[0].call_id`"),
        ({"input": [{"type": "reasoning", "encrypted_content": "tgi1:?"}]}, "thinking is damaged"),
        (user({"type": "input_file", "file_id": "f"}), "`input[0].content[0]` of type `input_file`"),
        (user({"type": "input_image", "file_id": "f"}), "`file_id`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named):
    assert named in refusal(server.http.post(ROUTE, json={"input": "Hi", "stream": True} | fields))


def test_a_prompt_that_is_too_long_has_openais_code(client):
    with pytest.raises(openai.BadRequestError, match="`input` must have at most") as raised:
        client.responses.create(input="x y " * 2000)
    assert raised.value.code == "context_length_exceeded"
