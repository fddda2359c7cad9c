"""A server with a keys file, as its tenants see it."""

import contextlib
import json
import re

import anthropic
import openai
import pytest

from in_process_server import serve
from references import SMOLLM
from server_client import SMALL_LIMITS

SLOTS = 16  # of the batch, and of the server
LIMITS = {
    "flood": {},
    "other": {},
    "single": {"max_concurrent_requests": 1},
    "metered": {"tokens_per_minute": 6},
    "batch": {"tokens_per_minute": 6},
}
CHAT = {"model": "tgi", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


def key(name):
    return f"the-secret-key-of-{name}"


def signed(name):
    return {"authorization": f"Bearer {key(name)}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    entries = {name: {"keys": [key(name), key(f"{name}-2")]} | each for name, each in LIMITS.items()}
    path.write_text(json.dumps(entries))
    flags = "--api-keys-file", str(path), "--max-concurrent-requests", str(SLOTS)
    with serve(SMOLLM, *SMALL_LIMITS, *flags, env={"AIP_PREDICT_ROUTE": "/predict"}) as server:
        yield server


def post(server, name, route="/v1/completions", **body):
    return server.http.post(route, json=body, headers=signed(name))


@contextlib.contextmanager
def streaming(server, name, count):
    """Keeps so many long answers running."""
    body = {"prompt": "Go", "n": count, "max_tokens": 250, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body, headers=signed(name)) as reply:
        assert reply.status_code == 200
        server.wait_until(lambda: server.metric("tgi_batch_current_size") == count)
        yield
    server.wait_until(lambda: server.metric("tgi_tenant_running", signed(name), tenant=name) == 0)


def test_a_keys_file_alone_closes_the_server_and_no_key_is_shown(server):
    for route in "/info", "/v1/models", "/v1/files", "/docs":
        assert server.http.get(route).status_code == 401
    document = server.http.get("/api-doc/openapi.json", headers=signed("other"))
    assert document.json()["paths"]["/generate"]["post"]["security"] == [{"key": []}]
    info = server.http.get("/info", headers=signed("other"))
    assert info.status_code == 200
    assert "secret-key" not in info.text + server.http.get("/metrics").text + server.log()


def test_another_key_is_served_while_a_flood_holds_the_server_and_the_batch(server, slow_steps):
    with streaming(server, "flood", SLOTS):
        refused = post(server, "flood", prompt="More")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert post(server, "other", prompt="Hi", max_tokens=1).status_code == 200
        assert server.metric("tgi_tenant_running", signed("flood"), tenant="flood") == SLOTS


def test_cache_hits_follow_the_name(server):
    def hits(name):
        reply = post(server, name, prompt=list(range(100, 140)), max_tokens=1)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [hits("flood"), hits("other"), hits("flood-2")] == [0, 0, 32]


def test_a_stored_response_follows_the_name(server):
    made = post(server, "flood", "/v1/responses", input="Hi", max_output_tokens=16).json()
    replies = [
        server.http.get(f"/v1/responses/{made['id']}", headers=signed(n)) for n in ("other", "flood-2")
    ]
    assert [reply.status_code for reply in replies] == [404, 200]


def test_the_limit_on_concurrency(server, slow_steps):
    with streaming(server, "single", 1):
        refused = post(server, "single-2", "/generate", inputs="Hi")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "`single` may have 1 requests" in refused.json()["error"]
    assert post(server, "single", prompt="Hi", max_tokens=1).status_code == 200
    # No retry could help these.
    assert post(server, "single", prompt="Hi", n=2).status_code == 422
    assert post(server, "single", "/predict", instances=[{"inputs": "Hi"}] * 2).status_code == 422


def test_the_limit_on_tokens_in_each_clients_form_and_the_usage(server):
    assert post(server, "metered", prompt=[7] * 100, max_tokens=5, ignore_eos=True).status_code == 200
    options = {"api_key": key("metered"), "max_retries": 0}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        with pytest.raises(openai.RateLimitError) as first:
            client.chat.completions.create(**CHAT, stream=True)
        assert first.value.code == "rate_limit_exceeded"
    with anthropic.Anthropic(base_url=server.url, **options) as client:
        with pytest.raises(anthropic.RateLimitError) as second:
            client.messages.create(**CHAT)
        assert second.value.body["error"]["type"] == "rate_limit_error"
    for refusal in first, second:  # 100 tokens are missing, and each takes 10 s
        assert 900 < int(refusal.value.response.headers["retry-after"]) <= 1000
    names = "requests", "rate_limited", "prompt_tokens", "generated_tokens"
    usage = [server.metric(f"tgi_tenant_{name}_total", signed("metered"), tenant="metered") for name in names]
    assert usage == [3, 2, 100, 5]


@pytest.mark.parametrize(
    ("headers", "shown"), [({}, set()), (signed("nobody"), set()), (signed("other"), {"other"})]
)
def test_the_metrics_show_a_tenants_usage_only_to_its_own_key(server, headers, shown):
    text = server.http.get("/metrics", headers=headers).raise_for_status().text
    assert "tgi_queue_size" in text
    assert set(re.findall(r'tenant="(.*?)"', text)) == shown


def test_a_batch_with_more_tokens_than_the_bucket_holds_is_answered_once(server):
    instances = [{"inputs": "Hi there " * 9, "parameters": {"max_new_tokens": 1}}] * 3
    assert [post(server, "batch", "/predict", instances=instances).status_code for _ in "12"] == [200, 429]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", lambda priority: {"prompt": "Hi", "max_tokens": 1, "priority": priority}),
        ("/v1/chat/completions", lambda priority: CHAT | {"priority": priority}),
        ("/v1/messages", lambda priority: CHAT | {"priority": priority}),
        ("/v1/responses", lambda priority: {"input": "Hi", "max_output_tokens": 16, "priority": priority}),
        ("/generate", lambda priority: {"inputs": "Hi", "parameters": {"priority": priority}}),
    ],
)
def test_priority_reaches_the_engine(server, monkeypatch, route, body):
    dispatcher, sent = server._llm.dispatcher, []
    submit = dispatcher.submit
    monkeypatch.setattr(dispatcher, "submit", lambda *args: sent.append(args[0]) or submit(*args))
    assert post(server, "other", route, **body(-3)).status_code == 200
    assert "`priority` must be" in post(server, "other", route, **body(2**63)).text
    assert [(each.tenant, each.priority) for each in sent] == [("other", -3)]
