"""/v1/files and /v1/fine_tuning/jobs."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.types import Message

from tgi_server.entrypoints.http.access import tenant_of
from tgi_server.entrypoints.http.bodies import json_response, read_json
from tgi_server.entrypoints.http.endpoint import Endpoint
from tgi_server.entrypoints.http.errors import BodyError
from tgi_server.entrypoints.http.fine_tuning.creation import create_job
from tgi_server.entrypoints.http.fine_tuning.jobs import Jobs, metrics_of
from tgi_server.entrypoints.http.fine_tuning.schema import (
    Checkpoint,
    Deleted,
    Event,
    FileObject,
    Job,
    JobRequest,
    Page,
)
from tgi_server.entrypoints.http.fine_tuning.store import JobRecord
from tgi_server.entrypoints.http.service import service_of
from tgi_server.protocol.errors import OverloadedError, ValidationError

ItemT = TypeVar("ItemT")

MAX_FILE_BYTES = 2**27
_MAX_QUEUED = 64  # for each tenant
_RETRY_SECONDS = 60  # if none of the tenant's jobs has an estimate of its end
# More than a form adds to its file. Until the form is parsed, the file's size is known only to within this.
_FORM_BYTES = 2**16


async def upload(request: Request) -> Response:
    jobs, tenant = _jobs(request), tenant_of(request)
    with jobs.quota(tenant).adding() as reserve:
        form = await _read_form(request, reserve)
        try:
            if not isinstance(file := form.get("file"), UploadFile):
                raise ValidationError("`file` is needed, in a body of multipart/form-data")
            if form.get("purpose") != "fine-tune":
                raise ValidationError("`purpose` must be fine-tune")
            if any(name.startswith("expires_after") for name in form):
                raise ValidationError("`expires_after` is not supported by this server; leave it out")
            reserve(file.size or 0)
            with writing():
                name = (file.filename or "")[:256]
                stored = await asyncio.to_thread(jobs.store.add_file, name, file.file, tenant)
        finally:
            await form.close()
    jobs.store.files[stored.file.id] = stored
    return json_response(stored.file)


async def _read_form(request: Request, reserve: Callable[[int], None]) -> FormData:
    """Reads an upload. A large file is spooled to TMPDIR, so it counts against the quota from the start."""
    announced, received = int(request.headers.get("content-length", 0)), 0

    def check_size() -> None:
        if (size := max(announced, received)) > MAX_FILE_BYTES:
            raise BodyError(413, f"An upload must have at most {MAX_FILE_BYTES} bytes")
        reserve(max(size - _FORM_BYTES, 0))

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        check_size()
        return message

    check_size()
    with writing("TMPDIR"):
        return await Request(request.scope, receive).form(max_files=1, max_fields=8)


async def list_files(request: Request) -> Response:
    purpose = request.query_params.get("purpose")
    files = [file for file in _own_files(request).values() if purpose in (None, file.purpose)]
    return _page(request, files[::-1] if request.query_params.get("order") == "asc" else files, 10_000)


async def get_file(request: Request) -> Response:
    return json_response(_find(request, _own_files(request)))


async def file_content(request: Request) -> Response:
    store = _jobs(request).store
    return FileResponse(
        store.content_path(_find(request, _own_files(request)).id), media_type="application/octet-stream"
    )


async def delete_file(request: Request) -> Response:
    """Deletes a file. That affects no job, as each has its own copy of the examples."""
    jobs = _jobs(request)
    file, quota = _find(request, _own_files(request)), jobs.quota(tenant_of(request))
    with writing():
        await asyncio.to_thread(jobs.store.delete_file, file.id)
    if jobs.store.files.pop(file.id, None) is not None:  # another request may have been first
        quota.release(file.bytes)
    return json_response(Deleted(file.id))


async def create(request: Request) -> Response:
    service, jobs = service_of(request), _jobs(request)
    body = await read_json(request, JobRequest)
    tenant = tenant_of(request)
    unfinished = [each.job for each in _own_jobs(request).values() if each.job.finished_at is None]
    if len(unfinished) + jobs.being_created[tenant] >= _MAX_QUEUED:
        ends = (job.estimated_finish - int(time.time()) for job in unfinished if job.estimated_finish)
        raise OverloadedError(
            f"At most {_MAX_QUEUED} jobs can wait; try again later", max(next(ends, _RETRY_SECONDS), 1)
        )
    jobs.being_created[tenant] += 1
    try:
        with writing():
            return json_response(await create_job(service, jobs, body, tenant))
    finally:
        jobs.being_created[tenant] -= 1


async def list_jobs(request: Request) -> Response:
    wanted = {key[9:-1]: value for key, value in request.query_params.items() if key.startswith("metadata[")}
    jobs = (record.job for record in _own_jobs(request).values())
    return _page(request, [job for job in jobs if wanted.items() <= (job.metadata or {}).items()], 20)


async def get_job(request: Request) -> Response:
    return json_response(_find(request, _own_jobs(request)).job)


async def cancel(request: Request) -> Response:
    jobs = _jobs(request)
    with writing():
        return json_response(await jobs.cancel(_find(request, _own_jobs(request)).job.id))


async def delete_job(request: Request) -> Response:
    job = _find(request, _own_jobs(request)).job
    service_of(request).ready_model()  # until then, the results of earlier launches are still being loaded
    with writing():
        await _jobs(request).delete(job.id)
    return json_response(Deleted(job.id, job.object))


async def events(request: Request) -> Response:
    store = _jobs(request).store
    return _page(
        request, await asyncio.to_thread(store.events, _find(request, _own_jobs(request)).job.id), 20
    )


async def checkpoints(request: Request) -> Response:
    store = _jobs(request).store
    folder, found = store.folder(job_id := _find(request, _own_jobs(request)).job.id), []
    for step in folder.checkpoint_steps():
        with contextlib.suppress(OSError, msgspec.DecodeError):  # an old one may be going
            checkpoint = Checkpoint(
                id=f"ftckpt-{job_id.partition('-')[2]}-{step}",
                created_at=int(folder.checkpoint(step).stat().st_mtime),
                fine_tuned_model_checkpoint=str(folder.checkpoint(step).relative_to(store.root)),
                fine_tuning_job_id=job_id,
                metrics=metrics_of(folder.progress_at(step)),
                step_number=step,
            )
            found.append(checkpoint)
    return _page(request, found, 10)


def _jobs(request: Request) -> Jobs:
    if (jobs := service_of(request).jobs) is None:
        raise HTTPException(403, "Fine-tuning is off: start the server with --fine-tuning and --adapter-dir")
    return jobs


def _own_files(request: Request) -> dict[str, FileObject]:
    return _jobs(request).store.files_of(tenant_of(request))


def _own_jobs(request: Request) -> dict[str, JobRecord]:
    return _jobs(request).store.jobs_of(tenant_of(request))


def _find(request: Request, items: Mapping[str, ItemT]) -> ItemT:
    if (item := items.get(request.path_params["id"])) is None:
        raise HTTPException(404, "There is nothing with this id")
    return item


def _page(request: Request, oldest_first: Sequence[Any], default_limit: int) -> Response:
    items, after = list(reversed(oldest_first)), request.query_params.get("after")
    limit, ids = request.query_params.get("limit", str(default_limit)), [item.id for item in items]
    if not (limit.isascii() and limit.isdecimal() and len(limit) < 10 and int(limit)):
        raise ValidationError("`limit` must be a whole number from 1")
    if after is not None and after not in ids:
        raise ValidationError("`after` must be an id from this list")
    items = items[ids.index(after) + 1 :] if after else items
    return json_response(Page(items[: int(limit)], len(items) > int(limit)))


@contextlib.contextmanager
def writing(place: str = "--adapter-dir") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HTTPException(507, f"It cannot be stored ({error.strerror}): check {place}") from None


def _endpoint(method: Any, path: str, handler: Any, summary: str, reply: Any, **others: Any) -> Endpoint:
    statuses = (400, 403, 422, *others.pop("statuses", ()))
    return Endpoint(
        method,
        path,
        handler,
        summary,
        replies=(reply,),
        statuses=statuses,
        error_forms=("openai",),
        is_management=True,
        **others,
    )


_JOBS = "/v1/fine_tuning/jobs"
_EXAMPLE = {"A job": {"model": "tgi", "training_file": "file-…", "hyperparameters": {"n_epochs": 1}}}
ENDPOINTS = (
    _endpoint(
        "POST", "/v1/files", upload, "Upload `file` and `purpose`, as a form", FileObject, statuses=(413, 507)
    ),
    _endpoint("GET", "/v1/files", list_files, "List the files", Page[FileObject]),
    _endpoint("GET", "/v1/files/{id}", get_file, "Describe a file", FileObject),
    _endpoint("DELETE", "/v1/files/{id}", delete_file, "Delete a file", Deleted, statuses=(507,)),
    _endpoint("GET", "/v1/files/{id}/content", file_content, "Download a file", str),
    _endpoint(
        "POST",
        _JOBS,
        create,
        "Start a job",
        Job,
        bodies=(JobRequest,),
        examples=_EXAMPLE,
        statuses=(404, 429, 503, 507),
    ),
    _endpoint("GET", _JOBS, list_jobs, "List the jobs", Page[Job]),
    _endpoint("GET", _JOBS + "/{id}", get_job, "Describe a job", Job),
    _endpoint("DELETE", _JOBS + "/{id}", delete_job, "Delete a job and its result", Deleted, statuses=(507,)),
    _endpoint("POST", _JOBS + "/{id}/cancel", cancel, "Cancel a job", Job, statuses=(507,)),
    _endpoint("GET", _JOBS + "/{id}/events", events, "A job's losses and progress", Page[Event]),
    _endpoint("GET", _JOBS + "/{id}/checkpoints", checkpoints, "A job's checkpoints", Page[Checkpoint]),
)
