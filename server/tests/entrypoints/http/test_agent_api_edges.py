"""What /v1/responses and /v1/messages do with images, and when a stream fails half way."""

import base64

import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from families import VISION_FAMILIES
from in_process_server import serve, serve_real_model
from references import SMOLLM
from schemas.replies import body
from sdk_types import events_of
from server_client import SMALL_LIMITS
from vision_models import data_url, picture, png, save_vision_model


def test_a_stream_that_fails_says_so_in_its_apis_form():
    with serve(SMOLLM, *SMALL_LIMITS, "--request-timeout", "1") as server:
        server.executor.step_seconds = 1.5
        reply = server.http.post("/v1/responses", json={"input": "Hi", "stream": True})
        created, *_, error, failed = events_of(ResponseStreamEvent, reply)
        assert (created.type, error.type, failed.type) == ("response.created", "error", "response.failed")
        assert "--request-timeout" in failed.response.error.message
        assert server.http.get(f"/v1/responses/{failed.response.id}").status_code == 404
        request = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}
        reply = server.http.post("/v1/messages", json=request | {"stream": True})
        assert events_of(RawMessageStreamEvent | ErrorResponse, reply)[-1].error.type == "timeout_error"


@pytest.mark.release
def test_an_image_is_seen_and_counted_as_in_a_chat(tmp_path):
    image, question = picture(50, 50), "What is it?"
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png(image)).decode()}

    def turn(*parts):
        return [{"role": "user", "content": list(parts)}]

    chat = turn(
        {"type": "image_url", "image_url": {"url": data_url(image)}}, {"type": "text", "text": question}
    )
    items = turn(
        {"type": "input_image", "image_url": data_url(image)}, {"type": "input_text", "text": question}
    )
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    flags = ("--dtype", "float32", "--max-total-tokens", "400", "--execution", "eager", "--warmup", "off")
    with serve_real_model(str(save_vision_model(tmp_path, VISION_FAMILIES[0])), *flags) as server:

        def post(route, **fields):
            return body(server.http.post(f"/v1/{route}", json={"temperature": 0} | fields))

        def count(*blocks):
            return post("messages/count_tokens", messages=turn(*blocks))["input_tokens"]

        wanted = post("chat/completions", messages=chat, max_tokens=4)
        text, tokens = wanted["choices"][0]["message"]["content"], wanted["usage"]["prompt_tokens"]
        assert post("responses", input=items, max_output_tokens=4)["output"][0]["content"][0]["text"] == text
        assert post("messages", messages=turn(*blocks), max_tokens=4)["content"][0]["text"] == text
        assert post("responses/input_tokens", input=items)["input_tokens"] == count(*blocks) == tokens
        result = {"type": "tool_result", "tool_use_id": "1"}
        image_tokens = tokens - count(blocks[1])
        assert (
            count(result | {"content": blocks}) - count(result | {"content": blocks[1:]}) >= image_tokens - 1
        )
