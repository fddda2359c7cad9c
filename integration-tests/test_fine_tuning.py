"""Tests fine-tuning through the openai client, on a server that also answers requests and is killed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from harness import GPT2, SMALL_LIMITS, SMOLLM, launch, local_only, reference
from peft_reference import adapted, error_of_change, save_adapter, train
from references import TEXT

pytestmark = [pytest.mark.servers, local_only, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

WORDS = TEXT.split()
RECORDS = [
    {"prompt": " ".join(WORDS[at : at + 6]), "completion": " " + " ".join(WORDS[at + 6 : at + 12])}
    for at in range(0, 120, 3)
]
SETTINGS = {
    "n_epochs": 1,
    "batch_size": 1,
    "gradient_accumulation_steps": 2,
    "shuffle": False,
    "checkpoint_steps": 4,
}


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)


def upload(client, records):
    lines = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in records)
    return client.files.create(file=("data.jsonl", lines.encode()), purpose="fine-tune").id


def steps_of(client, job):
    events = list(client.fine_tuning.jobs.list_events(job.id, limit=7))[::-1]
    return [event.data for event in events if event.type == "metrics"]


def flags_for(folder):
    return *SMALL_LIMITS, "--adapter-dir", str(folder), "--fine-tuning", "--max-training-tokens", "64"


@pytest.mark.release
@pytest.mark.parametrize(("model", "ranks"), [(GPT2, 1), (SMOLLM, 1), (GPT2, 2)])
def test_a_job_matches_peft_through_traffic_and_kills_and_leaves_the_base_unchanged(tmp_path, model, ranks):
    start, stock = save_adapter(model, tmp_path / "start", size=0.02), reference(model)

    def serve_until(server, condition):
        def is_reached():
            assert server.generate("Monday,", max_new_tokens=3) == base
            return condition()

        server.wait_until(is_reached)

    flags = *flags_for(tmp_path), "--training-defer-seconds", "0.3", "--num-shard", str(ranks)
    with launch(model, *flags, "--lora-adapters", f"start={start}") as server, client_of(server) as client:
        base, jobs = server.generate("Monday,", max_new_tokens=3), client.fine_tuning.jobs
        files = {"training_file": upload(client, RECORDS), "validation_file": upload(client, RECORDS[:2])}
        job = jobs.create(model="start", hyperparameters=SETTINGS, suffix="port", **files)
        serve_until(server, lambda: len(steps_of(client, job)) > 5)
        if model == SMOLLM or ranks > 1:
            server.children()[-1].kill()
            server.wait_until(lambda: "is back" in server.log())
            serve_until(server, lambda: len(steps_of(client, job)) > 9)
        assert jobs.retrieve(job.id).status == "running"
        server.process.kill()
        server.process.wait()

    with launch(model, *flags) as server, client_of(server) as client:
        jobs = client.fine_tuning.jobs
        serve_until(server, lambda: jobs.retrieve(job.id).status != "running")
        job, steps = jobs.retrieve(job.id), steps_of(client, job)
        assert job.error is None
        assert job.status == "succeeded"
        assert ":port:" in job.fine_tuned_model
        assert "The job resumed after step" in server.log()
        answer = server.token_ids(
            "The port", adapter_id=job.fine_tuned_model, max_new_tokens=8, ignore_eos=True
        )
        checkpoints = list(jobs.checkpoints.list(job.id))
        body = {"lora_name": "early", "lora_path": checkpoints[-1].fine_tuned_model_checkpoint}
        assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200

    pairs = [[stock.tokenizer.encode(record[key]) for key in ("prompt", "completion")] for record in RECORDS]
    end = [stock.tokenizer.eos_token_id]
    rows = [(first + rest + end, [-100] * len(first) + rest + end) for first, rest in pairs]
    expected, before, after = train(model, start, [rows[at : at + 2] for at in range(0, 40, 2)])
    assert [step["train_loss"] for step in steps] == pytest.approx(expected, abs=1e-4)
    result = tmp_path / "jobs" / job.id / "adapter"
    assert error_of_change(model, result, before, after) < 0.01
    assert answer == adapted(model, result).greedy_choices(stock.tokenizer.encode("The port"), answer)
    assert [each.step_number for each in checkpoints] == [20, 16, 12]
    assert checkpoints[0].metrics.full_valid_loss == steps[-1]["valid_loss"] > 0
    assert job.trained_tokens == sum(len(ids) for ids, _ in rows)


def test_jobs_are_validated_queued_and_cancelled(tmp_path):
    with launch(GPT2, *flags_for(tmp_path)) as server, client_of(server) as client:
        jobs, good = client.fine_tuning.jobs, upload(client, RECORDS)
        bad = upload(client, [RECORDS[0], "", {"prompt": "a"}, {"prompt": TEXT, "completion": "b"}, "{"])
        assert [file.id for file in client.files.list()] == [bad, good]
        assert client.files.content(good).text.startswith(json.dumps(RECORDS[0]))
        for fields, message in (
            (
                {"training_file": bad},
                r"line 3: .*completion.*; line 4: .*--max-training-tokens.*; line 5: .*JSON",
            ),
            ({"training_file": "../jobs"}, "the id of a file"),
            ({"hyperparameters": {"n_epoch": 1}}, "unknown field `n_epoch`"),
            ({"hyperparameters": {"lora_rank": 17}}, "--max-lora-rank"),
            ({"hyperparameters": {"target_modules": ["q_proj"]}}, "linear layers are c_attn"),
            ({"method": {"type": "dpo"}}, "dpo"),
            ({"suffix": "../x"}, "suffix"),
        ):
            with pytest.raises(openai.UnprocessableEntityError, match=message):
                jobs.create(**{"model": GPT2, "training_file": good} | fields)
        assert list((tmp_path / "jobs").glob("ftjob*")) == []

        method = {
            "type": "supervised",
            "supervised": {"hyperparameters": {"n_epochs": 1000, "batch_size": "auto"}},
        }
        endless = jobs.create(model=GPT2, training_file=good, method=method, metadata={"team": "a"})
        short = jobs.create(model=GPT2, training_file=good, hyperparameters={"max_steps": 1})
        assert client.files.delete(good).deleted
        server.wait_until(lambda: steps_of(client, endless))
        assert [job.status for job in jobs.list()] == ["queued", "running"]
        assert [job.id for job in jobs.list(metadata={"team": "a"})] == [endless.id]
        assert jobs.cancel(endless.id).status == "cancelled"
        server.wait_until(lambda: jobs.retrieve(short.id).status == "succeeded")
        assert [model.id for model in client.models.list()] == [
            GPT2,
            jobs.retrieve(short.id).fine_tuned_model,
        ]
        with pytest.raises(openai.BadRequestError, match="already ended"):
            jobs.cancel(short.id)
        with pytest.raises(openai.NotFoundError):
            client.files.retrieve(good)
        assert "Traceback" not in server.log()


@pytest.mark.release
def test_the_readme_example_trains_an_adapter_that_survives_a_restart(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    [program] = [
        each for each in re.findall(r"```python\n(.*?)```", readme, re.DOTALL) if "fine_tuning" in each
    ]
    flags = "--adapter-dir", str(tmp_path), "--fine-tuning"
    with launch(SMOLLM, *flags) as server:
        command = [sys.executable, "-c", program.replace("http://localhost:8080", server.url)]
        before, after = subprocess.check_output(command, text=True, timeout=600).strip().split("\n---\n")
    print(before, after, sep="\n---\n")
    assert "Arr" not in before
    assert after.startswith("Arr")
    with launch(SMOLLM, *flags) as server:
        assert len(server.http.get("/v1/models").json()["data"]) == 2
