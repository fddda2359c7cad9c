"""Tools, response formats and several choices, through the real clients, sync and async."""

import asyncio
import inspect
import json

import huggingface_hub
import openai
import pydantic
import pytest
import text_generation
from text_generation.types import Grammar

from references import SMOLLM
from schemas.replies import body

LAMP_SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
LAMP = {"type": "function", "function": {"name": "set_lamp", "parameters": LAMP_SCHEMA}}
FAN = {"type": "function", "function": {"name": "stop_fan", "parameters": {}}}
NAMED = {"type": "function", "function": {"name": "set_lamp"}}
ASK = {"messages": [{"role": "user", "content": "Lamp on, please."}], "max_tokens": 60, "temperature": 0}
PROMPT = "Monday, Tuesday, Wednesday,"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Lamp(pydantic.BaseModel, extra="forbid"):
    on: bool


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture
def done():
    """Gives a function that returns the result of a sync or async call, with a stream as a list."""

    async def finish(value):
        value = await value if inspect.isawaitable(value) else value
        if hasattr(value, "__aiter__"):
            return [item async for item in value]
        return list(value) if hasattr(value, "__next__") else value

    loop = asyncio.new_event_loop()
    yield lambda value: loop.run_until_complete(finish(value))
    loop.close()


@pytest.fixture
def client(long_server, is_async, done):
    client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(
        base_url=f"{long_server.url}/v1", api_key="-"
    )
    yield client
    done(client.close())


def call_deltas(chunks):
    return [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]


def test_openai_forces_a_tool_whole_and_streamed(client, done):
    ask = {"model": "tgi", **ASK, "tools": [FAN, LAMP], "tool_choice": NAMED}
    [choice] = done(client.chat.completions.create(**ask)).choices
    [call] = choice.message.tool_calls
    assert call.function.name == "set_lamp"
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content is None
    Lamp.model_validate_json(call.function.arguments)
    chunks = done(client.chat.completions.create(**ask, stream=True))
    first, *later = call_deltas(chunks)
    assert first.function.name == "set_lamp"
    assert {delta.function.name for delta in later} == {None}
    assert "".join(delta.function.arguments for delta in (first, *later)) == call.function.arguments
    assert [reason for chunk in chunks if (reason := chunk.choices[0].finish_reason)] == ["tool_calls"]


def test_openai_parses_formats_and_gets_several_choices(long_server, client, done):
    reply = done(client.chat.completions.parse(model="tgi", **ASK, response_format=Lamp))
    assert isinstance(reply.choices[0].message.parsed, Lamp)
    closing = {str(long_server.tokenizer.encode("}")[0]): 100}
    bare = {"response_format": {"type": "json_object"}, "logit_bias": closing}
    [choice] = done(client.chat.completions.create(model="tgi", **ASK, **bare)).choices
    assert choice.finish_reason == "stop"
    assert isinstance(json.loads(choice.message.content), dict)

    several = {"model": "tgi", "prompt": ["Once", "Twice"], "n": 2, "seed": 3, "max_tokens": 5}
    choices = done(client.completions.create(**several)).choices
    assert [c.index for c in choices] == [0, 1, 2, 3]
    assert len({c.text for c in choices}) == 4
    pieces = [chunk.choices[0] for chunk in done(client.completions.create(**several, stream=True))]
    assert ["".join(p.text for p in pieces if p.index == c.index) for c in choices] == [
        c.text for c in choices
    ]


def test_openais_helper_joins_several_calls_and_takes_them_back_as_history(long_server):
    # The bias makes the model go on to further calls, until the length limit.
    vocabulary = long_server.tokenizer.get_vocab()
    eager = {
        "logit_bias": {str(vocabulary["}]"]): -100, str(vocabulary["]"]): -100, str(vocabulary["},"]): 20}
    }
    with openai.OpenAI(base_url=f"{long_server.url}/v1", api_key="-") as client:
        ask = {"model": "tgi", **ASK, **eager, "tools": [LAMP], "tool_choice": "required"}
        with client.chat.completions.stream(**ask) as stream:
            stream.until_done()
            message = stream.current_completion_snapshot.choices[0].message
        assert len({call.id for call in message.tool_calls}) == len(message.tool_calls) > 1
        for call in message.tool_calls[:-1]:
            Lamp.model_validate_json(call.function.arguments)
        one = client.chat.completions.create(**ask, parallel_tool_calls=False).choices[0].message
        assert len(one.tool_calls) == 1

        result = {"role": "tool", "tool_call_id": one.tool_calls[0].id, "content": "It glows mauve."}
        messages = [*ASK["messages"], one.model_dump(exclude_none=True), result]
        reply = client.chat.completions.create(model="tgi", messages=messages, tools=[LAMP], max_tokens=1)
    shown = body(long_server.http.post("/chat_tokenize", json={"messages": messages, "tools": [LAMP]}))
    assert len(shown["tokenize_response"]) == reply.usage.prompt_tokens
    assert "It glows mauve." in shown["templated_text"].partition(one.tool_calls[0].function.arguments)[2]


