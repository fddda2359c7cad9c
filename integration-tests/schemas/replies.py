"""Reading a server's replies, and checking them against the structure of TGI 3.3.7's."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator

DONE = "[DONE]"

_DEFINITIONS = json.loads(Path(__file__).with_name("tgi-3.3.7.json").read_text())


def fitting(schema, reply):
    Draft202012Validator({"$defs": _DEFINITIONS, "$ref": f"#/$defs/{schema}"}).validate(reply)
    return reply


def body(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/json"
    return response.json()


def events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    assert all(block == ":" or block.startswith("data: ") for block in blocks)
    payloads = [block.removeprefix("data: ") for block in blocks if block != ":"]
    return [payload if payload == DONE else json.loads(payload) for payload in payloads]


def refusal(response, status=422):
    """The message of a refusal."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    if response.url.path.startswith("/v1/"):
        assert response.json()["error"]["type"] == response.json()["error_type"]
        return response.json()["error"]["message"]
    return fitting("ErrorResponse", response.json())["error"]
