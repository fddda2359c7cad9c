"""A bad request gets a status and a JSON error that names the cause, and disturbs no other."""

import json

import pytest

from in_process_server import serve
from references import GPT2
from schemas.replies import body, refusal
from server_client import SMALL_LIMITS

PROMPT = "Monday, Tuesday, Wednesday,"
HI = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "set_lamp"}}
JSON = {"content-type": "application/json"}


def generate(server, route="/generate", inputs=PROMPT, **parameters):
    return server.http.post(route, json={"inputs": inputs, "parameters": {"max_new_tokens": 2} | parameters})


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("inputs", ""),
        ("temperature", -1),
        ("repetition_penalty", 0),
        ("frequency_penalty", 3),
        ("presence_penalty", -3),
        ("top_p", 1.0),
        ("typical_p", 0),
        ("top_k", 0),
        ("top_k", 2**40),
        ("max_new_tokens", 0),
        ("max_new_tokens", 2**70),
        ("stop", ["a"] * 65),
        ("top_n_tokens", 21),
        ("truncate", 129),
        ("seed", -1),
        ("best_of", 2),
        ("best_of", 3),
        ("grammar", {"type": "regex", "value": "([0-9"}),
        ("grammar", {"type": "json", "value": {"type": "teapot"}}),
        ("adapter_id", "no-such-adapter"),
    ],
)
def test_native_routes_refuse_by_name(server, route, field, value):
    response = generate(server, route, **{field: value})
    assert refusal(response).startswith("Input validation error: ")
    assert f"`{field}`" in refusal(response)
    assert response.json()["error_type"] == "validation"


def test_a_stream_refuses_prompt_details(server):
    assert "`decoder_input_details`" in refusal(
        generate(server, "/generate_stream", decoder_input_details=True)
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "user"}]}, "`content`"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "`image_url`"),
        ({"n": 0}, "`n`"),
        ({"tools": [TOOL], "tool_choice": "set_fan"}, "set_fan"),
        ({"tool_choice": "required"}, "`tool_choice`"),
        ({"response_format": {"type": "regex"}}, "`response_format`"),
        ({"logit_bias": {"5": 101}}, "`logit_bias`"),
        ({"max_tokens": 0}, "`max_tokens`"),
        ({"logprobs": True, "top_logprobs": 21}, "`top_logprobs`"),
    ],
)
def test_chat_refuses_by_name(server, fields, cause):
    request = {"messages": HI, "stream": True} | fields
    assert cause in refusal(server.http.post("/v1/chat/completions", json=request))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [""]}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[]]}, "empty"),
        ({"prompt": ["fine", ""]}, "empty"),
        ({"prompt": ["a", 5]}, "mix"),
        ({"prompt": [900000]}, "900000"),
        ({"prompt": ["a"] * 129}, "at most 128"),
        ({"suffix": "end"}, "`suffix`"),
        ({"best_of": 2, "n": 3}, "`best_of`"),
        ({"logprobs": 21}, "`logprobs`"),
    ],
)
def test_completions_refuse_by_name_and_the_engine_lives(server, fields, cause):
    assert cause in refusal(server.http.post("/v1/completions", json={"prompt": PROMPT} | fields))
    assert body(generate(server))["generated_text"]


def test_chat_needs_a_template():
    with serve(GPT2, *SMALL_LIMITS) as server:
        response = server.http.post("/v1/chat/completions", json={"messages": HI})
    assert "no chat template" in refusal(response)
    assert response.json()["error_type"] == "template_error"


@pytest.mark.parametrize(("prompt_tokens", "new_tokens"), [(128, 128), (6, 250)])
def test_a_request_may_use_the_whole_context(server, prompt_tokens, new_tokens):
    headers = generate(
        server, inputs=" a" * prompt_tokens, max_new_tokens=new_tokens, ignore_eos=True
    ).headers
    assert int(headers["x-prompt-tokens"]) == prompt_tokens
    assert int(headers["x-generated-tokens"]) == new_tokens


def test_one_token_too_many_is_refused_with_the_true_counts(server):
    message = refusal(generate(server, inputs=" a" * 128, max_new_tokens=129))
    assert "<= 256. Given: 128 `inputs` tokens and 129 `max_new_tokens`" in message
    assert "at most 128 tokens. Given: 129" in refusal(generate(server, inputs=" a" * 129, max_new_tokens=1))


@pytest.mark.usefixtures("slow_steps")
def test_refusals_leave_a_running_stream_alone(server):
    request = {"inputs": PROMPT, "parameters": {"max_new_tokens": 60}}
    solo = body(server.http.post("/generate", json=request))["generated_text"]
    with server.http.stream("POST", "/generate_stream", json=request) as running:
        lines = filter(None, running.iter_lines())
        next(lines)
        for field, value in ("top_k", 0.5), ("logit_bias", {"900000": 5}):
            assert field in refusal(
                server.http.post("/v1/completions", json={"prompt": PROMPT, field: value})
            )
        assert "top_k" in refusal(generate(server, top_k=0.5))
        *_, last = lines
    assert json.loads(last.removeprefix("data: "))["generated_text"] == solo


def test_an_unreadable_request_has_its_status(server):
    assert "not valid JSON" in refusal(server.http.post("/generate", content="{", headers=JSON), 400)
    assert "Content-Type" in refusal(server.http.post("/generate", data={"inputs": "a"}), 415)
    assert "inputs" in refusal(server.http.post("/generate", json={}), 422)
    assert refusal(server.http.get("/generate"), 405)
    assert refusal(server.http.get("/nowhere"), 404)


def nested(levels):
    """Returns a schema of that many levels."""
    return {"type": "array", "items": nested(levels - 1)} if levels > 1 else {"type": "boolean"}


@pytest.mark.parametrize(
    ("limit", "status", "fields"),
    [
        (128, 400, lambda levels: {"ignored": nested(levels - 1)}),
        (64, 422, lambda levels: {"response_format": {"type": "json", "value": nested(levels)}}),
        (64, 422, lambda count: {"stop": ["a"] * count}),
        (1024, 422, lambda length: {"stop": "é" * length}),
        (128, 422, lambda count: {"n": count, "max_tokens": 0}),
        (128, 422, lambda count: {"prompt": ["a"] * count}),
        (20, 422, lambda count: {"logprobs": count}),
        (1024, 422, lambda count: {"logit_bias": dict.fromkeys(map(str, range(count)), 1)}),
    ],
    ids=["body", "schema", "stops", "stop", "n", "prompts", "logprobs", "logit_bias"],
)
def test_a_documented_limit_is_served_and_one_more_is_refused(server, limit, status, fields):
    request = {"prompt": "a", "max_tokens": 1}
    assert body(server.http.post("/v1/completions", json=request | fields(limit)))["choices"]
    assert str(limit) in refusal(
        server.http.post("/v1/completions", json=request | fields(limit + 1)), status
    )


def test_the_payload_limit_holds_with_and_without_a_length(server):
    at_limit = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 1}}).ljust(2_000_000).encode()
    assert server.http.post("/generate", content=at_limit, headers=JSON).status_code == 200
    for content in at_limit + b" ", iter([at_limit, b" "]):
        assert "2000000 bytes" in refusal(server.http.post("/generate", content=content, headers=JSON), 413)
