"""`text-generation-benchmark` against real servers."""

import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from harness import GPT2, SMOLLM, local_only
from small_models import save_model
from tgi_server.utils.version import VERSION

pytestmark = pytest.mark.servers

COMMAND = Path(sysconfig.get_path("scripts"), "text-generation-benchmark")
WORKLOAD = ["--streams", "2", "--input-tokens", "20", "--output-tokens", "8", "--runs", "2"]


def benchmark(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=1800)


def token_counts(measurement):
    requests = [request for run in measurement["runs"] for request in run["requests"]]
    return [(request["input_tokens"], request["output_tokens"]) for request in requests]


def test_serving_gets_exactly_the_asked_tokens(gpt2, tmp_path):
    output = tmp_path / "results.json"
    result = benchmark("serving", "--url", gpt2.url, "--tokenizer-name", GPT2, *WORKLOAD, "--output", output)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"0 of 4.*Warm-up.*0 of 2", result.stdout, re.DOTALL)
    assert f"version: tgi-hpu {VERSION}, device: cpu, dtype: float32" in result.stdout
    report = json.loads(output.read_text())
    assert report["cpu"] not in result.stdout
    (measurement,) = report["measurements"]
    assert (measurement["summary"]["requests"], measurement["summary"]["warmup_requests"]) == (6, 2)
    assert token_counts(measurement) == [(20, 8)] * 4


def test_serving_reports_a_refusal_in_one_line(gpt2):
    result = benchmark("serving", "--url", gpt2.url, "--tokenizer-name", GPT2, "--input-tokens", "200")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: Every warm-up request failed: HTTP 400")


def results(tmp_path, *arguments, status=0):
    result = benchmark(*arguments, "--output", tmp_path / "results.json", "--html", tmp_path / "report.html")
    assert result.returncode == status, result.stdout + result.stderr
    assert "<svg" in (tmp_path / "report.html").read_text()
    return json.loads((tmp_path / "results.json").read_text())


@pytest.mark.release
def test_a_sweep_sends_at_rates_around_what_the_streams_reached(gpt2, tmp_path):
    flags = ("--api", "tgi", "--sweep", "2", "--requests", "4", "--max-first-token-ms", "0.001")
    report = results(tmp_path, "serving", "--url", gpt2.url, "--tokenizer-name", GPT2, *WORKLOAD, *flags)
    fixed, slow, fast = report["measurements"]
    reached = fixed["summary"]["requests_per_second"]
    assert [slow["rate"], fast["rate"]] == pytest.approx([0.6 * reached, 1.2 * reached])
    assert token_counts(fixed) == token_counts(fast) == [(20, 8)] * 8
    assert fast["summary"]["goodput_per_second"] == 0


@pytest.mark.release
def test_a_files_prompt_that_is_refused_is_counted_and_the_others_are_measured(smollm, tmp_path):
    (tmp_path / "prompts.csv").write_text(f"id,Prompt\r\n1,Hello\r\n2,{'long ' * 200}\r\n")
    flags = ("--api", "chat", "--prompts", tmp_path / "prompts.csv", "--streams", "2", "--runs", "1")
    report = results(tmp_path, "serving", "--url", smollm.url, *flags, "--output-tokens", "3", status=1)
    summary = report["measurements"][0]["summary"]
    assert summary["requests"] == 4
    assert summary["failed_requests"] == 2
    assert summary["output_tokens_per_second"] > 0


@pytest.mark.release
def test_compare_alternates_which_server_goes_first(gpt2):
    sides = gpt2.url, gpt2.url + "/v1"
    result = benchmark("compare", *sides, "--model-id", GPT2, *WORKLOAD, "--runs", "3", "--tolerance", "1e6")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line[0] for line in result.stderr.splitlines() if ": run " in line] == list("bccbbc")
    assert "99% interval" in result.stdout


@local_only
def test_static_mode_runs_whole_batches_on_the_engine_and_leaves_it_serving(gpt2, tmp_path):
    before = gpt2.token_ids("Monday,", max_new_tokens=4)
    flags = ("-m", gpt2.engine_socket, "-s", "40", "-d", "3", "-r", "2", "--top-k", "5")
    report = results(tmp_path, *flags, "-b", "1", "-b", "4")
    assert report["model"] == GPT2
    assert report["engine"]["temperature"] == "1.0"
    assert [(batch["size"], len(batch["runs"])) for batch in report["batches"]] == [(1, 2), (4, 2)]
    assert all(min(run.values()) > 0 for batch in report["batches"] for run in batch["runs"])
    assert "at most 16 such requests" in benchmark(*flags, "-b", "17").stderr
    assert "--sequence-length" in benchmark(*flags, "-s", "129").stderr
    assert gpt2.token_ids("Monday,", max_new_tokens=4) == before
    assert gpt2.metric("tgi_compilations_total", phase="serving") == 0


