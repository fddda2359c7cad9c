"""Checks that every parallel layout must pass."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from harness import reference

TENSOR, PIPELINE, DATA = "--num-shard", "--pipeline-parallel-size", "--data-parallel-size"
LENGTHS = (1, 5, 16, 17, 33, 100, 128)


def complete(server, prompt_ids, new_tokens=12, **fields):
    body = {"prompt": prompt_ids, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True} | fields
    return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]


def assert_right_answers(server, model_id):
    stock = reference(model_id)
    prompts = [stock.prompt_ids(length, skip) for skip, length in enumerate(LENGTHS)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = [choice["text"] for choice in pool.map(lambda prompt: complete(server, prompt), prompts)]
    answers = [stock.greedy(prompt, 12, eos_token_id=None) for prompt in prompts]
    decode = stock.tokenizer.decode
    assert texts == [
        decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False) for ids in answers
    ]
    scores = complete(server, prompts[-2], 0, echo=True, logprobs=1)["logprobs"]["token_logprobs"]
    assert scores[1:] == pytest.approx(stock.logprobs(prompts[-2]), abs=2e-3)
    penalized = server.token_ids("Monday,", max_new_tokens=12, repetition_penalty=1.5, ignore_eos=True)
    assert penalized == stock.greedy(
        stock.tokenizer.encode("Monday,"), 12, repetition_penalty=1.5, eos_token_id=None
    )
    assert server.metric("tgi_compilations_total", phase="serving") == 0
    server.wait_until(lambda: server.metric("tgi_kv_cache_usage") == 0, 10)


def survives(server, model_id, kill):
    """Returns whether two streams are right although `kill` is called in the middle of them."""
    stock, texts = reference(model_id), ("Monday, Tuesday,", "One day a")
    streams = [server.stream(text, max_new_tokens=120, ignore_eos=True) for text in texts]
    starts = [list(islice(stream, 3)) for stream in streams]
    restarts = server.metric("tgi_engine_restarts_total")
    kill()
    answers = [
        [event["token"]["id"] for event in (*start, *rest)]
        for start, rest in zip(starts, streams, strict=True)
    ]
    assert server.metric("tgi_engine_restarts_total") == restarts + 1
    wanted = [
        stock.greedy_choices(stock.tokenizer.encode(text), ids)
        for text, ids in zip(texts, answers, strict=True)
    ]
    return answers == wanted and list(map(len, answers)) == [120, 120]
