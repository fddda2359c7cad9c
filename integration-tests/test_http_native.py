"""TGI's own routes."""

import pytest

from harness import SMOLLM, reference
from schemas.replies import body, events, fitting

PROMPT = "Monday, Tuesday, Wednesday,"


def post(server, route="/generate", inputs=PROMPT, **parameters):
    return server.http.post(route, json={"inputs": inputs, "parameters": {"max_new_tokens": 6} | parameters})


def generate(server, **arguments):
    return fitting("GenerateResponse", body(post(server, **arguments)))


def stream(server, **arguments):
    return [fitting("StreamResponse", item) for item in events(post(server, "/generate_stream", **arguments))]


def test_details_list_the_reference_tokens_and_logprobs(smollm):
    model = reference(SMOLLM)
    prompt_ids = model.tokenizer.encode(PROMPT)
    answer_ids = model.greedy(prompt_ids, 6)
    reply = generate(smollm, details=True, decoder_input_details=True)
    details = reply["details"]
    first, *scored = details["prefill"] + details["tokens"]

    assert reply["generated_text"] == model.tokenizer.decode(answer_ids)
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 6, None)
    assert [token["id"] for token in details["prefill"]] == prompt_ids
    assert [token["id"] for token in details["tokens"]] == answer_ids
    assert "".join(token["text"] for token in details["prefill"]) == PROMPT
    assert first["logprob"] is None
    assert [token["logprob"] for token in scored] == pytest.approx(
        model.logprobs(prompt_ids + answer_ids), abs=1e-3
    )


def test_what_was_not_asked_for_is_left_out(gpt2):
    assert list(generate(gpt2)) == ["generated_text"]
    details = generate(gpt2, details=True)["details"]
    assert details["prefill"] == []
    assert "top_tokens" not in details


def test_a_stream_has_one_event_a_token_and_ends_with_the_whole_text(gpt2):
    whole = generate(gpt2, details=True)
    *earlier, last = items = stream(gpt2, details=True)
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


def test_a_stop_string_inside_a_token_ends_the_answer_and_stays(smollm):
    reply = generate(smollm, stop=["ursd"], details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (" Thursday", "stop_sequence")


def test_the_end_token_is_listed_and_can_be_ignored(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = reference(SMOLLM).tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    reply = generate(smollm, inputs=prompt, max_new_tokens=60, details=True)
    last, count = reply["details"]["tokens"][-1], reply["details"]["generated_tokens"]
    assert (reply["details"]["finish_reason"], last["text"], last["special"]) == (
        "eos_token",
        "<|im_end|>",
        True,
    )
    assert "<|im_end|>" not in reply["generated_text"]

    longer = generate(smollm, inputs=prompt, max_new_tokens=count + 2, details=True, ignore_eos=True)[
        "details"
    ]
    assert (longer["finish_reason"], longer["generated_tokens"]) == ("length", count + 2)


def test_top_tokens_start_with_the_greedy_choice(gpt2):
    details = generate(gpt2, details=True, top_n_tokens=3)["details"]
    for token, top in zip(details["tokens"], details["top_tokens"], strict=True):
        assert len(top) == 3
        assert (top[0]["id"], top[0]["text"]) == (token["id"], token["text"])
        assert top[0]["logprob"] >= top[1]["logprob"] >= top[2]["logprob"]
    assert [len(item["top_tokens"]) for item in stream(gpt2, top_n_tokens=2)] == [2] * 6


def test_truncation_keeps_the_end_and_full_text_keeps_it_all(gpt2):
    long_prompt = "word " * 300 + "end. " + PROMPT
    reply = generate(gpt2, inputs=long_prompt, truncate=6, return_full_text=True)
    assert reply["generated_text"] == long_prompt + generate(gpt2, inputs=" " + PROMPT)["generated_text"]


def test_the_reported_seed_repeats_a_sampled_answer(gpt2):
    first = generate(gpt2, do_sample=True, details=True)
    again = generate(gpt2, do_sample=True, seed=first["details"]["seed"])
    assert again["generated_text"] == first["generated_text"]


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


def test_the_root_route_answers_with_a_list_and_the_full_text(gpt2):
    answer = generate(gpt2)["generated_text"]
    assert body(post(gpt2, "/")) == [{"generated_text": PROMPT + answer}]
    assert body(post(gpt2, "/", return_full_text=False)) == [{"generated_text": answer}]
    request = {"inputs": PROMPT, "parameters": {"max_new_tokens": 6}, "stream": True}
    assert events(gpt2.http.post("/", json=request))[-1]["generated_text"] == PROMPT + answer


def test_headers_give_true_counts(gpt2):
    headers = post(gpt2, inputs="Café, Tuesday").headers
    tokens = body(post(gpt2, "/tokenize", inputs="Café, Tuesday"))
    assert (headers["x-compute-characters"], headers["x-generated-tokens"]) == ("13", "6")
    assert int(headers["x-prompt-tokens"]) == len(tokens)
    parts = sum(int(headers[f"x-{part}-time"]) for part in ("validation", "queue", "inference"))
    assert parts == pytest.approx(int(headers["x-total-time"]), abs=3)
    assert float(headers["x-compute-time"]) * 1000 == pytest.approx(int(headers["x-total-time"]), abs=2)
    assert int(headers["x-time-per-token"]) == int(headers["x-inference-time"]) // 6

    streamed = post(gpt2, "/generate_stream").headers
    assert (streamed["cache-control"], streamed["x-accel-buffering"]) == ("no-cache", "no")
    assert streamed["x-compute-type"] == headers["x-compute-type"]
    assert "x-total-time" not in streamed


def test_tokenize_gives_byte_offsets_and_ignores_the_limits(smollm):
    text = "Café au lait " * 100
    tokens = fitting("TokenizeResponse", body(post(smollm, "/tokenize", inputs=text, truncate=2)))
    assert [token["id"] for token in tokens] == reference(SMOLLM).tokenizer.encode(text)
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)


def test_info_states_the_limits(smollm):
    info = fitting("Info", body(smollm.http.get("/info")))
    assert (info["model_id"], info["model_dtype"]) == (SMOLLM, "float32")
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (128, 256)
