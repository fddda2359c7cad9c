"""A server that was started with vLLM's flags."""

import pytest

from in_process_server import serve
from references import SMOLLM
from schemas.replies import body, events

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ greeting }}"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def server():
    flags = ("--served-model-name", "first", "org/second", "--max-model-len", "256", "--max-num-seqs", "4")
    templating = ("--chat-template", TEMPLATE, "--default-chat-template-kwargs", '{"greeting": "Hello"}')
    with serve(SMOLLM, *flags, *templating) as server:
        yield server


def test_the_model_is_listed_under_each_name_and_replies_with_the_first(server):
    listed = body(server.http.get("/v1/models"))["data"]
    assert [(each["id"], each["max_model_len"]) for each in listed] == [("first", 256), ("org/second", 256)]
    assert body(server.http.get("/v1/models/org/second")) == listed[1]
    assert (
        body(server.http.post("/v1/chat/completions", json=HELLO | {"model": "org/second"}))["model"]
        == "first"
    )
    assert (
        events(server.http.post("/v1/chat/completions", json=HELLO | {"stream": True}))[0]["model"] == "first"
    )


def test_the_given_template_renders_chats(server):
    def prompt(**fields):
        return body(server.http.post("/chat_tokenize", json=HELLO | fields))["templated_text"]

    assert prompt() == "user: Hi\nHello"
    assert prompt(chat_template_kwargs={"greeting": "Hey"}) == "user: Hi\nHey"
