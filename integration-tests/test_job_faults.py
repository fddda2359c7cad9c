"""Tests uploads, jobs and adapters under limits, full disks, kills and a base model that changes."""

import contextlib
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
import safetensors.torch

from harness import SMALL_LIMITS, SMOLLM, launch, local_only
from in_process_server import serve
from loopback_hub import loopback_hub
from stored_data import FLAGS, JOBS, answer, listed, steps_of, wait_for_end
from tgi_server import fine_tune
from tgi_server.protocol.errors import ValidationError

pytestmark = [pytest.mark.servers, local_only]

STORED = Path(__file__).with_name("stored") / "0.1.0"
MODEL, ADAPTER = STORED / "artifact/model", STORED / "artifact/adapters/0"
DATA = "\n".join(json.dumps({"prompt": f"Bus {n} leaves at", "completion": f" {n}:15"}) for n in range(6))
ENDLESS = {"max_steps": 10**6, "checkpoint_steps": 5}


def launch_jobs(folder, *flags, model=MODEL, **options):
    training = "--adapter-dir", str(folder), "--fine-tuning", "--max-training-tokens", "64"
    return launch(str(model), *FLAGS, *training, *flags, **options)


def upload(server, content=DATA):
    return server.http.post(
        "/v1/files", files={"file": ("data.jsonl", content)}, data={"purpose": "fine-tune"}
    )


def create_job(server, file_id=None, model="tgi", **settings):
    body = {"model": model, "training_file": file_id or upload(server).json()["id"]}
    reply = server.http.post(JOBS, json=body | {"hyperparameters": settings})
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def job_of(server, job_id):
    return server.http.get(f"{JOBS}/{job_id}").json()


def load(server, name, path):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})


def stored_status(folder, job_id):
    return json.loads((folder / "jobs" / job_id / "record.json").read_text())["job"]["status"]


def change_weights(path):
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file({name: each * 1.5 for name, each in tensors.items()}, path, {"format": "pt"})


@contextlib.contextmanager
def full_disk(process, max_bytes=0):
    """Makes the kernel fail every write of the process beyond `max_bytes` into a file."""
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Returns an --adapter-dir that holds what a kill in the middle of an upload leaves."""
    root = tmp_path_factory.mktemp("jobs")
    (partial := root / "files" / f"file-{'0' * 24}").mkdir(parents=True)
    (partial / "content").write_text(DATA[:20])
    for name in ("overwritten", "deleted", "live"):
        shutil.copytree(ADAPTER, root / name)
    return root


@pytest.fixture(scope="module")
def server(folder):
    adapters = ",".join(f"{name}={folder / name}" for name in ("overwritten", "deleted"))
    with launch_jobs(folder, "--lora-adapters", adapters, env={"MAX_STORED_BYTES": "3000000"}) as server:
        yield server


@pytest.fixture(scope="module")
def plain_server():
    """Yields a server without adapters or fine-tuning, on the fake device."""
    with serve(SMOLLM, *SMALL_LIMITS) as server:
        yield server


@pytest.fixture(autouse=True)
def _end_jobs_and_delete_files(request):
    server = request.getfixturevalue("server") if "server" in request.fixturenames else None
    yield
    if server:
        for job in listed(server, JOBS):
            server.http.post(f"{JOBS}/{job['id']}/cancel")
        for file in listed(server, "/v1/files"):
            server.http.delete(f"/v1/files/{file['id']}")


def test_a_partial_upload_is_removed_at_the_start(server, folder):
    assert list(folder.glob("files/*")) == []


def test_uploads_and_all_files_of_a_job_are_private(server, folder):
    job = wait_for_end(server, create_job(server, model="deleted", max_steps=2))
    paths = [*folder.glob("files/**/*"), folder / "jobs", *folder.glob("jobs/**/*")]
    assert job["status"] == "succeeded"
    assert {"content", "task.msgpack", "events.jsonl", "start", "step-2"} < {path.name for path in paths}
    assert [path for path in paths if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)] == []


def test_uploads_have_a_total_limit_also_when_they_come_at_once(server):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: upload(server, b"x" * 1_000_000), range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [413] * 5
    assert "--max-stored-bytes" in upload(server, b"x").json()["error"]["message"]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        with pytest.raises(openai.APIStatusError, match="--max-stored-bytes"):
            client.files.create(file=("large.jsonl", b"x" * 30_000_000), purpose="fine-tune")
        client.files.delete(client.files.list().data[0].id)
    assert [upload(server, b"x" * size).status_code for size in (1_000_001, 1_000_000)] == [413, 200]


def test_a_cancellation_that_cannot_be_stored_is_refused(server, folder):
    job_id = create_job(server, **ENDLESS)
    server.wait_until(lambda: steps_of(server, job_id))
    with full_disk(server.router()):
        assert server.http.post(f"{JOBS}/{job_id}/cancel").status_code == 507
        assert job_of(server, job_id)["status"] == "running"
        assert upload(server).status_code == 507
    assert server.http.post(f"{JOBS}/{job_id}/cancel").json()["status"] == "cancelled"
    assert stored_status(folder, job_id) == "cancelled"
    assert len(list(folder.glob("files/*"))) == 1


def test_the_end_of_a_job_and_its_steps_are_stored_once_the_disk_has_space(server, folder):
    first, job_id = create_job(server, **ENDLESS), create_job(server, max_steps=20)
    server.engine().suspend()
    server.http.post(f"{JOBS}/{first}/cancel")
    with full_disk(server.router()):
        server.engine().resume()
        assert wait_for_end(server, job_id)["status"] == "succeeded"
    server.wait_until(lambda: stored_status(folder, job_id) == "succeeded", 20)
    server.wait_until(lambda: [each["step"] for each in steps_of(server, job_id)] == list(range(1, 21)), 20)


def test_a_job_that_ends_while_tmpdir_is_full_is_served(server):
    """The job's records fit into the space that is left, and a copy of its adapter does not."""
    with full_disk(server.router(), max_bytes=4000):
        job = wait_for_end(server, create_job(server, max_steps=3, learning_rate=0.1))
    assert job["status"] == "succeeded"
    assert answer(server, job["fine_tuned_model"]) != answer(server)


