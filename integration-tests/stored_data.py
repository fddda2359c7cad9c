"""Has the installed release write one of each thing that users store, for test_stored_data.py.

Usage: python integration-tests/stored_data.py integration-tests/stored/VERSION (with testing/ on the path).
A folder is written once, by its release, and never edited. Its expected.json has what that release
answered, and what it made of the unfinished work.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import httpx

from harness import launch, run_command, run_in_process

# Jobs and batch results record the model's name, so the name is relative to HOME, which the tests set.
ARTIFACT, MODEL = "~/artifact", "~/artifact/model"
# These leave the artifact without machine code, which would not belong in the repository.
FLAGS = (
    *("--dtype", "float32", "--execution", "eager", "--disable-custom-kernels"),
    *("--max-total-tokens", "64", "--max-batch-size", "2"),
)
JOB_FLAGS = "--adapter-dir", "~/adapters", "--fine-tuning", "--max-training-tokens", "64"
PROMPT = "The ferry leaves at"
JOBS = "/v1/fine_tuning/jobs"


def answer(server, adapter=None):
    return server.token_ids(PROMPT, adapter_id=adapter, max_new_tokens=12, ignore_eos=True)


def listed(server, route):
    reply = server.http.get(route, params={"limit": 10**6})
    assert reply.status_code == 200, reply.text
    return reply.json()["data"]


def steps_of(server, job_id):
    return [each["data"] for each in listed(server, f"{JOBS}/{job_id}/events") if each["data"]][::-1]


def wait_for_end(server, job_id):
    server.wait_until(lambda: server.http.get(f"{JOBS}/{job_id}").json()["finished_at"])
    return server.http.get(f"{JOBS}/{job_id}").json()


def run_batch(home):
    files = "--input", home / "prompts.jsonl", "--output", home / "results.jsonl"
    arguments = "batch", *files, "--model-id", MODEL, "--max-tokens", "6", *FLAGS
    result = run_in_process(*arguments, env={"HOME": str(home)})
    assert result.returncode == 0, result.stderr
    return (home / "results.jsonl").read_text().splitlines()


def _save_model(folder):
    import transformers

    from byte_tokenizer import byte_tokenizer_json
    from small_models import seeded

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=257, bos_token_id=None, eos_token_id=256, **sizes)
    seeded(transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(byte_tokenizer_json())
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))


def _write_artifact(home):
    from peft_reference import save_adapter

    with tempfile.TemporaryDirectory() as scratch:
        _save_model(Path(scratch, "tiny"))
        adapter = Path(save_adapter(f"{scratch}/tiny", f"{scratch}/adapter", size=0.3))
        config = json.loads((adapter / "adapter_config.json").read_text())
        (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "tiny"}))
        flags = "--model-id", "~/tiny", "--lora-adapters", "beside=~/adapter", *FLAGS
        result = run_command(
            "text-generation-server", "export", home / "artifact", *flags, env={"HOME": scratch}
        )
        assert result.returncode == 0, result.stderr
    with launch(ARTIFACT, env={"HOME": str(home)}) as server:
        flags = "--url", server.url, "--tokenizer-name", MODEL, "--output", home / "benchmark.json"
        load = "--streams", "2", "--runs", "2", "--output-tokens", "4", "--prompts", "prompts.txt"
        Path("prompts.txt").write_text("Monday\nTuesday\nWednesday\nThursday\nFriday\nSaturday\n")
        result = run_command("text-generation-benchmark", "serving", *flags, *load, env={"HOME": str(home)})
        Path("prompts.txt").unlink()
        assert result.returncode == 0, result.stderr
        return {"base": answer(server), "beside": answer(server, "beside")}


def _write_jobs(home):
    records = [{"prompt": f"Ferry {number} leaves at", "completion": f" {number}:30"} for number in range(6)]
    settings = {"lora_rank": 2, "learning_rate": 0.02, "batch_size": 2}
    with launch(MODEL, *FLAGS, *JOB_FLAGS, env={"HOME": str(home)}) as server:
        content = {"file": ("ferries.jsonl", "\n".join(map(json.dumps, records)))}
        file = httpx.post(f"{server.url}/v1/files", files=content, data={"purpose": "fine-tune"}).json()

        def create(**others):
            body = {"model": MODEL, "training_file": file["id"], "seed": 1, "metadata": {"team": "port"}}
            return server.http.post(JOBS, json=body | {"hyperparameters": settings | others}).json()["id"]

        finished = wait_for_end(server, create(max_steps=8, checkpoint_steps=4))
        routes = "/v1/files", *(f"{JOBS}/{finished['id']}/{kind}" for kind in ("events", "checkpoints"))
        expected = {
            "finished": finished,
            "answer": answer(server, finished["fine_tuned_model"]),
            "lists": {route: listed(server, route) for route in routes},
        }
        unfinished = create(max_steps=60, checkpoint_steps=10)
        server.wait_until(lambda: len(steps_of(server, unfinished)) > 10)
        server.process.kill()
        server.process.wait()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(home, scratch, dirs_exist_ok=True)
        with launch(MODEL, *FLAGS, *JOB_FLAGS, env={"HOME": scratch}) as server:
            name = wait_for_end(server, unfinished)["fine_tuned_model"]
            losses = [step["train_loss"] for step in steps_of(server, unfinished)]
            assert "resumed after step" in server.log()
            assert len(losses) == 60
            return expected | {
                "unfinished": {"id": unfinished, "losses": losses, "answer": answer(server, name)}
            }


def _write_batch(home):
    lines = [{"prompt": f"Day {number}:", "id": number, "temperature": number % 2} for number in range(6)]
    (home / "prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    results = run_batch(home)
    # As a kill leaves it: out of order, and with the last line cut short.
    (home / "results.jsonl").write_text("\n".join([results[1], results[0], results[3], results[2][:60]]))
    return list(map(json.loads, results))


if __name__ == "__main__":
    (home := Path(sys.argv[1]).absolute()).mkdir(parents=True)
    expected = {"artifact": _write_artifact(home), "jobs": _write_jobs(home), "batch": _write_batch(home)}
    (home / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(home / ".cache", ignore_errors=True)
