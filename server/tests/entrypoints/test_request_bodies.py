import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tgi_server.entrypoints.http.bodies import MAX_DEPTH, parse_json
from tgi_server.entrypoints.http.errors import BodyError
from tgi_server.entrypoints.http.tgi.parameters import read_options
from tgi_server.entrypoints.http.tgi.schema import GenerateRequest


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"", 400),
        (b'{"inputs": "a"', 400),
        (b'{"inputs": "\xff"}', 400),
        (b'{"inputs": "\\ud800 "}', 400),
        (b'{"inputs": "a", "parameters": {"temperature": NaN}}', 400),
        (b'{"inputs": "a", "parameters": {"grammar": ' + b"[" * 100_000, 400),
        (b'{"inputs": "a", "unknown": ' + b"[" * 100_000, 400),
        (b"[]", 422),
        (b"{}", 422),
        (b'{"inputs": "a", "parameters": null}', 422),
        (b'{"inputs": "a", "parameters": {"top_k": 0.5}}', 422),
        (b'{"inputs": "a", "parameters": {"temperature": 1e999}}', 422),
        (b'{"inputs": "a", "parameters": {"seed": ' + b"9" * 5000 + b"}}", 422),
    ],
    ids=lambda value: str(value)[:60],
)
def test_an_unreadable_body_has_its_status(data, status):
    with pytest.raises(BodyError) as refusal:
        parse_json(data, GenerateRequest)
    assert refusal.value.status == status


@given(
    layers=st.lists(st.text('[]{}"\\é', max_size=4), min_size=1, max_size=5),
    depth=st.integers(MAX_DEPTH - 1, MAX_DEPTH + 2),
)
def test_nesting_is_limited_exactly_whatever_strings_hold(layers, depth):
    ignored = 0
    for level in range(depth - 1):
        text = layers[level % len(layers)]
        ignored = {text: ignored} if len(text) % 2 else [text, ignored, text]
    data = json.dumps({"inputs": layers[0], "wide": [[]] * 200, "ignored": ignored}).encode()
    if depth <= MAX_DEPTH:
        assert parse_json(data, GenerateRequest).inputs == layers[0]
    else:
        with pytest.raises(BodyError, match=f"at most {MAX_DEPTH} levels"):
            parse_json(data, GenerateRequest)


@pytest.mark.parametrize(
    ("body", "temperature"),
    [
        ({}, 1),
        ({"parameters": {}}, 0),
        ({"parameters": {"seed": 3, "repetition_penalty": 1.2, "temperature": 1}}, 0),
        ({"parameters": {"do_sample": True}}, 1),
        ({"parameters": {"do_sample": True, "temperature": 0}}, 0),
        ({"parameters": {"temperature": 0.5}}, 0.5),
        ({"parameters": {"top_k": 3}}, 1),
        ({"parameters": {"top_p": 0.5}}, 1),
        ({"parameters": {"typical_p": 0.5}}, 1),
    ],
)
def test_what_turns_sampling_on(body, temperature):
    request = parse_json(json.dumps({"inputs": "a"} | body).encode(), GenerateRequest)
    assert read_options(request.parameters, stream=False).temperature == temperature
