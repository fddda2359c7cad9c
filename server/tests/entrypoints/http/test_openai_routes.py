"""The /v1 routes."""

from itertools import accumulate

import pytest
from openai.types.chat import ChatCompletionChunk

from schemas.replies import DONE, body, events, fitting

PROMPT = "Monday, Tuesday, Wednesday,"
COLOURS = [{"role": "user", "content": "List five colours."}]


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


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 0, "frequency_penalty": 0},
        {"top_p": 1, "n": 1, "logit_bias": {}, "tools": [], "response_format": {"type": "text"}, "user": "u"},
        {"max_tokens": None, "max_completion_tokens": 8},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "List five colours."}]}]},
    ],
)
def test_neutral_fields_and_other_spellings_change_nothing(server, fields):
    assert content(chat(server, **fields)) == content(chat(server))


@pytest.mark.parametrize("ask", [chat, complete])
def test_a_stream_has_one_finish_reason_then_usage_then_done(server, ask):
    whole = body(ask(server, max_tokens=3))
    *chunks, usage, done = events(
        ask(server, max_tokens=3, stream=True, stream_options={"include_usage": True})
    )
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "length"]
    assert usage["choices"] == []
    assert usage["usage"] == whole["usage"]
    assert done == DONE
    assert len({chunk["id"] for chunk in (*chunks, usage)} - {whole["id"]}) == 1
    if ask is complete:
        fitting("CompletionFinal", whole)
        fitting("Chunk", chunks[-1])


def test_chat_deltas_join_to_the_message(server):
    *chunks, _ = events(chat(server, stream=True))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [delta["role"] for delta in deltas if "role" in delta] == [deltas[0]["role"]] == ["assistant"]
    assert "".join(delta["content"] for delta in deltas) == content(chat(server))


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2, "temperature": 1, "logprobs": True, "top_logprobs": 2},
        {"tools": [{"function": {"name": "ping"}}], "tool_choice": "required", "max_tokens": 24},
        {"tools": [{"function": {"name": "ping"}}], "model": "tgi", "repetition_penalty": None},
    ],
    ids=["text", "calls", "tools on offer"],
)
def test_every_chunk_has_the_type_that_openai_declares(long_server, fields):
    *chunks, done = events(chat(long_server, stream=True, stream_options={"include_usage": True}, **fields))
    assert done == DONE
    assert len(chunks) > 2
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)


@pytest.mark.parametrize(("stop", "text", "tokens"), [("ursd", " Th", 1), (["x", "day, Fr"], " Thurs", 3)])
def test_completions_cut_a_stop_string_inside_a_token(server, stop, text, tokens):
    reply = body(complete(server, stop=stop))
    assert reply["choices"][0]["text"] == text
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["usage"]["completion_tokens"] == tokens
    choices = streamed_choices(complete(server, stop=stop, stream=True))
    assert "".join(choice["text"] for choice in choices) == text
    assert choices[-1]["finish_reason"] == "stop"


def test_chat_cuts_the_stop_string_that_generate_keeps(server):
    answer = content(chat(server))
    word = answer.split()[2]
    before = answer[: answer.index(word)]
    assert content(chat(server, stop=word)) == before
    prompt = server.tokenizer.apply_chat_template(COLOURS, tokenize=False, add_generation_prompt=True)
    request = {"inputs": prompt, "parameters": {"stop": [word], "max_new_tokens": 8}}
    assert body(server.http.post("/generate", json=request))["generated_text"] == before + word


def test_chat_without_a_length_runs_past_a_hundred_tokens(server):
    messages = [{"role": "user", "content": "Write a very long story about a dragon, in ten chapters."}]
    reply = body(chat(server, messages=messages, max_tokens=None))
    assert reply["usage"]["completion_tokens"] > 100
    assert reply["choices"][0]["finish_reason"] == "stop" or reply["usage"]["total_tokens"] == 256


def test_chat_logprobs_list_each_token_with_its_alternatives(server):
    response = chat(server, logprobs=True, top_logprobs=2)
    entries = response.json()["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == content(response)
    for entry in entries:
        best, second = entry["top_logprobs"]
        assert best["token"] == entry["token"]
        assert best["logprob"] == pytest.approx(entry["logprob"])
        assert second["logprob"] <= best["logprob"]
    choices = streamed_choices(chat(server, logprobs=True, stream=True))
    assert [choice["logprobs"]["content"][0]["token"] for choice in choices] == [e["token"] for e in entries]


def test_echo_offsets_run_through_the_prompt_and_the_answer(server):
    (choice,) = body(complete(server, echo=True, logprobs=0))["choices"]
    tokens = choice["logprobs"]["tokens"]
    assert choice["text"] == "".join(tokens) == PROMPT + body(complete(server))["choices"][0]["text"]
    assert choice["logprobs"]["text_offset"] == [0, *accumulate(map(len, tokens[:-1]))]


def test_a_list_of_prompts_gives_each_its_own_answer(server):
    prompts = [PROMPT, "Once upon a time", "1, 2, 3,"]
    alone = [body(complete(server, prompt=prompt))["choices"][0]["text"] for prompt in prompts]
    response = complete(server, prompt=prompts)
    assert [(choice["index"], choice["text"]) for choice in body(response)["choices"]] == list(
        enumerate(alone)
    )
    assert response.json()["usage"]["completion_tokens"] == int(response.headers["x-generated-tokens"]) == 24

    choices = streamed_choices(complete(server, prompt=prompts, stream=True))
    assert ["".join(c["text"] for c in choices if c["index"] == index) for index in range(3)] == alone

    ids = [server.tokenizer.encode(prompt) for prompt in prompts]
    assert [choice["text"] for choice in body(complete(server, prompt=ids))["choices"]] == alone
    assert body(complete(server, prompt=ids[0], echo=True))["choices"][0]["text"] == PROMPT + alone[0]


def test_an_absent_temperature_samples(server):
    replies = [body(complete(server, temperature=None, seed=seed, max_tokens=16)) for seed in (1, 1, 2)]
    first, again, other = (reply["choices"][0]["text"] for reply in replies)
    assert first == again != other
