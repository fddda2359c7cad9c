"""Replies that depend on the real model or the real sampler.

The tests of the HTTP layer alone are in server/tests/entrypoints/http.
"""

import subprocess

import pytest

from harness import SCRIPTS, SMOLLM, launch, reference
from schemas.replies import DONE, body, events, fitting
from small_models import save_model

PROMPT = "Monday, Tuesday, Wednesday,"
COLOURS = [{"role": "user", "content": "List five colours."}]
LAMP_SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
LAMP = {"type": "function", "function": {"name": "set_lamp", "parameters": LAMP_SCHEMA}}


def post(server, route="/generate", inputs=PROMPT, **parameters):
    return server.http.post(route, json={"inputs": inputs, "parameters": {"max_new_tokens": 6} | parameters})


def generate(server, **arguments):
    return fitting("GenerateResponse", body(post(server, **arguments)))


def stream(server, **arguments):
    return [fitting("StreamResponse", item) for item in events(post(server, "/generate_stream", **arguments))]


def chat(server, **fields):
    request = {"model": "any", "messages": COLOURS, "temperature": 0, "max_tokens": 8}
    return server.http.post("/v1/chat/completions", json=request | fields)


def complete(server, **fields):
    request = {"model": "any", "prompt": PROMPT, "temperature": 0, "max_tokens": 8}
    return server.http.post("/v1/completions", json=request | fields)


def content(response):
    return fitting("ChatCompletion", body(response))["choices"][0]["message"]["content"]


def streamed_choices(response):
    *chunks, last = events(response)
    assert last == DONE
    return [choice for chunk in chunks for choice in chunk["choices"]]


def chat_prompt(messages):
    tokenizer = reference(SMOLLM).tokenizer
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def test_details_list_the_reference_tokens_and_logprobs(smollm):
    model = reference(SMOLLM)
    prompt_ids = model.tokenizer.encode(PROMPT)
    answer_ids = model.greedy(prompt_ids, 6)
    reply = generate(smollm, details=True, decoder_input_details=True)
    details = reply["details"]
    first, *scored = details["prefill"] + details["tokens"]

    assert reply["generated_text"] == model.tokenizer.decode(answer_ids)
    assert details["finish_reason"] == "length"
    assert details["generated_tokens"] == 6
    assert details["seed"] is None
    assert [token["id"] for token in details["prefill"]] == prompt_ids
    assert [token["id"] for token in details["tokens"]] == answer_ids
    assert "".join(token["text"] for token in details["prefill"]) == PROMPT
    assert first["logprob"] is None
    assert [token["logprob"] for token in scored] == pytest.approx(
        model.logprobs(prompt_ids + answer_ids), abs=1e-3
    )


def test_characters_that_span_tokens_stream_whole(smollm):
    prompt, model = "🦉龘🦉龘🦉龘", reference(SMOLLM)
    expected = model.tokenizer.decode(
        model.greedy(model.tokenizer.encode(prompt), 24), skip_special_tokens=True
    )
    items = stream(smollm, inputs=prompt, max_new_tokens=24)
    pieces = [item["token"]["text"] for item in items if not item["token"]["special"]]
    assert "".join(pieces) == items[-1]["generated_text"] == expected
    assert "" in pieces
    assert "\ufffd" not in "".join(pieces[:-1])


def test_the_end_token_is_listed_and_can_be_ignored(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = reference(SMOLLM).tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    reply = generate(smollm, inputs=prompt, max_new_tokens=60, details=True)
    last, count = reply["details"]["tokens"][-1], reply["details"]["generated_tokens"]
    assert reply["details"]["finish_reason"] == "eos_token"
    assert last["text"] == "<|im_end|>"
    assert last["special"] is True
    assert "<|im_end|>" not in reply["generated_text"]

    longer = generate(smollm, inputs=prompt, max_new_tokens=count + 2, details=True, ignore_eos=True)[
        "details"
    ]
    assert longer["finish_reason"] == "length"
    assert longer["generated_tokens"] == count + 2


def test_top_tokens_start_with_the_greedy_choice(gpt2):
    details = generate(gpt2, details=True, top_n_tokens=3)["details"]
    for token, top in zip(details["tokens"], details["top_tokens"], strict=True):
        assert len(top) == 3
        assert top[0]["id"] == token["id"]
        assert top[0]["text"] == token["text"]
        assert top[0]["logprob"] >= top[1]["logprob"] >= top[2]["logprob"]
    assert [len(item["top_tokens"]) for item in stream(gpt2, top_n_tokens=2)] == [2] * 6


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 0, "do_sample": True, "top_p": 0.9},
        {"top_k": 1},
        {"temperature": 1e-300},
        {"top_p": 1e-300, "top_k": 2**31 - 1, "seed": 2**64 - 1},
    ],
)
def test_settings_that_leave_one_choice_are_greedy(gpt2, parameters):
    assert generate(gpt2, **parameters) == generate(gpt2)


