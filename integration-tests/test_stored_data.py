"""What each earlier release wrote, as stored_data.py had it do, opens whole."""

import json
import shutil
from pathlib import Path

import pytest

from harness import launch_in_process, local_only
from stored_data import (
    FLAGS,
    JOB_FLAGS,
    JOBS,
    MODEL,
    PROMPT,
    answer,
    listed,
    run_batch,
    steps_of,
    wait_for_end,
)
from tgi_benchmark.cli import main as benchmark
from tgi_server import LLM, SamplingParams
from tgi_server.model.artifacts.manifest import read_manifest, write_manifest

pytestmark = local_only

RELEASES = sorted(filter(Path.is_dir, Path(__file__).with_name("stored").iterdir()))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def home(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "home")


@pytest.fixture
def expected(home):
    return json.loads((home / "expected.json").read_text())


def test_an_artifact_gives_the_same_tokens(home, expected):
    with LLM(home / "artifact", compile_cache=home / "cache") as llm:
        assert llm.plan["max_total_tokens"] == 64
        for name, adapter in ("base", None), ("beside", "beside"):
            params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, adapter_id=adapter)
            assert llm.generate(PROMPT, params)[0].outputs[0].token_ids == expected["artifact"][name]


def test_an_artifact_whose_tokenizer_was_saved_on_windows_opens(home, expected):
    artifact = home / "artifact"
    manifest = read_manifest(artifact)
    for path in artifact.glob("model/tokenizer*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    (artifact / "manifest.json").unlink()
    write_manifest(artifact, manifest)
    with LLM(artifact, compile_cache=home / "cache") as llm:
        [result] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    assert result.outputs[0].token_ids == expected["artifact"]["base"]


def test_files_and_a_finished_job_are_served_and_an_unfinished_job_finishes(home, expected, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    finished, unfinished = expected["jobs"]["finished"], expected["jobs"]["unfinished"]
    [upload] = home.glob("adapters/files/*/content")
    with launch_in_process(MODEL, *FLAGS, *JOB_FLAGS) as server:
        job = wait_for_end(server, unfinished["id"])
        assert job["status"] == "succeeded"
        assert "resumed after step" in server.log()
        losses = [step["train_loss"] for step in steps_of(server, job["id"])]
        assert losses == pytest.approx(unfinished["losses"], abs=1e-3)
        assert listed(server, JOBS) == [job, finished]
        for route, items in expected["jobs"]["lists"].items():
            # A checkpoint is as old as its folder, and a clone does not keep dates.
            undated = {"created_at": None} if route.endswith("checkpoints") else {}
            assert [each | undated for each in listed(server, route)] == [each | undated for each in items]
        assert server.http.get(f"/v1/files/{upload.parent.name}/content").content == upload.read_bytes()

        last, *_ = listed(server, f"{JOBS}/{finished['id']}/checkpoints")
        body = {"lora_name": "checkpoint", "lora_path": last["fine_tuned_model_checkpoint"]}
        assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200
        answers = {
            MODEL: expected["artifact"]["base"],
            "checkpoint": expected["jobs"]["answer"],
            finished["fine_tuned_model"]: expected["jobs"]["answer"],
            job["fine_tuned_model"]: unfinished["answer"],
        }
        assert {each["id"]: answer(server, each["id"]) for each in listed(server, "/v1/models")} == answers


def test_a_half_done_batch_resumes_and_repeats_no_line(home, expected):
    # A mark that a line would lose if it were answered again.
    output = home / "results.jsonl"
    *done, torn = output.read_text().split("\n")
    output.write_text(
        "\n".join([*(line.replace('"outputs"', '"kept": true, "outputs"') for line in done), torn])
    )
    results = list(map(json.loads, run_batch(home)))
    assert [each["line"] for each in results if "kept" in each] == [1, 2, 4]
    for found, wanted in zip(results, expected["batch"], strict=True):
        assert [found[key] for key in ("line", "prompt", "extra")] == [
            wanted[key] for key in ("line", "prompt", "extra")
        ]
        assert found["outputs"][0]["token_ids"] == wanted["outputs"][0]["token_ids"]


def test_openai_lines_go_on_in_the_format_of_their_earlier_answers(home):
    lines = [
        {"custom_id": f"day-{day}", "method": "POST", "url": "/v1/completions"}
        | {"body": {"model": "any", "prompt": f"Day {day}:", "max_tokens": 3}}
        for day in range(3)
    ]
    (home / "prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    earlier = {"format_version": 1, "line": 1, "key": "1d9edb3c8cf849c0"}

    (home / "results.jsonl").write_text(json.dumps(earlier | {"outputs": []}) + "\n")
    kept, *others = map(json.loads, run_batch(home))
    assert kept == earlier | {"outputs": []}
    assert [(each["extra"]["custom_id"], each["prompt"]) for each in others] == [
        ("day-1", "Day 1:"),
        ("day-2", "Day 2:"),
    ]

    # Release 0.1.0 could not read these lines.
    (home / "results.jsonl").write_text(json.dumps(earlier | {"error": "it must be a string"}) + "\n")
    assert [json.loads(each)["response"]["status_code"] for each in run_batch(home)] == [200] * 3


def test_benchmark_results_load_and_render(home, capsys):
    [measurement] = json.loads((home / "benchmark.json").read_text())["measurements"]
    speed = f"{measurement['summary']['output_tokens_per_second']:,.1f}"
    assert benchmark(["report", str(home / "benchmark.json"), "--html", str(home / "report.html")]) == 0
    page = (home / "report.html").read_text()
    assert speed in capsys.readouterr().out
    assert speed in page
    assert "<svg" in page
