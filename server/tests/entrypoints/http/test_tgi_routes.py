"""TGI's own routes."""

import pytest

from references import SMOLLM
from schemas.replies import body, events, fitting

PROMPT = "Monday, Tuesday, Wednesday,"


def post(server, route="/generate", inputs=PROMPT, **parameters):
    return server.http.post(route, json={"inputs": inputs, "parameters": {"max_new_tokens": 6} | parameters})


def generate(server, **arguments):
    return fitting("GenerateResponse", body(post(server, **arguments)))


def stream(server, **arguments):
    return [fitting("StreamResponse", item) for item in events(post(server, "/generate_stream", **arguments))]


def test_what_was_not_asked_for_is_left_out(server):
    assert list(generate(server)) == ["generated_text"]
    details = generate(server, details=True)["details"]
    assert details["prefill"] == []
    assert "top_tokens" not in details


def test_a_stream_has_one_event_a_token_and_ends_with_the_whole_text(server):
    whole = generate(server, details=True)
    *earlier, last = items = stream(server, details=True)
    assert [item["index"] for item in items] == [1, 2, 3, 4, 5, 6]
    assert [item["token"]["id"] for item in items] == [token["id"] for token in whole["details"]["tokens"]]
    assert all(item["generated_text"] is None and item["details"] is None for item in earlier)
    assert last["generated_text"] == whole["generated_text"]
    assert last["details"] == {
        "finish_reason": "length",
        "generated_tokens": 6,
        "seed": None,
        "input_length": 6,
    }


def test_a_stop_string_inside_a_token_ends_the_answer_and_stays(server):
    reply = generate(server, stop=["ursd"], details=True)
    assert reply["generated_text"] == " Thursday"
    assert reply["details"]["finish_reason"] == "stop_sequence"


def test_truncation_keeps_the_end_and_full_text_keeps_it_all(server):
    long_prompt = "word " * 300 + "end. " + PROMPT
    reply = generate(server, inputs=long_prompt, truncate=6, return_full_text=True)
    assert reply["generated_text"] == long_prompt + generate(server, inputs=" " + PROMPT)["generated_text"]


def test_the_reported_seed_repeats_a_sampled_answer(server):
    first = generate(server, do_sample=True, details=True)
    again = generate(server, do_sample=True, seed=first["details"]["seed"])
    assert again["generated_text"] == first["generated_text"]


def test_the_root_route_answers_with_a_list_and_the_full_text(server):
    answer = generate(server)["generated_text"]
    assert body(post(server, "/")) == [{"generated_text": PROMPT + answer}]
    assert body(post(server, "/", return_full_text=False)) == [{"generated_text": answer}]
    request = {"inputs": PROMPT, "parameters": {"max_new_tokens": 6}, "stream": True}
    assert events(server.http.post("/", json=request))[-1]["generated_text"] == PROMPT + answer


def test_headers_give_true_counts(server):
    headers = post(server, inputs="Café, Tuesday").headers
    tokens = body(post(server, "/tokenize", inputs="Café, Tuesday"))
    assert headers["x-compute-characters"] == "13"
    assert headers["x-generated-tokens"] == "6"
    assert int(headers["x-prompt-tokens"]) == len(tokens)
    parts = sum(int(headers[f"x-{part}-time"]) for part in ("validation", "queue", "inference"))
    assert parts == pytest.approx(int(headers["x-total-time"]), abs=3)
    assert float(headers["x-compute-time"]) * 1000 == pytest.approx(int(headers["x-total-time"]), abs=2)
    assert int(headers["x-time-per-token"]) == int(headers["x-inference-time"]) // 6

    streamed = post(server, "/generate_stream").headers
    assert streamed["cache-control"] == "no-cache"
    assert streamed["x-accel-buffering"] == "no"
    assert streamed["x-compute-type"] == headers["x-compute-type"]
    assert "x-total-time" not in streamed


def test_tokenize_gives_byte_offsets_and_ignores_the_limits(server):
    text = "Café au lait " * 100
    tokens = fitting("TokenizeResponse", body(post(server, "/tokenize", inputs=text, truncate=2)))
    assert [token["id"] for token in tokens] == server.tokenizer.encode(text)
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)


def test_info_states_the_limits(server):
    info = fitting("Info", body(server.http.get("/info")))
    assert info["model_id"] == SMOLLM
    assert info["model_dtype"] == "float32"
    assert info["max_input_tokens"] == 128
    assert info["max_total_tokens"] == 256