def test_auto_leaves_prose_as_the_model_writes_it_and_none_hides_the_tools(long_server):
    def post(route, **fields):
        ask = {"messages": [{"role": "user", "content": "Good morning"}], "max_tokens": 10, "temperature": 0}
        return body(long_server.http.post(route, json=ask | fields))

    model = long_server.model
    ids = [token["id"] for token in post("/chat_tokenize", tools=[LAMP])["tokenize_response"]]
    prose = model.tokenizer.decode(model.greedy(ids, 10), skip_special_tokens=True)
    message = post("/v1/chat/completions", tools=[LAMP], tool_choice="auto")["choices"][0]["message"]
    assert message["content"] == prose
    assert message["tool_calls"] is None
    assert post("/chat_tokenize", tools=[LAMP], tool_choice="none") == post("/chat_tokenize")


def test_inference_client(long_server, is_async, done):
    kind = huggingface_hub.AsyncInferenceClient if is_async else huggingface_hub.InferenceClient
    client = kind(long_server.url, token="unused")
    ask = {**ASK, "tools": [LAMP], "tool_choice": "required", "tool_prompt": "Use a tool."}
    message = done(client.chat_completion(**ask)).choices[0].message
    deltas = call_deltas(done(client.chat_completion(**ask, stream=True)))
    streamed = "".join(delta.function.arguments for delta in deltas if delta.index == 0)
    assert Lamp.model_validate_json(streamed) == Lamp.model_validate_json(
        message.tool_calls[0].function.arguments
    )
    history = [*ASK["messages"], message, {"role": "tool", "content": "Done."}]
    assert (
        done(client.chat_completion(history, max_tokens=1, logprobs=True, top_logprobs=2)).choices[0].logprobs
    )

    strict = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": Lamp.model_json_schema()}}
    Lamp.model_validate_json(
        done(client.chat_completion(**ASK, response_format=strict)).choices[0].message.content
    )
    regex = {"type": "regex", "value": " (red|blue)"}
    assert done(client.text_generation(PROMPT, grammar=regex, return_full_text=False)) in (" red", " blue")
    best = {"best_of": 2, "do_sample": True, "watermark": True, "truncate": 2, "decoder_input_details": True}
    details = done(client.text_generation(PROMPT, max_new_tokens=2, details=True, **best)).details
    assert len(details.prefill) == 2
    assert len(details.best_of_sequences) == 1
    client.provider = "hf-inference"  # without which it sends neither of these
    info = done(client.get_endpoint_info())
    assert info["model_id"] == SMOLLM
    assert done(client.health_check()) is True
    done(client.close())


def test_text_generation(long_server, is_async, done):
    client = (text_generation.AsyncClient if is_async else text_generation.Client)(
        long_server.url, timeout=120
    )
    ask = {**ASK, "tools": [LAMP], "tool_choice": "set_lamp"}
    [call] = done(client.chat(**ask)).choices[0].message.tool_calls
    Lamp.model_validate_json(call["function"]["arguments"])
    deltas = [chunk.choices[0].delta.tool_calls for chunk in done(client.chat(**ask, stream=True))]
    assert "".join(delta.function.arguments for delta in deltas) == call["function"]["arguments"]

    grammar = Grammar(type="json", value=Lamp.model_json_schema())
    Lamp.model_validate_json(done(client.generate("Lamp:", grammar=grammar)).generated_text)
    Lamp.model_validate_json(done(client.generate_stream("Lamp:", grammar=grammar))[-1].generated_text)
    details = done(
        client.generate(PROMPT, max_new_tokens=3, best_of=2, do_sample=True, watermark=True)
    ).details
    [other] = details.best_of_sequences

    def mean(tokens):
        return sum(token.logprob for token in tokens) / len(tokens)

    assert mean(details.tokens) >= mean(other.tokens)
