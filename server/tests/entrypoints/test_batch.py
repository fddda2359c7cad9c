"""`batch` on a tiny model, in this process where no limit or signal is needed."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import reciter
from in_process_server import serve_real_model
from loopback_hub import loopback_hub
from model_families import family_tokenizer
from pooling_reference import MINILM, TEXTS, TOO_LONG, assert_close, mean_states, unit
from references import GPT2, reference
from small_models import save_model
from tgi_server.engine.core import EngineCore
from tgi_server.entrypoints import cli

FLAGS = "--execution", "eager", "--warmup", "off", "--max-total-tokens", "64", "--max-batch-size", "2"
PROMPTS = '"a"\n"b"\n"c"\n'
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), vocab_size=len(reference(GPT2).tokenizer))
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    Path(folder, "chat_template.jinja").write_text(template)
    return folder


class Batch:
    def __init__(self, folder, model, monkeypatch, caplog):
        self.given, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.given.write_text(PROMPTS)
        self.model, self.length_flags = model, ("--max-tokens", "2")
        self._monkeypatch, self._caplog = monkeypatch, caplog

    def arguments(self, *flags):
        files = "--input", str(self.given), "--output", str(self.output)
        return ["batch", *files, "--model-id", self.model, *self.length_flags, *FLAGS, *flags]

    def give(self, *lines):
        self.given.write_text(
            "\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines)
        )

    def run(self, *flags):
        """Returns the exit status and the log."""
        self._caplog.clear()
        self._monkeypatch.setattr(sys, "argv", ["text-generation-server", *self.arguments(*flags)])
        try:
            cli.main()
        except SystemExit as error:
            return error.code, self._caplog.text
        return 0, self._caplog.text

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines() if line.strip()]

    def keep_first_result(self):
        self.output.write_bytes(kept := self.output.read_bytes().splitlines(keepends=True)[0])
        return kept


@pytest.fixture
def batch(tmp_path, model, monkeypatch, caplog):
    # The command would otherwise take over the test process's log and signals.
    for module in ("tgi_server.entrypoints.cli", "tgi_server.config.arguments"):
        monkeypatch.setattr(f"{module}.configure_logging", lambda *_, **__: None)
    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)}
    yield Batch(tmp_path, model, monkeypatch, caplog)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_each_field_is_used_refused_by_name_or_copied(batch):
    turn = {"role": "user", "content": "Hi"}
    used = [
        ({"instruction": "Add", "input": "1 and 2", "output": "3"}, "Add\n\n1 and 2"),
        ({"Question": "Who?", "context": "Tom did.", "messages": None}, "Who?\n\nTom did."),
        ({"query": "c", "system": "s", "history": [["a", "b"]]}, "[system] s[user] a[assistant] b[user] c"),
        ({"messages": [turn, {"from": "gpt", "value": "Well"}]}, "[user] Hi[assistant] Well"),
        ({"custom_id": "x", "body": {"messages": [turn], "max_tokens": 1}}, "[user] Hi"),
        ({"inputs": "a", "parameters": {"max_new_tokens": 1}, "score": float("nan")}, "a"),
    ]
    refused = {"context": "b", "images": ["a.png"], "tools": "f", "question": "Why?"}
    lines = [*(line for line, _ in used), *({"prompt": "x", name: refused[name]} for name in refused)]
    batch.given.write_text("\n".join([*map(json.dumps, lines), '"a" "b"']))
    assert batch.run()[0] == 1
    *results, doubled = batch.results()
    answered, failed = results[: len(used)], results[len(used) :]
    assert [each["prompt"] for each in answered] == [prompt for _, prompt in used]
    extras = [{"output": "3"}, None, None, None, {"custom_id": "x"}, {"score": None}]
    assert [each.get("extra") for each in answered] == extras
    assert [len(each["outputs"][0]["token_ids"]) for each in answered] == [2, 2, 2, 2, 1, 1]
    assert [f'"{name}"' in each["error"] for name, each in zip(refused, failed, strict=True)] == [True] * 4
    assert "more than one JSON value" in doubled["error"]


def test_a_lines_settings_work_under_the_names_of_the_http_apis(batch):
    word = {"type": "json_schema", "json_schema": {"schema": {"enum": ["rain"]}}}
    prefill = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    lines = [
        {"prompt": "a", "response_format": word, "max_completion_tokens": 9},
        {"prompt": "a", "guided_choice": ["sun"], "max_new_tokens": 9, "user": "u"},
        {"messages": prefill, "logprobs": True, "top_logprobs": 2, "min_p": 0},
        {"prompt": "a", "echo": True},
        {"prompt": "a", "max_tokens": 1, "max_new_tokens": 2},
    ]
    batch.given.write_text("\n".join(map(json.dumps, lines)))
    assert batch.run()[0] == 1
    schema, choice, chat, unsupported, twice = batch.results()
    # This model's end token is an ordinary one, which shows in the text.
    assert [each["outputs"][0]["text"].removesuffix("#") for each in (schema, choice)] == ['"rain"', "sun"]
    assert choice["extra"] == {"user": "u"}
    assert (chat["prompt"], len(chat["outputs"][0]["logprobs"][0])) == ("[user] a[assistant] b", 2)
    assert ("`echo`" in unsupported["error"], "`max_new_tokens`" in twice["error"]) == (True, True)


def openai_line(custom_id, url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


def test_an_openai_line_gets_the_reply_of_its_route(batch):
    lines = [
        openai_line("chat", messages=HELLO, max_completion_tokens=4, seed=1, n=2, logprobs=True),
        openai_line("to the end", messages=HELLO, temperature=0, ignore_eos=True),
        openai_line("texts", COMPLETIONS, prompt=["a", "b"], max_tokens=3, echo=True, seed=2),
        openai_line("no prompt", COMPLETIONS, prompt=None, max_tokens=3, seed=3),
        openai_line("bad type", messages="Hi"),
        openai_line("bad range", messages=HELLO, top_p=7),
        openai_line("too long", messages=HELLO, max_tokens=99),
    ]
    batch.give(*lines)
    batch.length_flags = ()
    assert batch.run("--dtype", "float32")[0] == 1
    results = batch.results()
    with serve_real_model(batch.model, *FLAGS, "--dtype", "float32") as server:
        replies = [server.http.post(line["url"], json=line["body"]) for line in lines]

    def comparable(body):
        rounded = json.loads(json.dumps(body), parse_float=lambda text: pytest.approx(float(text), abs=1e-3))
        return rounded | {"id": None, "created": None}

    assert [reply.status_code for reply in replies] == [200, 200, 200, 200, 422, 422, 400]
    for line, result, reply in zip(lines, results, replies, strict=True):
        response = result["response"]
        assert (result["custom_id"], response["status_code"]) == (line["custom_id"], reply.status_code)
        assert response["body"] | {"id": None, "created": None} == comparable(reply.json())
        assert (result["error"] is None) == reply.is_success
        if reply.is_success:
            (ChatCompletion if line["url"] == CHAT else Completion).model_validate(response["body"])
    ids = {name for each in results for name in (each["id"], each["response"]["request_id"])}
    assert len(ids) == 2 * len(lines)


def test_a_mixed_file_resumes_with_the_same_samples_and_only_under_the_same_flags(batch):
    page = {"prompt": "a", "url": "example.org", "method": "GET", "body": "A page"}
    streamed = openai_line("b", messages=HELLO, stream=True, extra_body={"n": 2})
    batch.give(openai_line("a", COMPLETIONS, prompt="a"), page, streamed)
    assert batch.run()[0] == 0
    first, own, last = batch.results()
    assert (first["response"]["body"]["usage"]["completion_tokens"], own["extra"]["body"]) == (2, "A page")
    assert len(ChatCompletion.model_validate(last["response"]["body"]).choices) == 2
    batch.keep_first_result()
    status, log = batch.run("--temperature", "0")
    assert (status, "cannot be resumed" in log) == (2, True)
    assert batch.run()[0] == 0
    kept, _, again = batch.results()
    assert (kept, again["response"]["body"]["choices"]) == (first, last["response"]["body"]["choices"])


def test_lines_that_reach_no_route_fail_without_the_model(batch):
    fine = openai_line("a", messages=HELLO)
    batch.give(
        fine | {"url": "/v1/moderations"},
        fine,
        fine | {"custom_id": None},
        fine | {"custom_id": "b", "method": "GET"},
        '{"custom_id": "c", "method"',
        fine | {"custom_id": "d", "body": None},
    )
    batch.model = str(batch.given.with_name("no such model"))
    status, log = batch.run()
    results = batch.results()
    assert (status, log.count("cannot be answered")) == (1, 6)
    assert [(each["custom_id"], each["error"]["code"], each["response"]) for each in results[:-1]] == [
        ("a", "invalid_url", None),
        ("a", "duplicate_custom_id", None),
        (None, "invalid_custom_id", None),
        ("b", "invalid_method", None),
        (None, "invalid_json_line", None),
    ]
    assert '"body" must be' in results[-1]["response"]["body"]["error"]["message"]


def test_bad_lines_are_reported_before_any_line_runs(batch, monkeypatch, caplog):
    batch.give(*['"a"'] * 30, {"prompt": "a " * 99}, *[{"prompt": "a", "n": "many"}] * 25)
    add, logs = EngineCore.add, []
    monkeypatch.setattr(EngineCore, "add", lambda *given: [logs.append(caplog.text), add(*given)][1])
    assert batch.run()[0] == 1
    assert logs[0].index("Line 32 cannot be answered: `n`") < logs[0].index("Nor can 5 more lines")
    assert logs[0].index("Nor can") < logs[0].index("Line 31 cannot be answered: `prompt` tokens")
    assert ["error" in each for each in batch.results()] == [False] * 30 + [True] * 26


def test_every_kind_of_line_gives_reasoning_and_tool_calls(batch, tmp_path):
    name, function = "reasoning and tools", {"name": "ping", "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    script = '<think>\nTry it.\n</think>\n\n<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    prompt = family_tokenizer(name).apply_chat_template(HELLO, tools, add_generation_prompt=True)["input_ids"]
    batch.model = str(reciter.save(tmp_path / "reciter", name, {len(prompt): script}))
    batch.give(
        {"messages": HELLO, "tools": tools, "tool_choice": "required"},
        {"prompt": "Hi", "functions": json.dumps([function])},
        openai_line("a", messages=HELLO, tools=tools),
        openai_line("b", "/v1/responses", input="Hi", tools=[{"type": "function", **function}]),
    )
    assert batch.run("--max-tokens", "200", "--max-total-tokens", "512", "--dtype", "float32")[0] == 0
    *own, theirs, last = batch.results()
    response = Response.model_validate(last["response"]["body"])
    thought, made = response.output
    assert (thought.content[0].text, made.name, response.max_output_tokens) == ("Try it.", "ping", 200)
    outputs = [each["outputs"][0] for each in own]
    assert [each["text"] for each in outputs] == [script] * 2
    for message in (*outputs, theirs["response"]["body"]["choices"][0]["message"]):
        [call] = message["tool_calls"]
        assert (message["reasoning"], message["content"] or "") == ("Try it.", "")
        assert call["function"] == {"name": "ping", "arguments": "{}"}


def test_excels_table_is_answered_with_its_settings(batch):
    batch.given = batch.given.with_suffix(".csv")
    rows = (
        "Nr;Prompt;Max Tokens;top_p",
        "1;Sort these: code, text, image;3;0,5",
        "2;;;",
        "3;Café;;",
        "4;a;1.000;",
    )
    batch.given.write_bytes("\r\n".join(rows).encode("windows-1252"))
    assert batch.run()[0] == 1
    first, empty, accented, ambiguous = results = batch.results()
    assert [(each["line"], each["extra"]) for each in results] == [
        (n + 1, {"Nr": str(n)}) for n in range(1, 5)
    ]
    assert (first["prompt"], len(first["outputs"][0]["token_ids"])) == ("Sort these: code, text, image", 3)
    assert (accented["prompt"], "empty" in empty["error"]) == ("Café", True)
    assert "thousands separator" in ambiguous["error"]


def test_a_private_output_stays_private_as_it_is_put_in_order(batch):
    batch.output.touch(0o600)
    batch.output.write_text("\n")
    assert batch.run()[0] == 0
    assert (batch.output.read_text()[0], batch.output.stat().st_mode & 0o777) == ("{", 0o600)
    assert sorted(batch.output.parent.iterdir()) == [batch.given, batch.output]


def test_another_model_or_setting_is_refused_and_the_same_one_goes_on(batch, tmp_path, monkeypatch):
    batch.model = str(shutil.copytree(batch.model, tmp_path / "copy"))

    def refusal(*flags):
        before = batch.output.read_bytes()
        status, log = batch.run(*flags)
        assert (status, batch.output.read_bytes()) == (2, before)
        return log

    assert batch.run("--dtype", "float32")[0] == 0
    whole = batch.results()
    assert "--dtype was float32 and is bfloat16" in refusal("--dtype", "bfloat16")  # though no line is left
    batch.keep_first_result()
    with monkeypatch.context() as patch:
        patch.setenv("TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN", "true")
        assert "IGNORE_EOS_TOKEN has changed" in refusal("--dtype", "float32")
    assert batch.run("--dtype", "float32", "--max-batch-size", "1")[0] == 0
    assert [each["outputs"][0]["token_ids"] for each in batch.results()] == [
        each["outputs"][0]["token_ids"] for each in whole
    ]
    batch.keep_first_result()
    weights = Path(batch.model, "model.safetensors")
    tensors = safetensors.torch.load(weights.read_bytes())
    tensors["model.norm.weight"][0] += 1
    weights.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    assert "the weights have changed" in refusal("--dtype", "float32")


def run_apart(batch, *flags):
    command = Path(sys.executable).with_name("text-generation-server")
    return subprocess.run([command, *batch.arguments(*flags)], capture_output=True, text=True)


@pytest.mark.release
def test_a_model_from_the_hub_stays_at_its_commit(batch, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in Path(batch.model).iterdir()}
    batch.model = "own/tiny"
    batch.given.write_text('{"messages": [{"role": "user", "content": "Hi"}]}\n' * 2)
    with loopback_hub(batch.model, "a" * 40, files) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        flags = "--huggingface-hub-cache", str(tmp_path / "cache")
        assert run_apart(batch, *flags).returncode == 0
        batch.keep_first_result()
        hub.earlier_commits[hub.commit] = files
        hub.commit, hub.files = "b" * 40, files | {"chat_template.jinja": b"Another template"}
        assert (result := run_apart(batch, *flags)).returncode == 0, result.stderr
    assert [each["prompt"] for each in batch.results()] == ["[user] Hi"] * 2


def test_a_full_disk_gives_one_line_and_loses_nothing(batch):
    assert batch.run()[0] == 0
    whole, room = batch.results(), len(batch.keep_first_result()) * 3 // 2
    # After a long blank line, a limit on the size of files strikes the output alone, in its second result.
    batch.output.write_text(" " * 2**24 + "\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24 + room, limits[1]))
    try:
        status, log = batch.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "Traceback" in log, len(batch.results())) == (2, False, 1)
    assert "cannot be written (File too large)" in log.splitlines()[-1]
    assert batch.run()[0] == 0
    assert [each["key"] for each in batch.results()] == [each["key"] for each in whole]


@pytest.mark.release
def test_embeddings_are_answered_beside_completions_and_belong_to_their_model(batch):
    bodies = [{"input": TEXTS[:2]}, {"input": TOO_LONG}]
    lines = [("/v1/embeddings", body) for body in bodies] + [(COMPLETIONS, {"prompt": "a"})]
    batch.give(*({"custom_id": at, "url": url, "body": body} for at, (url, body) in enumerate(lines)))
    status, log = batch.run("--embedding-model", MINILM, "--dtype", "float32")
    embedded, refused, completed = (result["response"] for result in batch.results())
    assert (status, refused["status_code"], completed["status_code"]) == (1, 400, 200)
    assert "Line 2 cannot be answered: `input[0]` must have at most" in log
    assert_close([each["embedding"] for each in embedded["body"]["data"]], unit(mean_states(TEXTS[:2])))
    assert "EMBEDDING_MODEL has changed" in batch.run("--dtype", "float32")[1]
