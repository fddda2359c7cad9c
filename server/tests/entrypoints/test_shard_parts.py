"""The shard's arguments, and its batches on an engine that steps on cue."""

import argparse
import asyncio
import contextlib
import json
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from tokenizers import Tokenizer, models

from tgi_server.config import logs
from tgi_server.config.config import Config
from tgi_server.entrypoints.tgi_shard.arguments import add_parser, read_arguments
from tgi_server.entrypoints.tgi_shard.batches import BatchEntry, Batches
from tgi_server.entrypoints.tgi_shard.budget import FAILURE_WAIT_SECONDS, TokenBudget
from tgi_server.entrypoints.tgi_shard.socket_file import SocketFile
from tgi_server.frontend.admission import RequestContext
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.routing.engine_client import EngineClient
from tgi_server.protocol.errors import ConfigError, GenerationError, StartupError
from tgi_server.protocol.heartbeat import Heartbeat
from tgi_server.protocol.messages import EngineInfo, Output, ScoredToken, Status, TokenizerFiles, Update

TOKENIZER = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c" * 1000: 2}))
INFO = EngineInfo(
    model_id="m",
    dtype="float32",
    device="cpu",
    execution="eager",
    vocab_size=3,
    max_input_tokens=600,
    max_total_tokens=700,
    max_batch_prefill_tokens=600,
    max_batch_total_tokens=700,
    max_batch_size=16,
    tokenizer=TokenizerFiles(tokenizer_json=TOKENIZER.to_str()),
)


@pytest.fixture
def read(monkeypatch):
    monkeypatch.setattr(logs, "_is_shard", False)
    monkeypatch.setattr(logging.root, "handlers", [])
    parser = add_parser(argparse.ArgumentParser().add_subparsers())
    return lambda line, **variables: read_arguments(parser.parse_args(line.split()), variables)


def test_the_launchers_line_and_environment_are_honoured(read):
    line = "m --uds-path /s --logger-level WARN --json-output --trust-remote-code --speculate 2 --revision r"
    line += " --dtype bfloat16 --quantize fp8 --kv-cache-dtype fp8_e5m2 --max-input-tokens 9"
    variables = {"MODEL_ID": "other", "MAX_INPUT_LENGTH": "9", "MAX_TOTAL_TOKENS": "20", "API_KEY": "k"}
    config, uds_path, _ = read(line, DISABLE_CUSTOM_KERNELS="True", WATERMARK_DELTA="3", **variables)
    assert uds_path == "/s"
    expected = {"model_id": "m", "revision": "r", "log_level": "warn", "dtype": "bfloat16", "quantize": "fp8"}
    expected |= {"kv_cache_dtype": "fp8_e5m2", "max_input_tokens": 9, "max_total_tokens": 20, "speculate": 2}
    expected |= {"watermark_delta": 3, "json_output": True, "trust_remote_code": True}
    expected |= {"disable_custom_kernels": True}
    assert {name: config.settings()[name] for name in expected} == expected


@pytest.mark.parametrize(("variables", "rank"), [({"RANK": "3"}, 3), ({}, 0)], ids=["TGI", "tgi-gaudi"])
def test_the_world_size_is_the_tensor_parallel_size(read, variables, rank):
    arguments = read("m --sharded", WORLD_SIZE="4", **variables)
    assert arguments.config.parallel.num_shard == 4
    assert arguments.rank == rank


def test_variables_that_only_tgis_launcher_and_router_read_do_not_stop_the_shard(read):
    inherited = {
        "NGROK": "true",
        "NGROK_EDGE": "edge",
        "PAYLOAD_LIMIT": str(2**32),
        "PORT": "tcp://10.0.0.1:80",
    }
    assert (
        read("m", PREFIX_CACHING="0", USE_PREFIX_CACHING="true", **inherited).config.cache.prefix_caching
        is False
    )


