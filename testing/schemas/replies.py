"""Reading a server's replies, and checking them against the structure of TGI's."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator

DONE = "[DONE]"

# For each release: `routes` has the schema of a success by media type, and `$defs` the named ones.
RELEASES = {
    release: json.loads(Path(__file__).with_name(f"tgi-{release}.json").read_text())
    for release in ("2.3.0", "3.3.7")
}


def fitting(schema, reply):
    Draft202012Validator({"$defs": RELEASES["3.3.7"]["$defs"], "$ref": f"#/$defs/{schema}"}).validate(reply)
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
