"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter, and DELETE /v1/models/{model}."""

import asyncio
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.access import tenant_of
from tgi_server.entrypoints.http.bodies import json_response, read_json
from tgi_server.entrypoints.http.fine_tuning.routes import writing
from tgi_server.entrypoints.http.fine_tuning.schema import Deleted
from tgi_server.entrypoints.http.fine_tuning.store import may_read
from tgi_server.entrypoints.http.model_routes import describe_model
from tgi_server.entrypoints.http.service import service_of
from tgi_server.protocol.adapters import NOT_AN_ADAPTER, AdapterFiles
from tgi_server.protocol.errors import ValidationError

_MAX_NAMES = 4096


class UnloadRequest(Struct):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256)]


class LoadRequest(UnloadRequest):
    lora_path: str  # within --adapter-dir


async def load(request: Request) -> Response:
    service, folder = service_of(request), _adapter_dir(request)
    body = await read_json(request, LoadRequest)
    service.ready_model()
    names = service.adapters.owned_by(tenant := tenant_of(request))
    if len(names) >= _MAX_NAMES and body.lora_name not in names:
        raise ValidationError(f"at most {_MAX_NAMES} adapters can be loaded: unload one")
    try:
        async with service.adapter_lock:  # or as many would be in memory as there are requests
            files = await asyncio.to_thread(_read, folder, body.lora_path, tenant)
            await service.adapters.load(body.lora_name, files, tenant)
    except ValidationError as error:
        raise ValidationError(f"`lora_path` cannot be loaded as `lora_name`: {error}") from None
    return json_response(describe_model(request, body.lora_name))


async def unload(request: Request) -> Response:
    _adapter_dir(request)
    name = (await read_json(request, UnloadRequest)).lora_name
    _unload(request, name, "`lora_name`")
    return json_response(describe_model(request, name))


async def delete_model(request: Request) -> Response:
    """Deletes a job's result from the disk. Any other adapter is unloaded, and its files stay."""
    service, name = service_of(request), request.path_params["model"]
    _adapter_dir(request)
    service.ready_model()
    if name in service.config.model_names:
        raise HTTPException(403, "The base model cannot be deleted: name an adapter that /v1/models lists")
    with writing():
        if service.jobs is None or not await service.jobs.delete_result(name, tenant_of(request)):
            _unload(request, name, "The model to delete")
    return json_response(Deleted(name, "model"))


def _read(root: Path, path: str, tenant: str) -> AdapterFiles:
    files = AdapterFiles.read(root / path, root)
    if not may_read(root, root / path, tenant):
        raise ValidationError(NOT_AN_ADAPTER)  # as if another tenant's job did not exist
    return files


def _unload(request: Request, name: str, subject: str) -> None:
    adapters, tenant = service_of(request).adapters, tenant_of(request)
    if name not in adapters.visible_to(tenant):
        raise HTTPException(404, f"{subject} must be an adapter that /v1/models lists")
    if adapters.owned_by(tenant).pop(name, None) is None:
        raise HTTPException(403, "All keys share this adapter, so only a key named `default` may unload it")


def _adapter_dir(request: Request) -> Path:
    if (folder := service_of(request).config.lora.adapter_dir) is None:
        raise HTTPException(403, "Loading adapters is off: start the server with --adapter-dir")
    return Path(folder).expanduser()