def test_a_switch_has_a_negation_and_may_come_before_the_model(read):
    line = "m --no-sharded --no-json-output --no-trust-remote-code --logger-level CRITICAL"
    config, uds_path, _ = read(line, TRUST_REMOTE_CODE="true", JSON_OUTPUT="true", SHARDED="true")
    assert config.observability.json_output is config.model.trust_remote_code is False
    assert (config.observability.log_level, uds_path) == ("error", "/tmp/text-generation-server")
    config, uds_path, _ = read("--trust-remote-code m", SHARD_UDS_PATH="/s")
    assert (config.model.model_id, config.model.trust_remote_code, uds_path) == ("m", True, "/s")
    assert read("--model-id m").config.model.model_id == "m"


@pytest.mark.parametrize(
    ("line", "variables", "name"),
    [
        ("m --sharded", {}, "--sharded"),
        ("m --sharded --dtype float16", {}, "--sharded"),
        ("--sharded m", {}, "--sharded"),
        ("m --quantize eetq", {}, "--quantize"),
        ("m --api-key k", {}, "--api-key"),
        ("m --model-id other", {}, "MODEL_ID"),
        ("m", {"WORLD_SIZE": "two"}, "WORLD_SIZE"),
        ("m --num-shard 4", {"WORLD_SIZE": "2"}, "WORLD_SIZE"),
        ("m", {"RANK": "1"}, "RANK"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, line, variables, name):
    with pytest.raises(ConfigError, match=name):
        read(line, **variables)


def test_a_record_is_one_line_in_the_launchers_form(read, capsys):
    read("m --json-output --port 80")
    logging.getLogger("tgi_server").warning("one\ntwo")
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"text": "--port has no effect: it is the router's to set.", "record": {"level": {"name": "INFO"}}},
        {"text": "one\\ntwo", "record": {"level": {"name": "WARNING"}}},
    ]


@pytest.mark.parametrize(
    ("name", "cause"), [("f", "not a socket"), ("no/s", "folder"), ("s" * 110, "107 bytes")]
)
def test_an_unusable_socket_path_is_refused_and_untouched(tmp_path, name, cause):
    (tmp_path / "f-0").write_text("kept")
    socket_file = SocketFile(str(tmp_path / name))
    with pytest.raises(StartupError, match=cause):
        socket_file.remove_stale()
    socket_file.remove()
    assert (tmp_path / "f-0").read_text() == "kept"


class ScriptedEngine(EngineClient):
    """An engine whose steps the test takes. It numbers the requests from 0, in their order of arrival."""

    def __init__(self):
        super().__init__()
        self.ids, self.cancelled, self.updates = [], [], asyncio.Queue()

    async def call(self, method):
        return INFO

    async def close(self):
        pass

    def submit(self, request):
        self.ids.append(request.id)

    def cancel(self, request_id):
        self.cancelled.append(self.ids.index(request_id))

    async def _exchange(self, commands):
        yield Update(status=Status(ready=True))
        while True:
            yield await self.updates.get()
            self.updates.task_done()


class Bench:
    """`Batches` on a real `AsyncLLM`, whose engine is scripted."""

    def __init__(self):
        self.engine, self._loop = ScriptedEngine(), asyncio.new_event_loop()
        self.batches = Batches(text_is_ids=False)
        config = Config.from_settings(model_id="m", disable_grammar_support=True)
        self._llm = AsyncLLM(config, [Heartbeat(address=b"scripted")], lambda _: self.engine)
        self._running = self._loop.create_task(self._llm.replicas.run())
        self._run(self._llm.replicas.started.wait())

    def close(self):
        self._running.cancel()
        self._run(asyncio.wait([self._running]))
        self._loop.close()

    def entry(self, number, prompt=(0,), **options):
        generation = self._llm.generate(
            [prompt],
            Options(max_new_tokens=9, stop_mode="whole_token", **options),
            Dialect(isolates_failures=True),
            RequestContext(wakeup=self.batches.wakeup),
        )
        self._run(generation.prepare())
        return BatchEntry(number, generation)

    def step(self, *outputs):
        outputs = tuple(replace(each, request_id=self.engine.ids[each.request_id]) for each in outputs)
        self.engine.updates.put_nowait(Update(status=Status(ready=True), outputs=outputs))
        self._run(self.engine.updates.join())

    def prefill(self, batch_id, entries, *steps):
        """By default, the engine answers with one step that has a token for each entry."""
        call = self._loop.create_task(self.batches.prefill(batch_id, entries))
        self._run(asyncio.sleep(0))
        for outputs in steps or [[token(entry.router_id) for entry in entries]]:
            assert not call.done()
            self.step(*outputs)
        return self._run(call)

    def decode(self, batch_ids):
        return self._run(self.batches.decode(batch_ids))

    def _run(self, work):
        return self._loop.run_until_complete(asyncio.wait_for(work, 30))


