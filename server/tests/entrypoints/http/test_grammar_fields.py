"""The `grammar` parameter, with llguidance's real masks."""

import json
import random
import string

import pytest

DAYS = "Monday, Tuesday, Wednesday,"


def test_tgis_own_example_gives_an_object_with_only_its_keys(server):
    grammar = {"type": "json", "value": {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}}
    for seed in range(3):
        parameters = {"grammar": grammar, "do_sample": True, "temperature": 2, "seed": seed}
        reply = server.http.post("/generate", json={"inputs": DAYS, "parameters": parameters})
        assert json.loads(reply.json()["generated_text"]) in ({"on": True}, {"on": False})


def words(count):
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(count)]


@pytest.mark.parametrize(
    ("kind", "value", "status"),
    [
        ("regex", r"(\w+\s*){1,500}", 422),
        ("json", {"properties": {"a": {"pattern": r"^(\w+\s*){1,5000}$"}}, "required": ["a"]}, 422),
        ("json", {"enum": words(50_000)}, 200),
        ("json", {"enum": [{"a": at} for at in range(2100)]}, 200),
        ("json", {"type": "object", "properties": {name: {"type": "null"} for name in words(1000)}}, 200),
    ],
    ids=["ambiguous", "ambiguous pattern", "enum", "enum of objects", "optional properties"],
)
def test_a_large_grammar_is_served_or_refused_before_any_token(server, kind, value, status):
    parameters = {"grammar": {"type": kind, "value": value}, "max_new_tokens": 8}
    reply = server.http.post("/generate", json={"inputs": DAYS, "parameters": parameters})
    assert reply.status_code == status, reply.text
    assert status == 200 or "too many ways" in reply.json()["error"]


@pytest.mark.usefixtures("slow_steps")
def test_a_bad_grammar_or_bias_is_refused_and_a_running_stream_goes_on(server):
    solo = server.token_ids(DAYS, max_new_tokens=12)
    events = server.stream(DAYS, max_new_tokens=12)
    beside = [next(events)]
    for kind, value, cause in (("json", {"type": "teapot"}, "teapot"), ("regex", "([0-9", "unclosed")):
        body = {"inputs": DAYS, "parameters": {"grammar": {"type": kind, "value": value}}}
        for route in ("/generate", "/generate_stream"):
            reply = server.http.post(route, json=body)
            assert reply.status_code == 422
            assert cause in reply.json()["error"]
    reply = server.http.post("/v1/completions", json={"prompt": DAYS, "logit_bias": {"900000": 1}})
    assert reply.is_client_error is True
    assert "900000" in reply.json()["error"]["message"]
    assert [event["token"]["id"] for event in [*beside, *events]] == solo
