"""The stored form of files and jobs. Version 1 is spelled out, as every later release must read it."""

import json

import msgspec
import pytest

from tgi_server.entrypoints.http.fine_tuning.store import Store, new_event
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.training import Example, Task

JOB = {
    "id": "ftjob-1",
    "created_at": 1,
    "model": "m",
    "training_file": "file-1",
    "validation_file": None,
    "hyperparameters": {"n_epochs": 2},
    "method": {"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 2}}},
    "seed": 7,
    "metadata": None,
    "status": "running",
}
TASK = {"format_version": 1, "settings": {"n_epochs": 2}, "seed": 7, "examples": [[[5, 6, 7], [[1, 3]]]]}
STEP = {"id": "ftevent-1", "created_at": 2, "message": "Step 1/2", "type": "metrics", "data": {"step": 1}}
VERSION_1 = {
    "files/file-1/record.json": {
        "format_version": 1,
        "file": {"id": "file-1", "bytes": 2, "created_at": 1, "filename": "a.jsonl"},
    },
    "jobs/ftjob-1/record.json": {
        "format_version": 1,
        "job": JOB,
        "base_model": "m",
        "name": "ft:m::1",
        "total_steps": 2,
    },
    "jobs/ftjob-1/checkpoints/step-1/progress.json": {"kind": "checkpoint", "step": 1, "train_loss": 2.5},
    "jobs/ftjob-1/events.jsonl": STEP,
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def test_version_1_opens_whole(tmp_path):
    store = Store(write(tmp_path, VERSION_1), "m")
    assert (store.files["file-1"].file.filename, store.jobs["ftjob-1"].job.status) == ("a.jsonl", "running")
    assert [event.message for event in store.events("ftjob-1")] == ["Step 1/2"]
    assert store.folder("ftjob-1").progress_at(*store.folder("ftjob-1").checkpoint_steps()).train_loss == 2.5
    task = msgspec.msgpack.decode(msgspec.msgpack.encode(TASK), type=Task)
    assert (task.settings.n_epochs, task.examples) == (2, (Example((5, 6, 7), ((1, 3),)),))


def test_what_a_crash_leaves_harms_nothing_else(tmp_path):
    write(
        tmp_path,
        VERSION_1 | {"jobs/ftjob-2/record.json": "cut", "jobs/ftjob-1/checkpoints/.step-2.draft/x": 0},
    )
    with (tmp_path / "jobs/ftjob-1/events.jsonl").open("a") as file:
        file.write('\n{"id": "ftev')
    store = Store(str(tmp_path), "m")
    store.add_events("ftjob-1", [new_event("Step 1/2, again", type="metrics", data={"step": 1})])
    assert [event.message for event in store.events("ftjob-1")] == ["Step 1/2, again"]
    assert (list(store.jobs), store.folder("ftjob-1").checkpoint_steps()) == (["ftjob-1"], [1])


def test_another_models_jobs_another_server_and_a_later_release(tmp_path):
    store = Store(write(tmp_path / "a", VERSION_1), "other")
    assert store.jobs == {}
    with pytest.raises(StartupError, match="another server"):
        Store(str(tmp_path / "a"), "m")
    later = {name: content | {"format_version": 2} for name, content in VERSION_1.items()}
    with pytest.raises(StartupError, match="later release"):
        Store(write(tmp_path / "b", later), "m")


def test_the_next_start_finishes_the_deletions_that_a_crash_cut_short(tmp_path):
    record = VERSION_1["jobs/ftjob-1/record.json"] | {"is_result_deleted": True}
    write(tmp_path / "a", VERSION_1 | {"jobs/ftjob-1/record.json": record, "jobs/ftjob-1/adapter/x": 0})
    assert list(Store(str(tmp_path / "a"), "m").jobs_of("default")) == ["ftjob-1"]
    assert {path.name for path in tmp_path.glob("a/jobs/ftjob-1/*")} == {"record.json", "events.jsonl"}

    (tmp_path / "b/jobs/.deleted/ftjob-1").mkdir(parents=True)
    assert Store(write(tmp_path / "b", VERSION_1), "m").jobs == {}
    assert list(tmp_path.glob("b/jobs/**/ftjob-1")) == []
