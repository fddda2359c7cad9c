"""Grammars, biases and watermarks on a real server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import transformers

from guided_schemas import SCHEMAS
from harness import GPT2, SMOLLM, launch, reference

DAYS = "Monday, Tuesday, Wednesday,"


def guided_json(server, name, seed):
    parameters = {"grammar": {"type": "json", "value": SCHEMAS[name]}, "do_sample": True, "seed": seed}
    body = {"inputs": f"An example of {name}, as JSON:", "parameters": parameters | {"details": True}}
    reply = server.http.post("/generate", json=body).json()
    assert reply["details"]["finish_reason"] == "eos_token", (name, reply["generated_text"])
    checker = jsonschema.Draft202012Validator(SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    checker.validate(json.loads(reply["generated_text"]))
    return reply["generated_text"]


@pytest.mark.parametrize("seeds", [1, pytest.param(10, marks=pytest.mark.release)])
def test_guided_outputs_validate_and_a_free_stream_beside_them_is_unchanged(smollm, seeds):
    def free():
        events = smollm.stream(DAYS, max_new_tokens=30, do_sample=True, seed=7, ignore_eos=True)
        return [event["token"]["id"] for event in events]

    solo = free()
    with ThreadPoolExecutor(12) as pool:
        jobs = [pool.submit(guided_json, smollm, name, seed) for seed in range(seeds) for name in SCHEMAS]
        beside = [free()]
        while seeds > 1 and not all(job.done() for job in jobs):
            beside.append(free())
    assert len({job.result() for job in jobs}) > 10 * seeds
    assert len(jobs) == 20 * seeds
    assert beside == [solo] * len(beside)
    assert smollm.metric("tgi_compilations_total", phase="serving") == 0


@pytest.mark.release
def test_a_small_grammar_overtakes_those_of_5000_optional_properties(smollm):
    def ask(schema):
        parameters = {"grammar": {"type": "json", "value": schema}, "max_new_tokens": 4}
        return smollm.http.post("/generate", json={"inputs": DAYS, "parameters": parameters}).status_code

    before = smollm.metric("tgi_request_count")
    with ThreadPoolExecutor(4) as pool:
        large = [
            pool.submit(ask, {"properties": {f"{letter}{at}": {"type": "null"} for at in range(5000)}})
            for letter in "abcd"
        ]
        smollm.wait_until(lambda: smollm.metric("tgi_request_count") == before + 4)
        # Its body is as large as theirs, so size alone cannot tell them apart.
        assert ask({"type": "boolean", "description": "x" * 100_000}) == 200
        assert not any(each.done() for each in large)
    assert [each.result() for each in large] == [200] * 4


def test_a_finished_regex_ends_the_answer_even_when_end_tokens_are_ignored(gpt2):
    pattern = r" (yes|no), [0-9]{3}é"
    details = gpt2.generate("Is it?", grammar={"type": "regex", "value": pattern}, ignore_eos=True)
    assert re.fullmatch(pattern, "".join(token["text"] for token in details["tokens"][:-1]))
    assert details["finish_reason"] == "eos_token"


def test_a_watermark_is_that_of_transformers(gpt2):
    stock = reference(GPT2)
    mark = transformers.WatermarkLogitsProcessor(stock.model.config.vocab_size, "cpu", 0.5, 2.0)
    prompt = stock.prompt_ids(12)
    wanted = stock.greedy(prompt, 16, logits_processor=transformers.LogitsProcessorList([mark]))
    text = stock.tokenizer.decode(prompt)
    assert gpt2.token_ids(text, max_new_tokens=16, watermark=True) == wanted != stock.greedy(prompt, 16)


def test_a_bias_bans_or_forces_a_token(gpt2):
    def complete(bias):
        body = {"prompt": DAYS, "temperature": 0, "max_tokens": 2, "logit_bias": bias}
        return gpt2.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    tokenizer = reference(GPT2).tokenizer
    first = tokenizer.encode(complete(None))[0]
    assert tokenizer.encode(complete({str(first): -100}))[0] != first
    assert complete({str(tokenizer.encode(" owl")[0]): 100}) == " owl owl"


@pytest.mark.release
def test_speculation_gives_transformers_tokens_and_grammars_can_be_switched_off():
    stock = reference(SMOLLM)
    flags = ("--dtype", "float32", "--max-total-tokens", "256", "--max-batch-size", "4")
    with launch(SMOLLM, *flags, "--speculate", "3", "--disable-grammar-support") as server:
        prompts = [stock.prompt_ids(length, skip) for length, skip in ((5, 3), (31, 0), (32, 9), (150, 0))]
        prompts.append(stock.tokenizer.encode(f"{DAYS} Thursday. {DAYS}"))

        def ask(ids):
            return server.token_ids(stock.tokenizer.decode(ids), max_new_tokens=60)

        with ThreadPoolExecutor(len(prompts)) as pool:
            assert list(pool.map(ask, prompts)) == [stock.greedy(ids, 60) for ids in prompts]
        assert 0 < server.metric("tgi_accepted_draft_tokens_total") < server.metric("tgi_draft_tokens_total")
        assert server.metric("tgi_compilations_total", phase="serving") == 0
        body = {"inputs": DAYS, "parameters": {"grammar": {"type": "regex", "value": "a"}}}
        assert "--disable-grammar-support" in server.http.post("/generate", json=body).json()["error"]
