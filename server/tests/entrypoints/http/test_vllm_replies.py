"""The request fields of vLLM that add to a reply, or change its text."""

import pytest

from reciter import serve_reciter
from schemas.replies import body, events

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DAYS = "Monday, Tuesday, Wednesday,"
MESSAGES = [{"role": "user", "content": "Name the days."}, {"role": "assistant", "content": DAYS}]
both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETIONS])


def post(server, route, **fields):
    prompt = {"messages": MESSAGES} if route == CHAT else {"prompt": DAYS}
    return server.http.post(route, json={**prompt, "temperature": 0, "max_tokens": 4, **fields})


def whole(server, route, **fields):
    """Returns the first choice, together with the fields that a chat has in its envelope."""
    reply = body(post(server, route, **fields))
    return reply | reply["choices"][0]


def chunks(server, route, **fields):
    streamed = events(post(server, route, stream=True, **fields))[:-1]
    return [chunk | chunk["choices"][0] for chunk in streamed if chunk["choices"]]


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


def texts(server, route, **fields):
    """Returns the text of a whole reply and that of a stream, which is one text if they agree."""
    return {text_of(whole(server, route, **fields)), "".join(map(text_of, chunks(server, route, **fields)))}


@both_routes
def test_the_stop_reason_names_the_string_or_the_token(server, route):
    [friday] = server.tokenizer.encode(" Friday")
    for fields, reason in ({"stop": ["x", "Fri"]}, "Fri"), ({"stop_token_ids": [friday]}, friday), ({}, None):
        assert whole(server, route, **fields)["stop_reason"] == reason
        assert chunks(server, route, **fields)[-1]["stop_reason"] == reason


@both_routes
def test_a_stop_string_does_not_count_within_the_minimum_length(server, route):
    assert texts(server, route, stop=",", max_tokens=8, min_tokens=1) == {" Thursday"}
    assert texts(server, route, stop=",", max_tokens=8, min_tokens=2) == {" Thursday, Friday"}


@both_routes
def test_special_tokens_stay_on_request_but_for_the_last(server, route):
    start, end = {"logit_bias": {"1": 100}}, {"logit_bias": {"2": 100}}
    assert texts(server, route, **start) == {""}
    assert texts(server, route, skip_special_tokens=False, **start) == {"<|im_start|>" * 4}
    assert texts(server, route, skip_special_tokens=False, **end) == {""}
    assert texts(server, route, skip_special_tokens=False, include_stop_str_in_output=True, **end) == {
        "<|im_end|>"
    }


def test_a_chat_echoes_the_message_that_it_continues(server):
    assert texts(server, CHAT, echo=True) == {f"{DAYS} Thursday, Friday,"}
    assert texts(server, CHAT, echo=True, messages=MESSAGES[:1]) == texts(server, CHAT, messages=MESSAGES[:1])


@both_routes
def test_token_ids_and_a_running_usage_come_whole_and_streamed(server, route):
    reply = whole(server, route, return_token_ids=True)
    assert server.tokenizer.decode(reply["prompt_token_ids"]).endswith(DAYS)
    assert reply["token_ids"] == server.model.greedy(reply["prompt_token_ids"], 4)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    streamed = chunks(server, route, return_token_ids=True, stream_options=usage, n=2)
    for index in 0, 1:
        own = [chunk for chunk in streamed if chunk["index"] == index]
        assert [chunk.get("prompt_token_ids") for chunk in own] == [
            reply["prompt_token_ids"],
            None,
            None,
            None,
        ]
        assert [each for chunk in own for each in chunk["token_ids"]] == reply["token_ids"]
        assert [chunk["usage"]["completion_tokens"] for chunk in own] == [1, 2, 3, 4]
        assert own[-1]["usage"]["total_tokens"] == reply["usage"]["total_tokens"]
    assert not whole(server, route).keys() & {"token_ids", "prompt_token_ids", "prompt_logprobs"}


@both_routes
def test_the_prompt_and_the_answer_each_get_their_own_count_of_alternatives(server, route):
    one = {"logprobs": True, "top_logprobs": 1} if route == CHAT else {"logprobs": 1}
    reply = whole(
        server, route, prompt_logprobs=3, return_token_ids=True, return_tokens_as_token_ids=True, **one
    )
    ids, (first, *scored) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    assert first is None
    assert [
        each[str(token_id)]["logprob"] for token_id, each in zip(ids[1:], scored, strict=True)
    ] == pytest.approx(server.model.logprobs(ids))
    assert {frozenset(entry["rank"] for entry in each.values()) - {None} for each in scored} == {
        frozenset({1, 2, 3})
    }
    assert scored[-1][str(ids[-1])].items() >= {"rank": 1, "decoded_token": ","}.items()
    if route == CHAT:
        tops = [[top["token"] for top in each["top_logprobs"]] for each in reply["logprobs"]["content"]]
    else:
        tops = list(map(list, reply["logprobs"]["top_logprobs"]))
    assert tops == [[f"token_id:{each}"] for each in reply["token_ids"]]


@both_routes
def test_beam_search_gives_the_likeliest_answers_in_order(server, route):
    beams = {"use_beam_search": True, "n": 3, "temperature": None, "return_token_ids": True}
    reply = whole(server, route, length_penalty=0.5, **beams)
    answers = [choice["token_ids"] for choice in reply["choices"]]
    scores = [sum(server.model.logprobs(reply["prompt_token_ids"] + ids)[-4:]) for ids in answers]
    assert scores == sorted(set(scores), reverse=True)
    assert text_of(reply) == " Thursday, Friday,"
    streamed = chunks(server, route, **beams)
    assert [[each["token_ids"][0] for each in streamed if each["index"] == at] for at in range(3)] == answers


def test_a_stream_has_the_ids_of_markers_too_and_special_tokens_leave_them_parsed():
    script = "<think>\nHm.\n</think>\n\nA<|im_start|>B"
    with serve_reciter("reasoning and tools") as server:
        server.recite(script, script)
        fields = {"messages": MESSAGES[:1], "max_tokens": 64, "return_token_ids": True}
        reply = whole(server, CHAT, skip_special_tokens=False, **fields)
        assert (reply["message"]["reasoning"], text_of(reply)) == ("Hm.", "A<|im_start|>B")
        streamed = chunks(server, CHAT, **fields)
        assert [each for chunk in streamed for each in chunk["token_ids"]] == reply["token_ids"]
