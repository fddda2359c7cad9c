"""The shard's arguments, and the turns of a batch that a real engine cannot be made to take on cue."""

import argparse
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from tgi_server.config import logs
from tgi_server.entrypoints.tgi_shard.arguments import add_parser, read_arguments
from tgi_server.entrypoints.tgi_shard.batches import Batches, Member
from tgi_server.entrypoints.tgi_shard.budget import FAILURE_PATIENCE_SECONDS, Budget
from tgi_server.entrypoints.tgi_shard.generations import GenerationWriter
from tgi_server.entrypoints.tgi_shard.socket_file import SocketFile
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.validation import ValidRequest
from tgi_server.planner.limits import Limits
from tgi_server.protocol.errors import ConfigError, GenerationError, StartupError
from tgi_server.protocol.messages import Output, Request, ScoredToken, Status, Update

TOKENIZER = TextTokenizer(Tokenizer(models.WordLevel({"a": 0, "b": 1, "c" * 1000: 2})).to_str())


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
    config, uds_path = read(line, DISABLE_CUSTOM_KERNELS="True", WATERMARK_DELTA="3", **variables)
    assert (uds_path, config.model.model_id, config.model.revision, config.observability.log_level) == (
        "/s",
        "m",
        "r",
        "warn",
    )
    assert (config.model.dtype, config.model.quantize, config.cache.kv_cache_dtype) == (
        "bfloat16",
        "fp8",
        "fp8_e5m2",
    )
    assert (config.scheduler.max_input_tokens, config.scheduler.max_total_tokens) == (9, 20)
    assert (config.scheduler.speculate, config.sampling.watermark_delta) == (2, 3)
    assert (
        config.observability.json_output
        is config.model.trust_remote_code
        is config.platform.disable_custom_kernels
        is True
    )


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
    config, uds_path = read(line, TRUST_REMOTE_CODE="true", JSON_OUTPUT="true", SHARDED="true")
    assert config.observability.json_output is config.model.trust_remote_code is False
    assert (config.observability.log_level, uds_path) == ("error", "/tmp/text-generation-server")
    config, uds_path = read("--trust-remote-code m", SHARD_UDS_PATH="/s")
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
        ("m", {"WORLD_SIZE": "2"}, "WORLD_SIZE"),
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
        socket_file.make_way()
    socket_file.remove()
    assert (tmp_path / "f-0").read_text() == "kept"


def member(number, stop=(), **fields):
    request = Request(**{"id": number, "prompt_ids": (0,), "max_new_tokens": 9} | fields)
    return Member(
        number, OutputProcessor(TOKENIZER, ValidRequest(request=request, stop=stop, keep_stop=True))
    )


def token(number, token_id=0, **fields):
    return Output(request_id=number, token=ScoredToken(token_id, -1.0), **fields)


class Bench:
    def __init__(self):
        self.cancelled = []
        self.batches = Batches(self._take, GenerationWriter(TOKENIZER, text_is_ids=False))
        self._submitted = threading.Event()

    def step(self, *outputs):
        self.batches.record(Update(status=Status(), outputs=outputs))

    def start(self, batch_id, members, *steps):
        """By default, the engine answers with one step that has a token for each."""
        self._submitted.clear()
        with ThreadPoolExecutor(1) as pool:
            news = pool.submit(self.batches.start, batch_id, members)
            self._submitted.wait(5)
            for outputs in steps or [[token(one.router_id) for one in members]]:
                self.step(*outputs)
            try:
                return news.result(5)
            finally:
                if not news.done():
                    self.step(*(Output(request_id=one.router_id, error="stuck") for one in members))

    def _take(self, command):
        self.cancelled += command.cancel
        if command.submit:
            self._submitted.set()


def test_the_engine_is_told_of_each_way_to_leave():
    bench = Bench()
    bench.start(0, [member(0), member(1, stop=("b",)), member(2), member(3)])
    bench.step(token(1, 1), token(1, 0), token(3, finish_reason="length"))
    assert bench.cancelled == [1]
    assert [list(each.tokens.ids) for each in bench.batches.advance([0]).generations] == [[1], [0]]
    bench.batches.keep(0, [0])
    assert bench.cancelled == [1, 2]
    bench.start(0, [member(4)])  # TGI's benchmark reuses the id
    bench.batches.clear(None)
    assert bench.cancelled == [1, 2, 0, 4]


@pytest.mark.parametrize("batch_id", [1, None])
def test_a_prefill_that_must_queue_does_not_hold_up_the_running_streams(batch_id):
    bench = Bench()
    bench.start(0, [member(0)])
    late = member(1)
    news = bench.start(batch_id, [late], [token(0)], [token(0)])
    assert news.generations == []
    assert (news.remaining, bench.cancelled) == (([], [1]) if batch_id is None else ([late], []))


def test_a_failure_waits_until_it_is_alone_and_then_stops_admission():
    bench = Bench()
    sizes = dict.fromkeys(Limits.__struct_fields__, 16)
    budget = Budget(Limits(**sizes | {"max_batch_total_tokens": 64}))
    bench.start(0, [member(0), member(1), member(2)])
    bench.step(token(0), Output(request_id=0, error="NaN"), Output(request_id=1, error="a private regex"))
    news = bench.batches.advance([0])
    assert ([each.request_id for each in news.generations], len(news.remaining)) == ([0], 3)
    assert budget.used_by(news.remaining, "v3") == 16
    news.remaining[0].failed_at -= FAILURE_PATIENCE_SECONDS
    assert budget.used_by(news.remaining, "v3") == budget.used_by(news.remaining, "v2") == 2**32 - 1
    bench.step(token(2, finish_reason="length"))
    assert bench.batches.advance([0]).generations[0].generated_text.generated_tokens == 2
    with pytest.raises(GenerationError, match=r"^The shard's log has the cause\.$"):
        bench.batches.advance([0])


def test_what_would_overflow_a_reply_comes_in_the_next():
    bench = Bench()
    members = [member(number, prompt_ids=(2,) * 600, score_prompt=True) for number in range(8)]
    replies = [bench.start(0, members).generations]
    replies += [bench.batches.advance([0]).generations for _ in range(3)]
    assert [[each.request_id for each in reply] for reply in replies] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert sum(each.ByteSize() for reply in replies for each in reply) > 4 * 2**20


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1), st.booleans()), max_size=30))
def test_each_token_arrives_once_and_in_order_however_calls_and_steps_interleave(script):
    bench = Bench()
    bench.start(0, [member(0), member(1)])
    bench.start(1, [member(2), member(3)])
    made, heard, batch_ids = {number: [] for number in range(4)}, {number: [] for number in range(4)}, [1, 0]
    for number, token_id, asks in [*script, (0, 0, True)]:
        made[number].append(token_id)
        bench.step(token(number, token_id))
        if asks:
            for generation in bench.batches.advance(batch_ids).generations:
                heard[generation.request_id] += generation.tokens.ids
            batch_ids = [1]
    assert heard == made
