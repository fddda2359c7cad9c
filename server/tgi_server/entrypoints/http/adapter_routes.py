"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter."""

import asyncio
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import json_response, read_json
from tgi_server.entrypoints.http.model_routes import describe_model
from tgi_server.entrypoints.http.service import service_of
from tgi_server.protocol.adapters import AdapterFiles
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
    if len(service.adapters.names) >= _MAX_NAMES and body.lora_name not in service.adapters.names:
        raise ValidationError(f"at most {_MAX_NAMES} adapters can be loaded: unload one")
    try:
        async with service.adapter_lock:  # or as many would be in memory as there are requests
            files = await asyncio.to_thread(AdapterFiles.read, folder / body.lora_path, folder)
            await service.adapters.load(body.lora_name, files)
    except ValidationError as error:
        raise ValidationError(f"`lora_path` cannot be loaded as `lora_name`: {error}") from None
    return json_response(describe_model(request, body.lora_name))


async def unload(request: Request) -> Response:
    _adapter_dir(request)
    name = (await read_json(request, UnloadRequest)).lora_name
    if service_of(request).adapters.names.pop(name, None) is None:
        raise HTTPException(404, "`lora_name` must be an adapter that /v1/models lists")
    return json_response(describe_model(request, name))


def _adapter_dir(request: Request) -> Path:
    if (folder := service_of(request).config.lora.adapter_dir) is None:
        raise HTTPException(403, "Loading adapters is off: start the server with --adapter-dir")
    return Path(folder).expanduser()