@pytest.mark.release
@local_only
def test_every_token_of_the_waiting_model_arrives_with_its_time(tmp_path):
    flags = ("--streams", "70", "--output-tokens", "9", "--runs", "1", "--output", tmp_path / "results.json")
    result = benchmark("host", "--model-id", GPT2, *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    run = json.loads((tmp_path / "results.json").read_text())["figures"]["A 10 ms step"]["run 1"]
    assert 0 < run["Tokens/s"] < run["Possible"] == 7000


@pytest.mark.release
def test_int8_stays_within_a_percent_of_float32s_perplexity_and_int4_within_q4_0s(tmp_path):
    flags = ("--tokens", "4096", "--seed", "0", "--output", tmp_path / "results.json")
    assert benchmark("quality", "--model-id", "HuggingFaceTB/SmolLM2-360M-Instruct", *flags).returncode == 0
    table = json.loads((tmp_path / "results.json").read_text())["figures"]["Precision"]
    int8 = table["int8"]
    assert abs(int8["Above float32, %"]) < 1
    assert 90 < int8["Top-1 agreement, %"] < 100
    assert table["int4"]["Perplexity"] <= table["Q4_0's rounding"]["Perplexity"]


@pytest.mark.release
@pytest.mark.parametrize(
    ("mode", "flags", "above", "below"),
    [
        ("replicas", WORKLOAD, "2 replicas", "1 replica"),
        ("adapters", [*WORKLOAD, "--adapters", "2"], "2 adapters", "Base"),
        ("library", ["--requests", "3", "--runs", "1"], "transformers", "LLM"),
        ("start", ["--runs", "1"], "Checkpoint", "Artifact"),
    ],
)
def test_a_ratio_is_of_two_figures_from_the_same_run(tmp_path, mode, flags, above, below):
    model = save_model(tmp_path / "model", vocab_size=50257, max_position_embeddings=1024)
    result = benchmark(mode, "--model-id", model, *flags, "--output", tmp_path / "results.json")
    assert result.returncode == 0, result.stdout + result.stderr
    [table] = json.loads((tmp_path / "results.json").read_text())["figures"].values()
    assert 0 < table["run 1"]["Ratio"] == pytest.approx(table["run 1"][above] / table["run 1"][below])


@pytest.mark.release
def test_training_is_measured_and_plotted_for_each_setting(tmp_path):
    model = save_model(tmp_path / "model", vocab_size=50257, max_position_embeddings=1024)
    flags = "--bound", "2", "--requests", "16", "--runs", "1", "--skip", "shared"
    [table] = results(tmp_path, "training", "--model-id", model, *flags)["figures"].values()
    assert list(table) == ["only when idle", "bound 2", "bound 1, pause 0.25", "separate PEFT process"]
    assert all(row["Prefill, %"] > 0 and row["Mean latency, s"] > 0 for row in table.values())
    assert table["bound 2"]["Training, tokens/s"] > 0


@pytest.mark.release
def test_compare_installs_and_starts_releases(tmp_path):
    sides = f"git+{Path(__file__).parents[1].as_uri()}", sys.prefix
    flags = ("--model-id", GPT2, *WORKLOAD, "--runs", "3", "--tolerance", "1e6")
    old, new = results(tmp_path, "compare", *sides, *flags)["measurements"]
    assert token_counts(old) == token_counts(new) == [(20, 8)] * 6
    assert not old["server"]["command"][0].startswith(sys.prefix)
    assert new["server"]["command"][0].startswith(sys.prefix)


@pytest.mark.release
def test_peers_gives_every_server_the_same_work_and_stops_it(tmp_path):
    pytest.importorskip("fastapi", reason='needs pip install ".[benchmark]"')
    output = tmp_path / "results.json"
    result = benchmark(
        "peers",
        "--model-id",
        SMOLLM,
        "--skip",
        "bfloat16",
        "--precision",
        "16-bit",
        *WORKLOAD,
        "--output",
        output,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(output.read_text())
    ours, peer = report["measurements"]
    assert token_counts(ours) == token_counts(peer) == [(20, 8)] * 4
    assert report["comparisons"][0]["best_peer"] == peer["server"]
    assert report["comparisons"][0]["throughput_ratio"] == pytest.approx(
        ours["summary"]["output_tokens_per_second"] / peer["summary"]["output_tokens_per_second"]
    )
    running = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    for measurement in ours, peer:
        arguments = measurement["server"]["command"][1:]
        assert arguments not in [command[-len(arguments) :] for command in running]
