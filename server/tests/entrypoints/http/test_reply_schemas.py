"""Replies against the schemas of both TGI releases, and requests made up from our own."""

import re

import pytest
from jsonschema import Draft202012Validator

from schemas.replies import DONE, RELEASES, body, events

DETAILS = {"max_new_tokens": 2, "details": True, "top_n_tokens": 2}
GENERATE = {"inputs": "One", "parameters": DETAILS}
BEST = {
    "inputs": "One two",
    "parameters": DETAILS | {"best_of": 2, "top_k": 9, "decoder_input_details": True},
}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "temperature": 0}
SCORED = CHAT | {"logprobs": True, "top_logprobs": 1, "n": 2}
CALL = CHAT | {"tools": [{"function": {"name": "ping"}}], "tool_choice": "ping", "max_tokens": 40}
COMPLETION = {"prompt": ["One", "Two"], "max_tokens": 2, "ignore_eos": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
BOTH = tuple(RELEASES)

# The last column has the deliberate differences, which docs/http.md lists: where, and in which releases.
CASES = [
    ("/generate", BEST, {}),
    ("/generate", {"inputs": "One", "parameters": {"max_new_tokens": 1}}, {}),
    ("/generate_stream", GENERATE, {}),
    ("/", GENERATE, {"$": ("2.3.0",)}),
    ("/", GENERATE | STREAM, {}),
    ("/tokenize", GENERATE, {}),
    ("/chat_tokenize", CHAT, {}),
    ("/info", None, {}),
    ("/v1/models", None, {"$": BOTH}),
    ("/invocations", CHAT, {}),
    ("/v1/chat/completions", SCORED, {}),
    ("/v1/chat/completions", SCORED | STREAM, {"$.choices[].delta": BOTH}),
    ("/v1/chat/completions", CALL, {}),
    ("/v1/chat/completions", CALL | STREAM, {"$.choices[].delta": BOTH}),
    ("/v1/completions", COMPLETION, {}),
    ("/v1/completions", COMPLETION | {"logprobs": 1}, {"$.choices[].logprobs": BOTH}),
    ("/v1/completions", COMPLETION | STREAM, {"$.choices[].finish_reason": BOTH}),
]


@pytest.mark.parametrize(("route", "request_body", "differences"), CASES, ids=[case[0] for case in CASES])
def test_a_reply_fits_both_releases_but_for_the_listed_differences(
    long_server, route, request_body, differences
):
    response = (
        long_server.http.post(route, json=request_body) if request_body else long_server.http.get(route)
    )
    media_type = response.headers["content-type"]
    replies = events(response) if media_type == "text/event-stream" else [body(response)]
    for release, spec in RELEASES.items():
        if route not in spec["routes"]:
            continue
        validator = Draft202012Validator({"$defs": spec["$defs"], **spec["routes"][route][media_type]})
        errors = [error for reply in replies if reply != DONE for error in validator.iter_errors(reply)]
        places = {re.sub(r"\d+", "", error.json_path) for error in errors}
        assert places == {place for place, releases in differences.items() if release in releases}, release
