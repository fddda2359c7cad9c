"""`text-generation-server serve`, driven as TGI's routers drive a shard."""

import json
import math
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import GPT2, SMALL_LIMITS, SMOLLM, local_only, reference, run_command
from shard_driver import FACTS, Entry, Router, launch_shard, start_shard

pytestmark = [local_only, pytest.mark.release]

EAGER = (*SMALL_LIMITS, "--execution", "eager")
DAYS = "Monday, Tuesday, Wednesday,"
# The second is longer than a prefill step, so the engine takes it in chunks.
PROMPTS = (DAYS, "The port town woke slowly. " * 18, "🦉龘🦉龘🦉龘", "def add(a, b):")
LENGTH, EOS_TOKEN, STOP_SEQUENCE = range(3)
JSON, REGEX = 1, 2
BAD_REGEX = {"grammar": "([0-9", "grammar_type": REGEX}


@pytest.fixture(scope="module")
def shard():
    with launch_shard(GPT2, *EAGER) as shard:
        yield shard


@pytest.fixture
def router(shard):
    return shard.router("3.3")


def greedy(entry, model_id=GPT2):
    model = reference(model_id)
    return model.greedy(model.tokenizer.encode(entry.text), entry.new_tokens)


@pytest.mark.parametrize("release", FACTS)
def test_requests_that_join_and_leave_get_the_reference_tokens(shard, release):
    router = shard.router(release)
    assert (router.info.dtype, router.info.device_type) == ("torch.float32", "cpu")
    assert not router.probe().HasField("batch")
    entries = [Entry(text, count) for text, count in zip(PROMPTS, (14, 6, 9, 1), strict=True)]
    leaver = Entry(DAYS, 200, leaves_after=2)
    for newcomers in ([entries[0], leaver], [], entries[1:3], entries[3:]):
        router.queue.extend(newcomers)
        router.turn()
        router.call("Health")
    router.run()
    tokenizer = reference(GPT2).tokenizer
    for entry in entries:
        assert entry.ids == greedy(entry)
        assert entry.ending.text == "".join(entry.column("texts")) == tokenizer.decode(entry.ids)
        assert (entry.ending.finish_reason, entry.ending.generated_tokens) == (LENGTH, entry.new_tokens)
        assert not entry.ending.HasField("seed")
    assert "FilterBatch" in router.calls


def test_more_requests_than_the_engine_has_slots_wait_their_turn(router):
    entries = router.run(*(Entry(DAYS, 1 + number % 6) for number in range(40)))
    assert router.calls.count("Prefill") > 1
    expected = greedy(Entry(DAYS, 6))
    assert [entry.ids for entry in entries] == [expected[: entry.new_tokens] for entry in entries]


def test_batch_zero_is_cleared_alone_and_a_new_router_clears_all(shard, router):
    def prefill(batch_id):
        requests = [router.request(batch_id, Entry(DAYS, 240, stopping={"ignore_eos_token": True}))]
        return router.call("Prefill", batch={"id": batch_id, "requests": requests}).batch

    first, second = prefill(0), prefill(1)
    router.call("ClearCache", id=0)
    assert list(router.call("Decode", batches=[second]).batch.request_ids) == [1]
    with pytest.raises(grpc.RpcError, match="does not hold this batch"):
        router.call("Decode", batches=[first])
    restarted = shard.router("3.3")
    with pytest.raises(grpc.RpcError, match="does not hold this batch"):
        restarted.call("Decode", batches=[second])
    assert not restarted.call("FilterBatch", batch_id=1, request_ids=[1]).HasField("batch")


def test_probes_overlap_each_other_and_a_running_batch(router):
    with ThreadPoolExecutor(4) as pool:
        probes = [pool.submit(router.probe) for _ in range(8)]
        (entry,) = router.run(Entry(DAYS, 14))
    assert entry.ids == greedy(entry)
    assert not any(probe.result().HasField("batch") for probe in probes)
    assert router.probe().generations[0].generated_text.generated_tokens == 1


def test_a_cut_prompt_is_scored_and_alternatives_are_listed(router):
    model = reference(GPT2)
    prompt = model.tokenizer.encode(PROMPTS[1])[-7:]
    extra = {"truncate": 7, "prefill_logprobs": True, "top_n_tokens": 12}
    (entry,) = router.run(Entry(PROMPTS[1], 4, extra=extra))
    first, *later = entry.generations
    assert list(first.prefill_tokens.ids) == prompt
    assert "".join(first.prefill_tokens.texts) == model.tokenizer.decode(prompt)
    assert math.isnan(first.prefill_tokens.logprobs[0])
    logprobs = [*first.prefill_tokens.logprobs[1:], *entry.column("logprobs")]
    assert logprobs == pytest.approx(model.logprobs(prompt + entry.ids), abs=1e-3)
    assert not any(generation.HasField("prefill_tokens") for generation in later)
    top = [list(tokens.ids) for generation in entry.generations for tokens in generation.top_tokens]
    assert top == model.distributions(prompt + entry.ids)[6:-1].topk(12).indices.tolist()