@pytest.fixture
def bench():
    with contextlib.closing(Bench()) as opened:
        yield opened


def token(number, token_id=0, **fields):
    return Output(request_id=number, token=ScoredToken(token_id, -1.0), **fields)


def test_the_engine_is_told_of_each_way_to_leave(bench):
    bench.prefill(0, [bench.entry(0), bench.entry(1, stop=("b",)), bench.entry(2), bench.entry(3)])
    bench.step(token(1, 1), token(1, 0), token(3, finish_reason="length"))
    assert bench.engine.cancelled == [1]
    assert [list(each.tokens.ids) for each in bench.decode([0]).generations] == [[1], [0]]
    bench.batches.filter(0, [0])
    assert bench.engine.cancelled == [1, 2]
    bench.prefill(0, [bench.entry(4)])  # TGI's benchmark reuses the id
    bench.batches.clear(None)
    assert bench.engine.cancelled == [1, 2, 0, 4]


@pytest.mark.parametrize("batch_id", [1, None])
def test_a_prefill_that_must_queue_does_not_hold_up_the_running_streams(bench, batch_id):
    bench.prefill(0, [bench.entry(0)])
    late = bench.entry(1)
    reply = bench.prefill(batch_id, [late], [token(0)], [token(0)])
    assert reply.generations == []
    assert reply.remaining == ([] if batch_id is None else [late])
    assert bench.engine.cancelled == ([1] if batch_id is None else [])


def test_a_failure_waits_until_it_is_alone_and_then_stops_admission(bench):
    budget = TokenBudget(INFO, block_size=16)
    bench.prefill(0, [bench.entry(number) for number in range(3)])
    bench.step(token(0), Output(request_id=0, error="NaN"), Output(request_id=1, error="a private regex"))
    reply = bench.decode([0])
    assert [each.request_id for each in reply.generations] == [0]
    assert len(reply.remaining) == 3
    assert budget.used_by(reply.remaining, "v3") == 16
    reply.remaining[0].failed_at -= FAILURE_WAIT_SECONDS
    assert budget.used_by(reply.remaining, "v3") == budget.used_by(reply.remaining, "v2") == 2**32 - 1
    bench.step(token(2, finish_reason="length"))
    assert bench.decode([0]).generations[0].generated_text.generated_tokens == 2
    with pytest.raises(GenerationError, match=r"^The shard's log has the cause\.$"):
        bench.decode([0])


def test_what_would_overflow_a_reply_comes_in_the_next(bench):
    entries = [bench.entry(number, (2,) * 600, score_prompt=True) for number in range(8)]
    replies = [bench.prefill(0, entries).generations]
    replies += [bench.decode([0]).generations for _ in range(3)]
    assert [[each.request_id for each in reply] for reply in replies] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert sum(each.ByteSize() for reply in replies for each in reply) > 4 * 2**20


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1), st.booleans()), max_size=30))
def test_each_token_arrives_once_and_in_order_however_calls_and_steps_interleave(script):
    with contextlib.closing(Bench()) as bench:
        bench.prefill(0, [bench.entry(0), bench.entry(1)])
        bench.prefill(1, [bench.entry(2), bench.entry(3)])
        generated, received = ({number: [] for number in range(4)} for _ in range(2))
        batch_ids = [1, 0]
        for number, token_id, decodes in [*script, (0, 0, True)]:
            generated[number].append(token_id)
            bench.step(token(number, token_id))
            if decodes:
                for generation in bench.decode(batch_ids).generations:
                    received[generation.request_id] += generation.tokens.ids
                batch_ids = [1]
    assert received == generated
