"""Checks the replies and events of /v1/responses and /v1/messages against the SDKs' own types."""

import functools
import json

import pydantic

# OpenAI's API sends these, and its SDK does not declare them.
_UNDECLARED = {
    ("Response", "store"),
    ("ResponseFunctionCallArgumentsDoneEvent", "name"),
    ("ResponseErrorEvent", "error"),
}
_adapter = functools.cache(pydantic.TypeAdapter)

TEMPLATE = "reasoning and tools"
WEATHER_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Report(pydantic.BaseModel):
    city: str
    degrees: int


REPORT = Report(city="Oslo", degrees=21)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def strictly(kind, text):
    """Returns the JSON as that type, with no coercion and no undeclared field. The SDKs check neither."""
    value = _adapter(kind).validate_json(text, strict=True)
    assert set(_extra_fields(value)) <= _UNDECLARED
    return value


def reply_of(kind, response, status=200):
    assert response.status_code == status, response.text
    return strictly(kind, response.text)


def events_of(kind, response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        if block != ":":
            name, data = block.split("\n")
            events.append(strictly(kind, data.removeprefix("data: ")))
            assert name == f"event: {events[-1].type}"
    return events


def _extra_fields(value):
    if isinstance(value, pydantic.BaseModel):
        yield from ((type(value).__name__, name) for name in value.model_extra or ())
        value = list(vars(value).values())
    for each in value if isinstance(value, list) else ():
        yield from _extra_fields(each)
