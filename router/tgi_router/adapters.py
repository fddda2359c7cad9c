"""Adapters by name. Each engine is given every version that a name or a request still holds."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Mapping
from pathlib import Path

import grpc
from msgspec import msgpack

from tgi_protocol import environment
from tgi_protocol.adapters import AdapterFiles
from tgi_protocol.config import Config
from tgi_protocol.errors import RequestError, UnavailableError, ValidationError
from tgi_router.engine_client import EngineClient
from tgi_router.errors import RESTARTING, UnknownModelError

logger = logging.getLogger(__name__)

# What clients send as `model` when their user has named none.
_NO_NAME = ("", "tgi", "dummy")


class Version:
    """It lasts for as long as anything refers to it."""

    def __init__(self, digest: str, copy: Path | None = None) -> None:
        self.digest = digest
        self.copy = copy  # for engines yet to come, whatever happens to the user's files


class Adapters:
    def __init__(self, config: Config) -> None:
        self.names: dict[str, Version] = {}
        self._config = config
        self._at_launch: dict[str, str] = {}
        self._loaded: weakref.WeakValueDictionary[str, Version] = weakref.WeakValueDictionary()
        self._given: dict[EngineClient, set[str]] = {}
        self._copies: set[Path] = set()
        self._changing = asyncio.Lock()

    def choose(self, adapter_id: str | None, model: str | None) -> tuple[str, Version] | None:
        """Without adapters, `model` can be anything, as it cannot be meant as one."""
        base, is_strict = self._config.model_id, self._config.lora_adapters or self._config.adapter_dir
        if model is not None and model not in self.names:
            is_base = model in (base, *_NO_NAME) or model.startswith(("http://", "https://"))
            if is_strict and not is_base:
                raise UnknownModelError(f"`model` must be {base} or an adapter that /v1/models lists")
            model = None
        if adapter_id and adapter_id not in self.names and adapter_id != base:
            raise ValidationError("`adapter_id` must be an adapter that /v1/models lists, or be left out")
        if model and adapter_id and model != adapter_id:
            raise ValidationError("`model` and `adapter_id` name different adapters: give one")
        name = model or adapter_id or ""
        return (name, self.names[name]) if name in self.names else None

    async def load(self, name: str, files: AdapterFiles) -> None:
        """Requests that run on an earlier one of that name keep theirs."""
        if name in (self._config.model_id, *_NO_NAME):
            raise ValidationError("that name stands for the base model")
        digest, payload = await asyncio.to_thread(lambda: (files.version(), msgpack.encode(files)))
        async with self._changing:
            version = self._loaded.get(digest) or Version(digest, await self._keep_copy(digest, payload))
            if not sum([await self._give(engine, digest, payload) for engine in list(self._given)]):
                raise UnavailableError(RESTARTING)
            self.names[name] = self._loaded[digest] = version

    async def files(self, version: Version) -> AdapterFiles:
        for engine in list(self._given):
            with contextlib.suppress(grpc.RpcError):
                return msgpack.decode(
                    await engine.ask("get adapter", version.digest.encode()), type=AdapterFiles
                )
        raise UnavailableError(RESTARTING)

    async def welcome(self, engine: EngineClient, at_launch: Mapping[str, str]) -> None:
        """Before it gets a request."""
        async with self._changing:
            for name, digest in at_launch.items():
                earlier, current = self._at_launch.get(name), self.names.get(name)
                if earlier is None or (current is not None and current.digest == earlier):
                    self.names[name] = Version(digest)
            self._at_launch, self._given[engine] = dict(at_launch), set()
            for version in list(self._loaded.values()):
                assert version.copy is not None
                try:
                    await self._give(engine, version.digest, await asyncio.to_thread(version.copy.read_bytes))
                except (RequestError, OSError) as error:
                    logger.error("An adapter could not be loaded again: %s", error)

    def forget(self, engine: EngineClient) -> None:
        self._given.pop(engine, None)

    async def tidy(self) -> None:
        """Frees the versions that nothing holds any more."""
        async with self._changing:
            held = {*self._loaded, *self._at_launch.values()}
            for engine, given in list(self._given.items()):
                for digest in given - held:
                    given.remove(digest)
                    with contextlib.suppress(grpc.RpcError):
                        await engine.ask("drop adapter", digest.encode())
            for copy in [copy for copy in self._copies if copy.name not in self._loaded]:
                self._copies.remove(copy)
                copy.unlink(missing_ok=True)

    async def _give(self, engine: EngineClient, digest: str, payload: bytes) -> bool:
        given = self._given.get(engine, set())
        try:
            if digest not in given:
                await engine.ask("add adapter", payload)
        except grpc.RpcError:  # its successor gets all
            return False
        given.add(digest)
        return True

    async def _keep_copy(self, digest: str, payload: bytes) -> Path:
        self._copies.add(copy := Path(environment.variables()[environment.SCRATCH_NAME], digest))
        try:
            await asyncio.to_thread(copy.write_bytes, payload)
        except OSError as error:
            raise ValidationError(f"no copy of it can be kept in TMPDIR ({error.strerror})") from None
        return copy
