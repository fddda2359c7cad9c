"""Input at ten times each limit in the docs, to a router whose memory is capped."""

import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import SMOLLM, launch, local_only
from references import TEXT

pytestmark = [pytest.mark.servers, local_only]

SPARE_BYTES = 2**29
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
LONGEST_TEXT = TEXT * (1_990_000 // len(TEXT))


def generate(inputs="Hi", **parameters):
    return "/generate", {"inputs": inputs, "parameters": parameters}


def chat(**fields):
    return CHAT, {"messages": HI, **fields}


def schema(value):
    return generate(grammar={"type": "json", "value": value})


def nested(levels):
    return '{"items": ' * levels + "{}" + "}" * levels


def tools(count, name="f"):
    return [{"type": "function", "function": {"name": f"{name}{number}"}} for number in range(count)]


CHAIN = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(4000)} | {"d4000": {}}
CASES = {
    "prompt tokens": (*generate(" word" * 40950), 422),
    "a prompt that fills the body": (*generate(LONGEST_TEXT), 422),
    "a chat that fills the body": (*chat(messages=[{"role": "user", "content": LONGEST_TEXT}]), 400),
    "prompt ids": (COMPLETIONS, {"prompt": [1] * 40950}, 400),
    "new tokens": (*generate(max_new_tokens=40960), 422),
    "truncate": (*generate(truncate=40950), 422),
    "stop strings": (*generate(stop=list(map(str, range(640)))), 422),
    "a stop string's length": (*generate(stop=["a" * 10240]), 422),
    "top tokens": (*generate(top_n_tokens=200), 422),
    "best_of": (*generate(best_of=20, do_sample=True), 422),
    "prompts": (COMPLETIONS, {"prompt": ["a"] * 1280}, 422),
    "n": (*chat(n=1280), 422),
    "instances": ("/vertex", {"instances": [{"inputs": "a"}] * 1280}, 422),
    "biases": (*chat(logit_bias={str(n): 1 for n in range(10240)}), 422),
    "tools": (*chat(tools=tools(1280)), 422),
    "a tool's name": (*chat(tools=tools(1, "f" * 1280)), 422),
    "a schema's levels": (*schema(nested(640)), 422),
    "a schema's properties": (*schema({"properties": {f"p{n}": {} for n in range(50000)}}), 422),
    "a schema's references": (*schema({"$ref": "#/$defs/d0", "$defs": CHAIN}), 422),
    "a grammar's length": (*generate(grammar={"type": "regex", "value": "a" * 10_000_000}), 413),
    "the body's levels": ("/generate", nested(1280), 400),
    "the body": (*generate("a" * 20_000_000), 413),
}


@pytest.fixture(scope="module")
def server():
    with launch(SMOLLM, "--max-batch-total-tokens", "4096", "--warmup", "off") as server:
        assert server.http.get("/info").json()["max_total_tokens"] == 4096
        router = server.router()
        router.rlimit(resource.RLIMIT_DATA, (router.memory_info().data + SPARE_BYTES,) * 2)
        yield server
        assert server.token_ids("Hi", max_new_tokens=2)
        assert "Traceback" not in server.log()


def send(server, route, body, is_chunked=False):
    data = (body if isinstance(body, str) else json.dumps(body)).encode()
    started, headers = time.perf_counter(), {"content-type": "application/json"}
    reply = server.http.post(route, content=iter([data]) if is_chunked else data, headers=headers)
    return reply, time.perf_counter() - started


@pytest.mark.parametrize(
    "is_timed",
    [
        pytest.param(False, marks=pytest.mark.quick_form),
        pytest.param(True, marks=[pytest.mark.release, pytest.mark.alone]),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_it_is_refused(server, case, is_timed):
    route, body, status = CASES[case]
    for is_chunked in (False, True):
        reply, seconds = send(server, route, body, is_chunked)
        assert reply.status_code == status
        assert len(reply.text) < 1000
        assert "error_type" in reply.json()
        assert seconds < 1 or not is_timed


def test_so_are_headers(server):
    try:
        assert server.http.get("/live", headers={"x": "a" * 655_360}).status_code == 431
    except httpx.TransportError:  # the connection may close before all is sent
        assert server.is_ready()


def test_tokenizing_huge_prompts_blocks_nobody(server):
    """There are more of them than workers, and small requests overtake them."""
    with ThreadPoolExecutor() as pool:
        request = generate(LONGEST_TEXT, truncate=4, max_new_tokens=1)
        huge = [pool.submit(send, server, *request) for _ in range(3)]
        server.wait_until(lambda: server.metric("tgi_load") >= 3 / 128)
        for _ in range(5):
            assert server.http.post("/tokenize", json={"inputs": "Hi"}).status_code == 200
        assert not any(future.done() for future in huge)
        assert [future.result()[0].status_code for future in huge] == [200] * 3
