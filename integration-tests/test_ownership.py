"""Files, jobs and adapters belong to a key's name, on a folder that release 0.1.0 wrote."""

import contextlib
import json
import shutil
from pathlib import Path

import openai
import pytest

from harness import launch_in_process, local_only
from stored_data import FLAGS, JOB_FLAGS, JOBS, MODEL

pytestmark = [local_only, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

DATA = b'{"prompt": "The ferry", "completion": " leaves"}\n'
OLD_KEY, NEW_KEY, OTHER_KEY = (f"{word}-key-0123456789" for word in ("old", "new", "other"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = shutil.copytree(Path(__file__).with_name("stored") / "0.1.0", tmp_path / "home")
    monkeypatch.setenv("HOME", str(home))
    return home


@contextlib.contextmanager
def serving(home, key):
    """Yields the server, and clients of the tenants `a`, `b` and `default`."""
    (home / "keys.yaml").write_text(f"a: {{keys: {key}}}\nb: {{keys: {OTHER_KEY}}}")
    flags = "--api-keys-file", "~/keys.yaml", "--api-key", "flag", "--max-stored-bytes", str(len(DATA))
    shared = "--lora-adapters", f"shared={home}/artifact/adapters/0"
    with launch_in_process(MODEL, *FLAGS, *JOB_FLAGS, *flags, *shared) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="flag", max_retries=0)
        with client:
            yield server, client.with_options(api_key=key), client.with_options(api_key=OTHER_KEY), client


def ids(page):
    return [each.id for each in page]


def call(server, client, method, route, **body):
    headers = {"authorization": f"Bearer {client.api_key}"}
    return server.http.request(method, route, json=body or None, headers=headers)


def load(server, client, path, name="mine"):
    return call(server, client, "POST", "/v1/load_lora_adapter", lora_name=name, lora_path=path)


def test_a_tenant_owns_what_it_makes_through_rotation_restart_and_deletion(home):
    old = json.loads((home / "expected.json").read_text())["jobs"]
    with serving(home, OLD_KEY) as (server, a, b, default):
        assert ids(default.fine_tuning.jobs.list()) == [old["unfinished"]["id"], old["finished"]["id"]]
        assert len(ids(default.files.list())) == 1
        file = a.files.create(file=("a.jsonl", DATA), purpose="fine-tune")
        with pytest.raises(openai.APIStatusError, match="max-stored-bytes"):
            a.files.create(file=("a.jsonl", DATA), purpose="fine-tune")
        b.files.delete(b.files.create(file=("b.jsonl", DATA), purpose="fine-tune").id)
        job = a.fine_tuning.jobs.create(model=MODEL, training_file=file.id, hyperparameters={"n_epochs": 1})
        server.wait_until(lambda: a.fine_tuning.jobs.retrieve(job.id).finished_at)
        name = a.fine_tuning.jobs.retrieve(job.id).fine_tuned_model
        assert load(server, a, f"jobs/{job.id}/adapter").status_code == 200
        assert ids(a.models.list()) == [MODEL, name, "mine", "shared"]

        assert ids(b.models.list()) == [MODEL, "shared"]
        assert ids(b.files.list()) == ids(b.fine_tuning.jobs.list()) == []
        absent = load(server, b, "jobs/none/adapter")
        for other in b, default:
            for method, route in (
                *((method, f"/v1/files/{file.id}") for method in ("GET", "DELETE")),
                ("GET", f"/v1/files/{file.id}/content"),
                *(("GET", f"{JOBS}/{job.id}{end}") for end in ("", "/events", "/checkpoints")),
                ("POST", f"{JOBS}/{job.id}/cancel"),
                ("DELETE", f"{JOBS}/{job.id}"),
                *((method, f"/v1/models/{each}") for method in ("GET", "DELETE") for each in (name, "mine")),
            ):
                assert call(server, other, method, route).status_code == 404, route
            with pytest.raises(openai.NotFoundError):
                other.completions.create(model=name, prompt="The")
            with pytest.raises(openai.UnprocessableEntityError, match="training_file"):
                other.fine_tuning.jobs.create(model=MODEL, training_file=file.id)
            assert load(server, other, f"files/../jobs/{job.id}/adapter").json() == absent.json()
        assert load(server, b, f"jobs/{old['finished']['id']}/adapter").json() == absent.json()
        for kept in MODEL, "shared":
            with pytest.raises(openai.PermissionDeniedError):
                b.models.delete(kept)

        (home / "keys.yaml").write_text(f"a: {{keys: {NEW_KEY}}}")
        server.wait_until(lambda: call(server, a, "GET", "/v1/files").status_code == 401)
        assert ids(a.with_options(api_key=NEW_KEY).files.list()) == [file.id]

    (home / "adapters/jobs/.lock").unlink()  # a lock lasts as long as its process, which is this one
    with serving(home, NEW_KEY) as (server, a, b, default):
        assert (ids(a.files.list()), ids(a.fine_tuning.jobs.list())) == ([file.id], [job.id])
        assert ids(b.models.list()) == [MODEL, "shared"]
        assert a.completions.create(model=name, prompt="The", max_tokens=1).model == name
        assert a.models.delete(name).to_dict() == {"id": name, "object": "model", "deleted": True}
        assert ids(a.models.list()) == [MODEL, "shared"]
        assert a.fine_tuning.jobs.retrieve(job.id).status == "succeeded"
        assert not list(home.glob(f"adapters/jobs/{job.id}/**/*.safetensors"))

        endless = {"max_steps": 10**6, "checkpoint_steps": 10**6}
        job = a.fine_tuning.jobs.create(model=MODEL, training_file=file.id, hyperparameters=endless)
        server.wait_until(lambda: a.fine_tuning.jobs.retrieve(job.id).status == "running")
        assert "cancel it first" in call(server, a, "DELETE", f"{JOBS}/{job.id}").text
        # The tenants take turns, so b's job runs before a's second, which would never end.
        second = a.fine_tuning.jobs.create(model=MODEL, training_file=file.id, hyperparameters=endless)
        data = b.files.create(file=("b.jsonl", DATA), purpose="fine-tune")
        short = b.fine_tuning.jobs.create(model=MODEL, training_file=data.id, hyperparameters={"n_epochs": 1})
        a.fine_tuning.jobs.cancel(job.id)
        for owner, job_id in (a, job.id), (default, old["finished"]["id"]):
            assert call(server, owner, "DELETE", f"{JOBS}/{job_id}").json()["deleted"]
            assert job_id not in ids(owner.fine_tuning.jobs.list())
            assert not (home / "adapters/jobs" / job_id).exists()
        assert old["finished"]["fine_tuned_model"] not in ids(default.models.list())
        server.wait_until(lambda: b.fine_tuning.jobs.retrieve(short.id).status == "succeeded")
        a.fine_tuning.jobs.cancel(second.id)