def test_nothing_waits_for_a_jobs_data_to_be_read(server, folder):
    """The large file is swapped for a pipe, so that reading it takes as long as the test likes."""
    file_id = upload(server, " " * 1_000_000).json()["id"]
    (content := folder / "files" / file_id / "content").unlink()
    os.mkfifo(content)
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(create_job, server, file_id, max_steps=1)
        with content.open("w") as pipe:
            others = pool.submit(
                lambda: (
                    load(server, "live", "live").status_code,
                    create_job(server, max_steps=1),
                    answer(server),
                )
            )
            try:
                assert others.result(30)[0] == 200
            finally:
                pipe.write(DATA)
        assert wait_for_end(server, slow.result())["status"] == "succeeded"


@pytest.mark.release
def test_a_restart_keeps_the_loaded_adapters_and_every_step_event(server, folder):
    change_weights(folder / "live/adapter_model.safetensors")
    assert load(server, "live", "live").status_code == 200
    names = [each["id"] for each in listed(server, "/v1/models")]
    before = [answer(server, name) for name in names]
    change_weights(folder / "overwritten/adapter_model.safetensors")
    for name in ("deleted", "live"):
        shutil.rmtree(folder / name)

    # The engine trains past a checkpoint that the router does not hear of, and is then killed.
    job_id, router, engine = create_job(server, **ENDLESS), server.router(), server.engine()
    server.wait_until(lambda: steps_of(server, job_id))

    def last_checkpoint():
        return max(
            (int(path.name[5:]) for path in folder.glob(f"jobs/{job_id}/checkpoints/step-*")), default=0
        )

    router.suspend()
    try:
        unheard = last_checkpoint() + 15
        server.wait_until(lambda: last_checkpoint() >= unheard)
        engine.kill()
    finally:
        router.resume()
    server.wait_until(lambda: "resumed after step" in server.log(), 120)
    server.http.post(f"{JOBS}/{job_id}/cancel")

    assert [answer(server, name) for name in names] == before
    steps = [each["step"] for each in steps_of(server, job_id)]
    assert steps == list(range(1, max(len(steps), unheard) + 1))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
        ("/invocations", {"prompt": "Hi", "max_tokens": 1}),
        ("/chat_tokenize", {"messages": [{"role": "user", "content": "Hi"}]}),
    ],
)
def test_without_adapters_any_name_but_a_fine_tuned_models_means_the_base(plain_server, route, body):
    unknown, other = (
        plain_server.http.post(route, json=body | {"model": name}) for name in ("ft:m::1", "gpt-4o")
    )
    assert unknown.status_code == 404
    assert "--fine-tuning" in unknown.text
    assert other.status_code == 200