def test_a_stop_string_stays_in_the_answer(router):
    stops = ["ursd", *"12345678"]
    (entry,) = router.run(Entry(DAYS, 100, stopping={"stop_sequences": stops}))
    assert entry.ending.finish_reason == STOP_SEQUENCE
    assert entry.ending.text.endswith(" Thursday")
    assert entry.ending.text.count("ursd") == 1
    assert entry.ids == greedy(Entry(DAYS, 14))[: entry.ending.generated_tokens]


def test_any_filter_samples_by_the_seed_and_a_penalty_does_not(router):
    settings = [{"do_sample": True}, {"temperature": 1.5}, {"top_k": 50}, {"top_p": 0.9}, {"typical_p": 0.9}]
    settings += [{"do_sample": True}, {"do_sample": True, "seed": 0}, {"do_sample": True, "watermark": True}]
    *sampled, penalised = router.run(
        *(Entry("I think", 12, parameters) for parameters in [*settings, {"repetition_penalty": 1.5}])
    )
    assert [entry.ending.seed for entry in sampled] == [1234] * 6 + [0, 1234]
    assert all(entry.ending.HasField("seed") and entry.ids != greedy(entry) for entry in sampled)
    assert [entry.ids == sampled[0].ids for entry in sampled[5:]] == [True, False, False]
    model = reference(GPT2)
    assert penalised.ids == model.greedy(model.tokenizer.encode("I think"), 12, repetition_penalty=1.5)
    assert not penalised.ending.HasField("seed")


def test_a_schema_is_enforced_as_it_is_and_as_the_regex_that_3_3_makes(router):
    properties = {"on": {"type": "boolean"}, "name": {"type": "string", "maxLength": 3}}
    schema = {"properties": properties, "required": list(properties)}
    string = r'"([^"\\\x00-\x1F\x7F-\x9F]|\\["\\/bfnrt]){0,3}"'
    pattern = rf'\{{[ ]?"on"[ ]?:[ ]?(true|false)[ ]?,[ ]?"name"[ ]?:[ ]?{string}[ ]?\}}'
    grammars = ((json.dumps(schema), JSON), (pattern, REGEX))
    entries = router.run(
        *(Entry("JSON:", 60, {"grammar": text, "grammar_type": kind}) for text, kind in grammars)
    )
    for entry in entries:
        assert list(json.loads(entry.ending.text)) == ["on", "name"]
        assert entry.ending.finish_reason == EOS_TOKEN
        assert (entry.column("texts")[-1], entry.column("is_special")[-1]) == ("<|endoftext|>", True)
    assert re.fullmatch(pattern, entries[1].ending.text)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"parameters": BAD_REGEX}, "regular expression"),
        ({"text": ""}, "cannot be empty"),
        ({"new_tokens": 251}, "must be <= 256"),
        ({"extra": {"top_n_tokens": 21}}, "MAX_TOP_N_TOKENS"),
        ({"extra": {"adapter_id": "no-such-adapter"}}, "adapter_id"),
        ({"extra": {"input_chunks": {"chunks": [{"image": {"data": b"GIF"}}]}}}, "Images"),
    ],
)
def test_a_bad_request_gets_its_error_and_its_batch_goes_on(router, changes, cause):
    (alone,) = router.run(Entry(**{"text": DAYS, "new_tokens": 4} | changes))
    assert router.calls[-2:] == ["Prefill", "ClearCache"]
    bad, good = router.run(Entry(**{"text": DAYS, "new_tokens": 4} | changes), Entry(DAYS, 6))
    assert cause in alone.error
    assert (bad.error, bad.ids) == (alone.error, [])
    assert good.ids == greedy(good)


def test_the_model_that_an_openai_client_names_is_no_adapter(router):
    chat = {"adapter_id": "gpt-4o", "add_special_tokens": False}
    for entry in router.run(Entry(DAYS, 6, extra=chat), Entry(DAYS, 6, extra={"adapter_id": GPT2})):
        assert entry.ids == greedy(entry)


def test_limits_are_echoed_chosen_or_refused_with_the_fix(shard):
    def agreed(**limits):
        router = shard.router("3.3", **limits)
        return router.max_input, router.max_total, router.budget

    assert agreed(max_input=50, max_total=60) == (50, 60, 4096)
    assert agreed(max_input=None, max_total=None, max_prefill=8000) == (128, 256, 8000)
    assert agreed(max_input=None, max_total=None, max_prefill=100) == (128, 256, 4096)
    assert agreed(max_input=None, max_total=64) == (63, 64, 4096)
    for release in FACTS:
        with pytest.raises(grpc.RpcError, match="MAX_INPUT_TOKENS=128 MAX_TOTAL_TOKENS=300"):
            shard.router(release, max_total=300)


