"""A checkpoint whose token settings are unusual in the ways that have broken other servers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from fake_model import fake_model
from in_process_server import serve
from references import SMOLLM, model_copy
from schemas.replies import body, refusal
from server_client import SMALL_LIMITS

PROMPT = "Monday, Tuesday, Wednesday,"
START, START_ID = "<|im_start|>", 1
TEMPLATE = (
    "{% if messages | length > 50 %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}"
    "{% endfor %}{% endif %}"
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content.strip() }}\n{% endfor %}assistant:"
    "{% if enable_thinking is false %} Briefly:{% endif %}"
)
_START_THEN_TEXT = [{"SpecialToken": {"id": START, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
ADDS_START_TOKEN = {
    "type": "TemplateProcessing",
    "single": _START_THEN_TEXT,
    "pair": [*_START_THEN_TEXT, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {START: {"id": START, "ids": [START_ID], "tokens": [START]}},
}


@pytest.fixture(scope="module")
def usual_answer():
    model = fake_model(SMOLLM)
    return model.greedy([START_ID, *model.tokenizer.encode(PROMPT)], 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, usual_answer):
    end_tokens = {"eos_token_id": [2, usual_answer[2]], "pad_token_id": None}
    start_token = {"__type": "AddedToken", "content": START, "special": True, "normalized": False}
    edits = {
        "config.json": end_tokens,
        "generation_config.json": end_tokens,
        "tokenizer.json": {"post_processor": ADDS_START_TOKEN},
        "tokenizer_config.json": {
            "add_bos_token": True,
            "bos_token": start_token,
            "pad_token": None,
            "chat_template": TEMPLATE,
        },
        "special_tokens_map.json": {"pad_token": None},
    }
    return model_copy(SMOLLM, tmp_path_factory.mktemp("edited") / "model", edits)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, *SMALL_LIMITS) as server:
        yield server


def test_any_token_of_the_end_list_ends_the_answer(server, usual_answer):
    request = {"inputs": PROMPT, "parameters": {"max_new_tokens": 10, "decoder_input_details": True}}
    details = body(server.http.post("/generate", json=request))["details"]
    assert details["prefill"][0] == {"id": START_ID, "text": START, "logprob": None}
    assert [token["id"] for token in details["tokens"]] == usual_answer
    assert details["finish_reason"] == "eos_token"


@pytest.mark.parametrize("text", ["Hi", " Hi "])
def test_a_chat_has_the_prompt_that_transformers_renders(server, folder, text):
    messages = [{"role": "user", "content": text}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert ids.count(START_ID) == tokenizer.encode(text).count(START_ID) == 1

    fields = {"temperature": 0, "max_tokens": 1}
    reply = body(
        server.http.post("/v1/chat/completions", json={"messages": messages, "logprobs": True} | fields)
    )
    by_ids = body(server.http.post("/v1/completions", json={"prompt": ids, "logprobs": 0} | fields))
    assert reply["usage"]["prompt_tokens"] == len(ids)
    (token,) = reply["choices"][0]["logprobs"]["content"]
    assert [token["logprob"]] == pytest.approx(by_ids["choices"][0]["logprobs"]["token_logprobs"], abs=1e-4)


def test_truncation_keeps_the_start_token(server):
    details = server.generate(PROMPT, truncate=4, max_new_tokens=1, decoder_input_details=True)
    assert [token["text"] for token in details["prefill"]] == [START, ",", " Wednesday", ","]


@pytest.mark.parametrize(
    "fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_a_request_sets_the_templates_variables(server, fields):
    reply = server.http.post(
        "/chat_tokenize", json={"messages": [{"role": "user", "content": "Hi"}]} | fields
    )
    assert body(reply)["templated_text"].endswith("assistant: Briefly:")


def test_a_template_that_loops_on_long_chats_fails_them_and_others_are_served(server):
    def chat(turns):
        request = {"messages": [{"role": "user", "content": "Hi"}] * turns, "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=request)

    with ThreadPoolExecutor() as pool:
        looping = [pool.submit(chat, 60) for _ in range(2)]
        server.wait_until(lambda: server.metric("tgi_load") >= 2 / 128)
        assert body(server.http.post("/tokenize", json={"inputs": "Hi"}))
        assert not any(each.done() for each in looping)
        assert body(chat(1))["choices"]
        for each in looping:
            assert "did not finish this chat within 3 s" in refusal(each.result())
