"""Adapters by name. Each engine is given every version that a name or a request still holds."""

import asyncio
import contextlib
import logging
import shutil
import weakref
from collections.abc import Mapping
from pathlib import Path

import grpc
from msgspec import msgpack

from tgi_server.config import environment, launch_adapters
from tgi_server.config.config import Config
from tgi_server.frontend.routing.engine_client import EngineClient
from tgi_server.protocol.adapters import FINE_TUNED_PREFIX, AdapterFiles
from tgi_server.protocol.errors import (
    RESTARTING,
    RequestError,
    UnavailableError,
    UnknownModelError,
    ValidationError,
)
from tgi_server.utils.atomic_files import write_folder

logger = logging.getLogger(__name__)

# What clients send as `model` when their user has named none.
_NO_NAME = ("", "tgi", "dummy")


class Version:
    """It lasts for as long as anything refers to it."""

    def __init__(self, digest: str, copy: Path | AdapterFiles) -> None:
        self.digest = digest
        # For engines yet to come, whatever happens to the user's files. It is in memory if TMPDIR was full.
        self.copy = copy

    def encoded(self) -> bytes:
        return msgpack.encode(AdapterFiles.read(self.copy) if isinstance(self.copy, Path) else self.copy)


class Adapters:
    def __init__(self, config: Config) -> None:
        self.names: dict[str, Version] = {}
        self._config = config
        self._scratch = environment.variables().get(environment.SCRATCH_NAME, "")
        # The versions that the first engine read. They are held, as every engine starts with them.
        self._at_launch: dict[str, Version] | None = None
        self._loaded: weakref.WeakValueDictionary[str, Version] = weakref.WeakValueDictionary()
        self._given: dict[EngineClient, set[str]] = {}
        self._copies: set[Path] = set()
        self._changing = asyncio.Lock()

    def refuse_unknown_result(self, name: str | None) -> None:
        """The name of a fine-tuning job's result never stands for the base model."""
        if (
            name
            and name.startswith(FINE_TUNED_PREFIX)
            and name != self._config.model.model_id
            and name not in self.names
        ):
            raise UnknownModelError(
                "this server does not have that fine-tuned model. It serves the results of the jobs in its "
                "--adapter-dir when it is started with --fine-tuning, and /v1/models lists them"
            )

    def unload_results(self) -> None:
        """Stops serving the results of fine-tuning jobs, which belong to a base model that has gone."""
        for name in [name for name in self.names if name.startswith(FINE_TUNED_PREFIX)]:
            logger.warning("%s is not served any more, as it was trained on the earlier model.", name)
            del self.names[name]

    def choose(self, adapter_id: str | None, model: str | None) -> tuple[str, Version] | None:
        """Without adapters, any other `model` means the base, as it cannot be meant as an adapter."""
        self.refuse_unknown_result(model)
        self.refuse_unknown_result(adapter_id)
        base, is_strict = (
            self._config.model.model_id,
            self._config.lora.lora_adapters or self._config.lora.adapter_dir,
        )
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
        if name in (self._config.model.model_id, *_NO_NAME):
            raise ValidationError("that name stands for the base model")
        digest, payload = await asyncio.to_thread(lambda: (files.version(), msgpack.encode(files)))
        async with self._changing:
            if (version := self._loaded.get(digest)) is None:
                self._copies.add(folder := Path(self._scratch, digest))
                version = await _keep_copy(digest, files, folder)
            if not sum([await self._give(engine, digest, payload) for engine in list(self._given)]):
                raise UnavailableError(RESTARTING)
            self.names[name] = self._loaded[digest] = version

    async def files(self, version: Version) -> AdapterFiles:
        for engine in list(self._given):
            with contextlib.suppress(grpc.RpcError):
                return await _fetch(engine, version.digest)
        raise UnavailableError(RESTARTING)

    async def welcome(self, engine: EngineClient, at_launch: Mapping[str, str]) -> None:
        """Gives an engine the versions in force, before it gets a request. `at_launch` are those it has."""
        async with self._changing:
            if self._at_launch is None:
                self._at_launch = await self._copy_from(engine, at_launch)
                self.names.update(self._at_launch)
                self._loaded.update({version.digest: version for version in self._at_launch.values()})
            self._given[engine] = set(at_launch.values())
            for version in [each for each in self._loaded.values() if each.digest not in self._given[engine]]:
                try:
                    await self._give(engine, version.digest, await asyncio.to_thread(version.encoded))
                except RequestError as error:
                    logger.error("An adapter could not be loaded again: %s", error)

    def forget(self, engine: EngineClient) -> None:
        self._given.pop(engine, None)

    async def tidy(self) -> None:
        """Frees the versions that nothing holds any more."""
        async with self._changing:
            held = set(self._loaded)
            for engine, given in list(self._given.items()):
                for digest in given - held:
                    given.remove(digest)
                    with contextlib.suppress(grpc.RpcError):
                        await engine.ask("drop adapter", digest.encode())
            for copy in [copy for copy in self._copies if copy.name not in self._loaded]:
                self._copies.remove(copy)
                await asyncio.to_thread(shutil.rmtree, copy, ignore_errors=True)

    async def _give(self, engine: EngineClient, digest: str, payload: bytes) -> bool:
        given = self._given.get(engine, set())
        try:
            if digest not in given:
                await engine.ask("add adapter", payload)
        except grpc.RpcError:  # its successor gets all
            return False
        given.add(digest)
        return True

    async def _copy_from(self, engine: EngineClient, digests: Mapping[str, str]) -> dict[str, Version]:
        versions: dict[str, Version] = {}
        for name, digest in digests.items():
            files = await _fetch(engine, digest)
            version = await _keep_copy(digest, files, launch_adapters.copy_folder(self._scratch, name))
            # Two names may have the same content, and so share one version.
            versions[name] = next((each for each in versions.values() if each.digest == digest), version)
        return versions


async def _fetch(engine: EngineClient, digest: str) -> AdapterFiles:
    return msgpack.decode(await engine.ask("get adapter", digest.encode()), type=AdapterFiles)


async def _keep_copy(digest: str, files: AdapterFiles, folder: Path) -> Version:
    try:
        await asyncio.to_thread(write_folder, folder, files.by_name())
    except OSError as error:
        logger.warning("An adapter is kept in memory, as TMPDIR cannot take it (%s).", error.strerror)
        return Version(digest, files)
    return Version(digest, folder)
