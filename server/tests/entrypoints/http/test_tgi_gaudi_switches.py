"""One server with both of tgi-gaudi's switches: ids in place of text, and no stop at the end token."""

import pytest

from fake_model import fake_model
from in_process_server import serve
from references import GPT2, model_copy
from server_client import SMALL_LIMITS

PROMPT = [23810, 11, 3431, 11]
INPUTS = "23810, 11,3431,11"
SWITCHES = {"SKIP_TOKENIZER_IN_TGI": "true", "TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN": "true"}


def joined(ids):
    return ",".join(map(str, ids))


@pytest.fixture(scope="module")
def answer():
    return fake_model(GPT2).greedy(PROMPT, 6)


@pytest.fixture(scope="module")
def server(tmp_path_factory, answer):
    edits = {"generation_config.json": {"eos_token_id": answer[1]}}
    folder = model_copy(GPT2, tmp_path_factory.mktemp("switches") / "model", edits)
    with serve(folder, *SMALL_LIMITS, env=SWITCHES) as server:
        yield server


def test_an_answer_is_ids_and_passes_its_end_token(server, answer):
    parameters = {"decoder_input_details": True, "top_n_tokens": 2}
    reply = server.http.post("/generate", json={"inputs": INPUTS, "parameters": parameters}).json()
    details = reply["details"]
    ids = [token["id"] for token in details["tokens"]]
    assert ids[:6] == answer
    assert len(ids) == 100
    assert details["finish_reason"] == "length"
    assert reply["generated_text"] == joined(ids)
    assert [token["id"] for token in details["prefill"]] == PROMPT
    for token in details["prefill"] + details["tokens"] + details["top_tokens"][0]:
        assert token["text"] == str(token["id"])
    assert "TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN is set" in server.log()


def test_a_stream_and_the_full_text_are_ids(server, answer):
    events = list(server.stream(INPUTS, max_new_tokens=6, return_full_text=True))
    assert [event["token"]["text"] for event in events] == list(map(str, answer))
    assert events[-1]["generated_text"] == f"{INPUTS},{joined(answer)}"


def test_v1_still_takes_and_returns_text(server, answer):
    decode = server.tokenizer.decode
    reply = server.http.post("/v1/completions", json={"prompt": decode(PROMPT), "temperature": 0}).json()
    assert reply["choices"][0]["text"].startswith(decode(answer))
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("route", "request_body"),
    [
        ("/generate", {"inputs": "Hello"}),
        ("/generate_stream", {"inputs": INPUTS, "parameters": {"stop": ["11"]}}),
        ("/tokenize", {"inputs": INPUTS}),
    ],
)
def test_what_needs_text_is_refused(server, route, request_body):
    reply = server.http.post(route, json=request_body)
    assert reply.status_code == 422
    assert "SKIP_TOKENIZER_IN_TGI" in reply.json()["error"]