@pytest.mark.parametrize("penalty", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_each_penalty_reaches_the_sampler(gpt2, penalty):
    arguments = {"inputs": "One two. One two. One", "max_new_tokens": 24}
    assert generate(gpt2, **arguments, **{penalty: 2}) != generate(gpt2, **arguments)


def test_chat_equals_the_reference(smollm):
    model = reference(SMOLLM)
    prompt_ids = model.tokenizer.encode(chat_prompt(COLOURS), add_special_tokens=False)
    response = chat(smollm)
    assert content(response) == model.tokenizer.decode(model.greedy(prompt_ids, 8))
    assert response.json()["object"] == "chat.completion"
    assert response.json()["choices"][0]["finish_reason"] == "length"
    count = len(prompt_ids)
    counts = {"prompt_tokens": count, "completion_tokens": 8, "total_tokens": count + 8}
    assert response.json()["usage"].items() >= counts.items()


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_and_generates_nothing(smollm, stream):
    model = reference(SMOLLM)
    response = complete(smollm, echo=True, logprobs=1, max_tokens=0, stream=stream)
    (choice,) = streamed_choices(response) if stream else body(response)["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == PROMPT
    assert choice["finish_reason"] == "length"
    assert "".join(logprobs["tokens"]) == PROMPT
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    expected = model.logprobs(model.tokenizer.encode(PROMPT))
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    # A token that was not the likeliest is listed beside the one that was.
    assert {len(top) for top in logprobs["top_logprobs"][1:]} == {1, 2}
    assert stream or response.json()["usage"]["completion_tokens"] == 0


@pytest.mark.parametrize("ask", [chat, complete])
def test_the_values_that_openai_allows_are_served(smollm, ask):
    def text(**fields):
        [choice] = body(ask(smollm, **fields))["choices"]
        return choice["message"]["content"] if ask is chat else choice["text"]

    greedy = text()
    assert text(temperature=2, top_p=0) == greedy
    assert text(stop=[*"@#$%^", ""], best_of=0) == greedy
    first, again = (text(temperature=1.5, seed=-5) for _ in range(2))
    assert first == again != greedy


@pytest.mark.release
def test_auto_leaves_prose_as_the_reference_writes_it_and_none_hides_the_tools(long_smollm):
    def post(route, **fields):
        ask = {"messages": [{"role": "user", "content": "Good morning"}], "max_tokens": 10, "temperature": 0}
        return body(long_smollm.http.post(route, json=ask | fields))

    stock = reference(SMOLLM)
    ids = [token["id"] for token in post("/chat_tokenize", tools=[LAMP])["tokenize_response"]]
    prose = stock.tokenizer.decode(stock.greedy(ids, 10), skip_special_tokens=True)
    message = post("/v1/chat/completions", tools=[LAMP], tool_choice="auto")["choices"][0]["message"]
    assert message["content"] == prose
    assert message["tool_calls"] is None
    assert post("/chat_tokenize", tools=[LAMP], tool_choice="none") == post("/chat_tokenize")
    assert long_smollm.metric("tgi_compilations_total", phase="serving") == 0


@pytest.fixture
def tiny(tmp_path):
    """Most made-up requests set no length, and ask for several answers."""
    folder = save_model(tmp_path / "model", vocab_size=50257, hidden_size=16, num_hidden_layers=1)
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
    (tmp_path / "model" / "chat_template.jinja").write_text(template)
    with launch(folder, "--max-total-tokens", "48", "--execution", "eager", "--warmup", "full") as server:
        yield server


@pytest.mark.release
def test_made_up_requests_meet_no_server_error(tiny, tmp_path):
    # Not the replies' schemas: for a stream, ours describes an event's data, as TGI's does.
    checks = "not_a_server_error,content_type_conformance,status_code_conformance"
    options = ["--seed", "7", "--max-examples", "60", "--checks", checks, "--request-timeout", "120"]
    options += ["--phases", "examples,coverage,fuzzing", "--workers", "4", "--suppress-health-check", "all"]
    command = [SCRIPTS / "schemathesis", "run", f"{tiny.url}/api-doc/openapi.json", *options]
    answered = tiny.metric("tgi_request_success")
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1500)
    assert run.returncode == 0, run.stdout[-8000:]
    assert tiny.metric("tgi_request_success") > answered + 50
    assert tiny.metric("tgi_request_failure", err="generation") == 0
    assert tiny.metric("tgi_compilations_total", phase="serving") == 0
    assert "Traceback" not in tiny.log()