@pytest.mark.parametrize(
    ("release", "count", "used"), [("3.3", 2, 2 * 112), ("2.3", 16, 4096), ("gaudi", 3, 600)]
)
def test_a_batch_reports_what_it_takes_of_the_routers_budget(shard, release, count, used):
    router = shard.router(release, max_total=200)
    router.queue.extend(Entry(DAYS, 100, stopping={"ignore_eos_token": True}) for _ in range(count))
    router.turn()
    assert router.batch.max_tokens == used
    router.call("ClearCache", id=router.batch.id)


def test_a_message_above_four_mebibytes_passes(router):
    (entry,) = router.run(Entry(DAYS, 6, extra={"inputs": "x" * 5 * 2**20}))
    assert entry.ids == greedy(entry)


def test_a_prompt_of_megabytes_is_cut_to_its_end(shard):
    (entry,) = shard.router("gaudi").run(Entry("word " * 2**20 + "\n" + DAYS, 6, extra={"truncate": 6}))
    assert entry.ids == greedy(Entry(DAYS, 6))


def test_the_launcher_can_read_the_log_and_the_finer_shapes_get_warm(shard):
    shard.wait_until(lambda: shard.has_logged("Warmup is complete."))
    assert ("INFO", f"Listening on unix://{shard.socket_path}.") in shard.log()


def test_a_live_socket_is_left_alone(shard, router):
    result = run_command("text-generation-server", "serve", GPT2, "--uds-path", str(shard.socket_path)[:-2])
    assert result.returncode == 2
    assert "another process listens there" in result.stdout
    assert shard.router("2.3").probe().generations


def test_sigterm_ends_the_shard_in_the_middle_of_a_batch(shard, router):
    """The last to use the shared process."""
    router.queue.append(Entry(DAYS, 240, stopping={"ignore_eos_token": True}))
    router.turn()
    shard.process.terminate()
    assert shard.process.wait(5) == 0
    assert not shard.socket_path.exists()


@pytest.mark.usefixtures("default_hangup")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stale_socket_goes_at_once_and_a_signal_ends_the_start(tmp_path, number):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(tmp_path / "shard-0"))
    with start_shard(GPT2, *EAGER, folder=tmp_path) as shard:
        shard.wait_until(lambda: not shard.socket_path.exists())
        assert not shard.has_logged("Loading the weights.")
        shard.process.send_signal(number)
        assert shard.process.wait(5) == 0


def test_speculation_gives_the_same_tokens_in_fewer_replies():
    with launch_shard(SMOLLM, *EAGER, "--speculate", "3") as shard:
        router = shard.router("2.3")
        text = "one two three four five six " * 4
        free, stopped = router.run(Entry(text, 24), Entry(text, 24, stopping={"stop_sequences": ["four"]}))
        assert free.ids == greedy(free, SMOLLM)
        assert len(free.generations) < 16
        assert stopped.ids == free.ids[: len(stopped.ids)]
        assert stopped.ending.text.endswith("four")


@pytest.mark.parametrize(("warmup", "compiles"), [("early", False), ("off", True)])
def test_nothing_compiles_while_serving_once_the_socket_exists(warmup, compiles):
    flags = (*SMALL_LIMITS, "--max-batch-size", "2", "--execution", "compile", "--warmup", warmup)
    with launch_shard(GPT2, *flags) as shard:
        router = Router("gaudi", shard.socket_path)  # under WARMUP_ENABLED=false, it sends no Warmup
        router.max_input = 128
        shard.routers.append(router)
        steered = {"top_p": 0.9, "watermark": True, "grammar": "[a-z ]+", "grammar_type": REGEX}
        *entries, _ = router.run(*(Entry(text, 6) for text in PROMPTS), Entry(DAYS, 6, steered))
        assert [entry.ids for entry in entries] == [greedy(entry) for entry in entries]
        assert shard.has_logged("Compilations while serving") == compiles


def test_the_forks_switches_take_and_give_ids():
    env = {"SKIP_TOKENIZER_IN_TGI": "true", "MAX_TOTAL_TOKENS": "256", "MAX_BATCH_SIZE": "4"}
    with launch_shard(GPT2, "--dtype", "float32", "--execution", "eager", env=env) as shard:
        router = shard.router("gaudi")
        assert router.probe().generations
        (entry,) = router.run(Entry(",".join(map(str, reference(GPT2).tokenizer.encode(DAYS))), 6))
        expected = list(map(str, greedy(Entry(DAYS, 6))))
        assert entry.column("texts") == entry.ending.text.split(",") == expected
