"""Turns a request into a queued job, after every check that can be made before training."""

import asyncio
import secrets
import time
from typing import Any

import msgspec

from tgi_server.entrypoints.http.fine_tuning.jobs import Jobs
from tgi_server.entrypoints.http.fine_tuning.schema import Job, JobRequest, Method, Supervised
from tgi_server.entrypoints.http.fine_tuning.store import JobRecord, new_event, new_id
from tgi_server.entrypoints.http.service import Service
from tgi_server.frontend.data_files.training_data import ExampleReader
from tgi_server.protocol.adapters import FINE_TUNED_PREFIX
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.training import Example, Task, TrainingSettings
from tgi_server.utils.atomic_files import write_folder


async def create_job(service: Service, jobs: Jobs, body: JobRequest, tenant: str) -> Job:
    if body.integrations:
        raise ValidationError("`integrations` is not supported by this server; leave it out")
    (info, validator), store = service.ready_model(), jobs.store
    start, (settings, shown) = service.adapters.resolve(None, body.model, tenant), _settings(body)
    reader = ExampleReader(validator, info.tokenizer.eos_ids, info.training_tokens, settings.truncate)

    files = {"training_file": body.training_file, "validation_file": body.validation_file}
    stored = store.files_of(tenant)
    for field, file_id in files.items():
        if file_id is not None and file_id not in stored:
            raise ValidationError(f"`{field}` must be the id of a file that /v1/files lists")
    size = sum(stored[file_id].bytes for file_id in files.values() if file_id is not None)

    def read(field: str) -> tuple[Example, ...]:
        if (file_id := files[field]) is None:
            return ()
        try:
            content = store.content_path(file_id).read_bytes()
        except FileNotFoundError:
            raise ValidationError(f"`{field}` has been deleted: upload it again") from None
        return reader.read(content, field)

    job = Job(
        id=new_id("ftjob"),
        created_at=int(time.time()),
        model=start[0] if start else info.model_id,
        training_file=body.training_file,
        validation_file=body.validation_file,
        hyperparameters=shown,
        method=Method("supervised", Supervised(shown)),
        seed=secrets.randbits(31) if body.seed is None else body.seed,
        metadata=body.metadata,
    )
    folder, base_name = store.folder(job.id), info.model_id.rstrip("/").rpartition("/")[2]

    def write_task() -> int:
        task = Task(
            settings=settings,
            seed=job.seed,
            examples=read("training_file"),
            validation=read("validation_file"),
        )
        folder.write_task(task)
        return settings.total_steps(len(task.examples))

    with store.making(folder.path):
        total_steps = await jobs.readers.run(size, write_task, tenant)
        if start is not None:
            adapter = await service.adapters.files(start[1])
            await asyncio.to_thread(write_folder, folder.start, adapter.by_name(), private=True)
        await asyncio.to_thread(folder.write_base_model, await jobs.check(job.id))
        record = JobRecord(
            tenant=tenant,
            job=job,
            base_model=info.model_id,
            name=f"{FINE_TUNED_PREFIX}{base_name}:{body.suffix or ''}:{job.id[-8:]}",
            total_steps=total_steps,
            last_event=new_event(f"Created a job of {total_steps} steps"),
        )
        await asyncio.to_thread(store.save, record)
    store.jobs[job.id] = record
    return job


def _settings(body: JobRequest) -> tuple[TrainingSettings, dict[str, Any]]:
    """Returns the job's hyperparameters, and the form in which the API shows them."""
    supervised = body.method.supervised if body.method else None
    if body.hyperparameters and supervised and supervised.hyperparameters:
        raise ValidationError("`hyperparameters` and `method` cannot both hold the settings: give one")
    values = body.hyperparameters or (supervised and supervised.hyperparameters) or {}
    values = {name: value for name, value in values.items() if value not in (None, "auto")}
    multiplier = values.pop("learning_rate_multiplier", 1)
    try:
        settings = msgspec.convert(values, TrainingSettings)
        rate = settings.learning_rate * msgspec.convert(multiplier, float)
        settings = msgspec.convert(values | {"learning_rate": rate}, TrainingSettings)
    except msgspec.ValidationError as error:
        known = ", ".join(("learning_rate_multiplier", *TrainingSettings.__struct_fields__))
        raise ValidationError(f"`hyperparameters` cannot be used: {error}. They are {known}") from None
    return settings, msgspec.to_builtins(settings) | {"learning_rate_multiplier": multiplier}
