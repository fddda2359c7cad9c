"""Replies against the schemas of both TGI releases, and requests made up from our own."""

import re
import subprocess

import pytest
from jsonschema import Draft202012Validator

from harness import SCRIPTS, launch
from schemas.replies import DONE, RELEASES, body, events
from small_models import save_model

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
def test_a_reply_fits_both_releases_but_for_the_listed_differences(roomy, route, request_body, differences):
    response = roomy.http.post(route, json=request_body) if request_body else roomy.http.get(route)
    media_type = response.headers["content-type"]
    replies = events(response) if media_type == "text/event-stream" else [body(response)]
    for release, spec in RELEASES.items():
        if route not in spec["routes"]:
            continue
        validator = Draft202012Validator({"$defs": spec["$defs"], **spec["routes"][route][media_type]})
        errors = [error for reply in replies if reply != DONE for error in validator.iter_errors(reply)]
        places = {re.sub(r"\d+", "", error.json_path) for error in errors}
        assert places == {place for place, releases in differences.items() if release in releases}, release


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
