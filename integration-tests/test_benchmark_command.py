"""`text-generation-benchmark` against real servers."""

import json
import subprocess
import sysconfig
from pathlib import Path

import psutil
import pytest

from harness import GPT2, SMOLLM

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
    assert "0 of 6" in result.stdout
    (measurement,) = json.loads(output.read_text())["measurements"]
    assert token_counts(measurement) == [(20, 8)] * 4


def test_serving_reports_a_refusal_in_one_line(gpt2):
    result = benchmark("serving", "--url", gpt2.url, "--tokenizer-name", GPT2, "--input-tokens", "200")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: Every warm-up request failed: HTTP 422")


@pytest.mark.release
def test_peers_gives_every_server_the_same_work_and_stops_it(tmp_path):
    pytest.importorskip("fastapi", reason='needs pip install ".[benchmark]"')
    output = tmp_path / "results.json"
    result = benchmark(
        "peers", "--model-id", SMOLLM, "--peer-dtype", "float32", *WORKLOAD, "--output", output
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(output.read_text())
    ours, peer = report["measurements"]
    assert token_counts(ours) == token_counts(peer) == [(20, 8)] * 4
    assert report["comparison"]["best_peer"] == peer["server"]
    assert report["comparison"]["throughput_ratio"] == pytest.approx(
        ours["summary"]["output_tokens_per_second"] / peer["summary"]["output_tokens_per_second"]
    )
    running = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    for measurement in ours, peer:
        arguments = measurement["server"]["command"][1:]
        assert arguments not in [command[-len(arguments) :] for command in running]