def test_an_unknown_fine_tuned_model_is_not_found_as_an_adapter_id(plain_server):
    reply = plain_server.http.post(
        "/generate", json={"inputs": "Hi", "parameters": {"adapter_id": "ft:m::1"}}
    )
    assert reply.status_code == 404


def test_the_library_resumes_only_on_the_same_weights_and_precision(tmp_path):
    (data := tmp_path / "data.jsonl").write_text(DATA)
    model = shutil.copytree(MODEL, tmp_path / "model")

    def train(dtype="float32"):
        return fine_tune(str(model), data, tmp_path / "job", max_steps=2, dtype=dtype, max_training_tokens=64)

    assert train() == train()
    with pytest.raises(ValidationError, match="--dtype was float32 and is bfloat16"):
        train("bfloat16")
    change_weights(model / "model-00001.safetensors")
    with pytest.raises(ValidationError, match="the weights have changed"):
        train()


@pytest.mark.release
def test_nothing_resumes_on_weights_that_were_overwritten_before_a_restart(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    limits = "--max-total-tokens", "2048", "--warmup", "off"
    with launch_jobs(tmp_path / "jobs", *limits, model=model) as server:
        name = wait_for_end(server, create_job(server, max_steps=1))["fine_tuned_model"]
        job_id = create_job(server, **ENDLESS)
        server.wait_until(lambda: steps_of(server, job_id))
        events = server.stream("Hi", max_new_tokens=2000, ignore_eos=True)
        next(events)
        server.engine().suspend()
        change_weights(model / "model-00001.safetensors")
        server.engine().kill()
        *_, last = events
        assert "the model changed" in last.get("error", "")
        assert "the weights have changed" in wait_for_end(server, job_id)["error"]["message"]
        assert server.http.post("/v1/completions", json={"model": name, "prompt": "Hi"}).status_code == 404


@pytest.mark.release
def test_after_the_commit_has_moved_a_job_is_refused_until_its_model_is_back(tmp_path):
    moved = shutil.copytree(MODEL, tmp_path / "moved")
    change_weights(moved / "model-00001.safetensors")

    @contextlib.contextmanager
    def serve(commit, source):
        files = {path.name: path.read_bytes() for path in source.iterdir()}
        with loopback_hub("acme/tiny", commit * 40, files) as hub:
            variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / f"hub-{commit}")}
            with launch_jobs(tmp_path / "jobs", model="acme/tiny", env=variables) as server:
                yield server

    with serve("a", MODEL) as server:
        name = wait_for_end(server, create_job(server, max_steps=1))["fine_tuned_model"]
        job_id, queued = create_job(server, **ENDLESS), create_job(server, max_steps=1)
        server.wait_until(lambda: listed(server, f"{JOBS}/{job_id}/checkpoints"))
    with serve("b", moved) as server:
        server.wait_until(lambda: job_of(server, queued)["status"] == "failed", 30)
        assert f"the commit was {'a' * 40} (--revision)" in job_of(server, job_id)["error"]["message"]
        assert server.http.post("/v1/completions", json={"model": name, "prompt": "Hi"}).status_code == 404
        assert "trained on other weights" in server.log()
        assert server.http.post(f"{JOBS}/{queued}/cancel").json()["status"] == "cancelled"
        assert wait_for_end(server, create_job(server, max_steps=1))["status"] == "succeeded"
    with serve("a", MODEL) as server:
        server.wait_until(lambda: "resumed after step" in server.log())
        assert [job_of(server, each)["status"] for each in (job_id, queued)] == ["running", "cancelled"]
        assert [each["id"] for each in listed(server, "/v1/models")] == ["acme/tiny", name]
