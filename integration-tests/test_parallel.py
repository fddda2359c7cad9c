"""Tensor, pipeline and data parallelism and their combinations, in real processes on real checkpoints."""

import json
import re
from itertools import product

import pytest

import gaudi
from harness import GPT2, SMALL_LIMITS, SMOLLM, launch, local_only, reference, run_command
from parallel_checks import DATA, LENGTHS, PIPELINE, TENSOR, assert_right_answers, complete, survives
from small_models import save_model

pytestmark = local_only

FULL_GPT2 = "openai-community/gpt2"
DISAGGREGATED = (DATA, "2", "--prefill-replicas", "1")
UNITS = {"MiB": 2**20, "GiB": 2**30}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.release)


def load_sizes(server):
    """Returns, for each rank, the bytes of its weights, of its process before them, and at its peak."""
    lines = re.findall(r"Rank \d+ has loaded its (.*)", server.log())
    return [
        [float(size) * UNITS[unit] for size, unit in re.findall(r"([\d.]+) (\wiB)", line)] for line in lines
    ]


@pytest.mark.parametrize(
    ("model_id", "flags", "ranks"),
    [
        pytest.param(GPT2, (TENSOR, "2", PIPELINE, "2"), 4, marks=pytest.mark.release),
        slow(FULL_GPT2, ("--sharded", "true", TENSOR, "2"), 2),
        slow(FULL_GPT2, (TENSOR, "4"), 4),
        slow(FULL_GPT2, (TENSOR, "2", PIPELINE, "2"), 4),
        slow(GPT2, (TENSOR, "2", PIPELINE, "2", "--execution", "compile"), 4),
        slow(GPT2, (PIPELINE, "3", "--speculate", "3", "--disable-custom-kernels"), 3),
        slow(GPT2, (TENSOR, "2", *DISAGGREGATED), 4),
        slow(GPT2, (PIPELINE, "2", *DISAGGREGATED), 4),
        slow(SMOLLM, (TENSOR, "3"), 3),
        slow(SMOLLM, (PIPELINE, "2"), 2),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, tuple) else None,
)
def test_several_ranks_answer_as_one_process_does(model_id, flags, ranks):
    with launch(model_id, *SMALL_LIMITS, *flags) as server:
        assert_right_answers(server, model_id)
        sizes = load_sizes(server)
        print([[round(size / 2**20) for size in each] for each in sizes])
        assert len(sizes) == ranks
        # There, a stage is little but a head or an embedding, and packing holds that twice.
        if flags[:2] != (PIPELINE, "3"):
            assert all(peak <= 1.15 * (weights + base) for weights, base, peak in sizes)
        assert "Traceback" not in server.log()
        assert server.log().count("Memory: ") == 1


@pytest.mark.release
@pytest.mark.parametrize("kind", [TENSOR, PIPELINE])
def test_one_lost_rank_restarts_its_group(kind):
    with launch(GPT2, *SMALL_LIMITS, kind, "2", "--engine-stall-timeout", "3") as server:
        for fault, rank in product(["kill", "suspend"], [0, 1]):
            before = server.children()
            assert survives(server, GPT2, getattr(before[rank], fault)), (fault, rank)
            assert not any(process.is_running() for process in before), (fault, rank)
        assert server.metric("tgi_engine_restarts_total") == 4
        assert "Traceback" not in server.log()


@pytest.mark.release
def test_replicas_share_the_load_keep_to_their_prefixes_and_stand_in_for_each_other():
    with launch(SMOLLM, *SMALL_LIMITS, DATA, "2") as server:
        assert_right_answers(server, SMOLLM)
        assert all(server.metric("tgi_replica_generated_tokens_total", replica=index) for index in "01")
        hits = server.metric("tgi_prefix_cache_hit_tokens_total")
        for skip, length in enumerate(LENGTHS[-3:], len(LENGTHS) - 3):
            complete(server, reference(SMOLLM).prompt_ids(length, skip), 1)
        assert server.metric("tgi_prefix_cache_hit_tokens_total") - hits == 32 + 96 + 112
        assert survives(server, SMOLLM, server.children()[1].kill)


@pytest.mark.release
def test_the_decode_replica_reads_no_prompt_until_it_is_alone():
    with launch(SMOLLM, *SMALL_LIMITS, *DISAGGREGATED) as server:
        assert_right_answers(server, SMOLLM)
        read = [server.metric("tgi_replica_prefill_tokens_total", replica=index) for index in "01"]
        assert read[0] > sum(LENGTHS)
        assert read[1] == 0
        assert server.metric("tgi_handover_blocks_total") == 1 + sum(-(-length // 16) for length in LENGTHS)
        assert server.metric("tgi_handover_recomputed_blocks_total") == 0

        # The router keeps its connection, and the other replica can make none.
        server.engine_socket.resolve().unlink()
        stock = reference(SMOLLM)
        wanted = stock.greedy(stock.tokenizer.encode("The port town woke"), 8)
        assert server.token_ids("The port town woke", max_new_tokens=8) == wanted
        assert server.metric("tgi_handover_recomputed_blocks_total") == 1
        assert survives(server, SMOLLM, server.children()[1].kill)


@pytest.mark.release
@pytest.mark.alone
def test_a_trace_shows_the_stages_at_work_at_once(tmp_path):
    variables = {"PROF_WAITSTEP": "10", "PROF_STEP": "30", "PROF_RANKS": "0,1", "PROF_PATH": str(tmp_path)}
    with launch(SMOLLM, *SMALL_LIMITS, PIPELINE, "2", "--warmup", "full", env=variables) as server:
        complete(server, [[token] for token in range(100, 104)], 60)
    stages = []
    for path in sorted(tmp_path.glob("rank*.json")):
        trace = json.loads(path.read_text())
        steps = [event for event in trace["traceEvents"] if event.get("name", "").startswith("decode ")]
        starts = [trace["baseTimeNanoseconds"] / 1000 + event["ts"] for event in steps]
        stages.append([(start, start + event["dur"]) for start, event in zip(starts, steps, strict=True)])
    first, second = stages
    overlapping = [any(start < other[1] and other[0] < end for other in second) for start, end in first]
    assert sum(overlapping) > len(first) / 2 > 10


@pytest.mark.release
@pytest.mark.parametrize("execution", ["compile", "graphs"])
@pytest.mark.parametrize(
    "flags",
    [("--sharded", "true", PIPELINE, "2"), (TENSOR, "2", *DISAGGREGATED)],
    ids=["pipeline", "disaggregated"],
)
def test_on_the_stand_in_for_four_gaudi_cards(tmp_path, execution, flags):
    model_id = save_model(tmp_path / "model", vocab_size=50257)
    settings = "--device", "hpu", "--execution", execution, "--compile-cache", str(tmp_path / "cache")
    with launch(model_id, *SMALL_LIMITS, *flags, *settings, env=gaudi.environment(count=4)) as server:
        assert_right_answers(server, model_id)
        assert server.metric("tgi_cpu_fallbacks_total") == 0
        assert re.findall(r"Rank \d: card (\d)", server.log()) == list("0123")


def test_more_ranks_than_cards_is_one_line():
    flags = "--model-id", GPT2, TENSOR, "2", DATA, "2"
    result = run_command("text-generation-server", "plan", *flags, env=gaudi.environment(count=2))
    assert result.returncode == 2
    assert "4 ranks need a card each, and there are 2" in result.stderr
