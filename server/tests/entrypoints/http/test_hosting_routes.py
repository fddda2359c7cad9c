"""The routes of SageMaker, Vertex AI and KServe, the model list and /chat_tokenize."""

import json
import socket

import openai
import pytest

from references import SMOLLM
from schemas.replies import DONE, body, events, refusal

PROMPTS = ("Monday, Tuesday, Wednesday,", "Café, thé,")
GREEDY = {"max_new_tokens": 3, "do_sample": False}
LONG = {"max_new_tokens": 240, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Café?"}], "max_tokens": 3, "temperature": 0}
INFER = "/v2/models/org/name/versions/7/infer"


def generated(server, inputs, parameters=GREEDY):
    reply = server.http.post("/generate", json={"inputs": inputs, "parameters": parameters})
    return body(reply)["generated_text"]


def instances(prompts, parameters=GREEDY):
    return {"instances": [{"inputs": prompt, "parameters": parameters} for prompt in prompts]}


def tensors(prompts, parameters=GREEDY):
    datas = [prompt if isinstance(prompt, list) else list(prompt.encode()) for prompt in prompts]
    inputs = [{"name": "in", "shape": [1, len(data)], "datatype": "BYTES", "data": data} for data in datas]
    outputs = [{"name": f"out{index}"} for index in range(len(prompts))]
    return {"id": "abc", "inputs": inputs, "outputs": outputs, "parameters": parameters}


BATCHES = pytest.mark.parametrize(("route", "batch"), [("/vertex", instances), (INFER, tensors)])


def test_chat_tokenize_gives_the_prompt_that_chat_uses(server):
    reply = body(server.http.post("/chat_tokenize", json=CHAT))
    tokenizer = server.tokenizer
    text = tokenizer.apply_chat_template(CHAT["messages"], tokenize=False, add_generation_prompt=True)
    tokens = reply["tokenize_response"]
    assert reply["templated_text"] == text
    assert [token["id"] for token in tokens] == tokenizer.encode(text, add_special_tokens=False)
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)
    assert "`messages`" in refusal(server.http.post("/chat_tokenize", json={"messages": []}))


def test_openai_lists_and_retrieves_the_model(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        [listed] = client.models.list()
        assert listed.id == SMOLLM
        assert listed.owned_by == SMOLLM
        assert listed.object == "model"
        assert listed.created == 0
        assert client.models.retrieve(SMOLLM) == listed
        with pytest.raises(openai.NotFoundError, match=SMOLLM):
            client.models.retrieve("gpt-4")
    assert body(server.http.get(f"/v1/models/{SMOLLM}"))["id"] == SMOLLM


def test_invocations_answers_as_the_route_that_the_body_is_for(server):
    def both(route, request):
        return (body(server.http.post(path, json=request)) for path in (route, "/invocations"))

    direct, invoked = both("/", {"inputs": PROMPTS[0], "parameters": GREEDY, "messages": []})
    assert direct == invoked
    completion = {"prompt": PROMPTS[0], "max_tokens": 3, "temperature": 0, "inputs": None}
    for route, request in ("/v1/chat/completions", CHAT), ("/v1/completions", completion):
        direct, invoked = both(route, request)
        assert direct["object"] == invoked["object"]
        assert direct["choices"] == invoked["choices"]
        assert events(server.http.post("/invocations", json=request | {"stream": True}))[-1] == DONE


@pytest.mark.parametrize(
    ("route", "request_body"),
    [
        ("/", {"inputs": 5}),
        ("/v1/chat/completions", {"messages": [{"content": "Hi"}]}),
        ("/v1/chat/completions", CHAT | {"top_p": 2}),
        ("/v1/completions", {"prompt": ""}),
    ],
)
def test_invocations_refuses_as_that_route_does(server, route, request_body):
    direct, invoked = (server.http.post(path, json=request_body) for path in (route, "/invocations"))
    assert invoked.status_code == 422
    assert invoked.json() == direct.json()


def test_vertex_answers_each_instance_in_order(server):
    seeded = {"max_new_tokens": 6, "seed": 5}
    batch = [*instances(PROMPTS)["instances"], CHAT | {"stream": True}, {"inputs": "I", "parameters": seeded}]
    chat = body(server.http.post("/v1/chat/completions", json=CHAT))["choices"][0]["message"]["content"]
    sampled = generated(server, "I", seeded | {"do_sample": True})
    assert sampled != generated(server, "I", seeded)
    expected = [*(generated(server, prompt) for prompt in PROMPTS), chat, sampled]
    assert body(server.http.post("/vertex", json={"instances": batch})) == {"predictions": expected}


def test_kserve_answers_in_bytes_and_describes_itself(server):
    answers = [list(generated(server, prompt).encode()) for prompt in PROMPTS]
    outputs = [
        {"name": f"out{index}", "shape": [1, len(data)], "datatype": "BYTES", "data": data}
        for index, data in enumerate(answers)
    ]
    assert body(server.http.post(INFER, json=tensors(PROMPTS))) == {"id": "abc", "outputs": outputs}
    model = INFER.removesuffix("/infer")
    assert body(server.http.get(model)) == {
        "name": "org/name",
        "version": "7",
        "extensions": ["infer", "ready"],
    }
    for route in "/v2/health/ready", f"{model}/ready":
        assert body(server.http.get(route)) == {"live": True, "ready": True}
    assert body(server.http.get("/v2"))["version"] == body(server.http.get("/info"))["version"]


@pytest.mark.parametrize(
    ("route", "request_body", "kind", "cause"),
    [
        ("/invocations", {"text": "Hi"}, "validation", "`inputs`, `messages`, `prompt`"),
        ("/invocations", [], "validation", "`object`"),
        ("/vertex", instances([]), "validation", "`instances` cannot be empty"),
        ("/vertex", instances(["a"] * 129), "batch size exceeded", "at most 128 entries. Given: 129"),
        ("/vertex", {"instances": [CHAT, {"prompt": "a"}]}, "validation", "`instances[1]`"),
        ("/vertex", {"instances": [CHAT | {"n": 2}]}, "validation", "`n`"),
        ("/vertex", instances(["a"], {"top_p": 2}), "validation", "`top_p`"),
        (INFER, tensors([]), "validation", "`inputs` cannot be empty"),
        (INFER, tensors(["a"] * 129), "batch size exceeded", "at most 128 entries. Given: 129"),
        (INFER, tensors(["a", [97, 255]]), "utf8", "`inputs[1].data`"),
        (INFER, tensors([[256]]), "validation", "<= 255"),
        (INFER, tensors(["a"]) | {"outputs": []}, "length mismatch", "`outputs`"),
        (INFER, tensors(["a"], {"top_p": 2}), "validation", "`top_p`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused_with_its_cause(server, route, request_body, kind, cause):
    response = server.http.post(route, json=request_body)
    assert cause in refusal(response)
    assert response.json()["error_type"] == kind


def outcomes(server):
    return server.metric("tgi_request_success"), server.metric("tgi_request_failure", err="dropped")


def wait_for_running(server, count):
    server.wait_until(lambda: server.metric("tgi_batch_current_size") == count, 60)


@BATCHES
@pytest.mark.usefixtures("slow_steps")
def test_one_failure_cancels_its_siblings(server, route, batch):
    answered, dropped = outcomes(server)
    assert "empty" in refusal(server.http.post(route, json=batch([*PROMPTS, ""], LONG)))
    wait_for_running(server, 0)
    assert outcomes(server) == (answered, dropped + 2)


@BATCHES
@pytest.mark.usefixtures("slow_steps")
def test_a_client_that_leaves_cancels_the_whole_batch(server, route, batch):
    answered, dropped = outcomes(server)
    data = json.dumps(batch([*PROMPTS, "One"], LONG))
    head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        wait_for_running(server, 3)
    wait_for_running(server, 0)
    assert outcomes(server) == (answered, dropped + 3)
    assert "Traceback" not in server.log()


def test_headers_count_a_prompt_once_however_many_answers_it_has(server):
    request = {"prompt": PROMPTS, "max_tokens": 2, "n": 2, "ignore_eos": True}
    response = server.http.post("/v1/completions", json=request)
    assert int(response.headers["x-compute-characters"]) == len("".join(PROMPTS))
    assert int(response.headers["x-prompt-tokens"]) == body(response)["usage"]["prompt_tokens"]
    assert int(response.headers["x-generated-tokens"]) == 8


def test_a_body_saved_on_windows_is_read(server):
    text = json.dumps({"inputs": PROMPTS[0], "parameters": GREEDY}, indent=1).replace("\n", "\r\n")
    headers = {"content-type": "Application/JSON; charset=UTF-8"}
    response = server.http.post("/generate", content=text.encode("utf-8-sig"), headers=headers)
    assert body(response)["generated_text"] == generated(server, PROMPTS[0])
