"""Resolves the names of LoRA adapters, and loads them on the engines."""

import asyncio
import contextlib
import logging
import shutil
import weakref
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from tgi_server.config import launch_adapters
from tgi_server.config.config import Config
from tgi_server.frontend.routing.engine_client import EngineClient, EngineLostError
from tgi_server.protocol.adapters import FINE_TUNED_PREFIX, AdapterFiles
from tgi_server.protocol.errors import (
    RESTARTING,
    RequestError,
    UnavailableError,
    UnknownModelError,
    ValidationError,
)
from tgi_server.protocol.messages import DEFAULT_TENANT
from tgi_server.protocol.rpc import EngineCalls
from tgi_server.utils.atomic_files import write_folder

logger = logging.getLogger(__name__)

# What clients send as `model` when their user has named none.
_NO_NAME = ("", "tgi", "dummy")


class AdapterVersion:
    """One adapter's content. It stays loaded for as long as a name or a request refers to this object."""

    def __init__(self, digest: str, copy: Path | AdapterFiles) -> None:
        self.digest = digest
        # Restarted engines load this copy, whatever has happened to the user's files.
        self._copy = copy

    def read(self) -> AdapterFiles:
        return AdapterFiles.read(self._copy) if isinstance(self._copy, Path) else self._copy


class AdapterRegistry:
    """Maps names to LoRA adapters, and keeps every engine supplied with the versions that are in use.

    Each tenant has its own names. Those of the launch belong to the default tenant, and all may use them.
    The copies of the adapters are in `scratch_dir`, or in memory if there is none or it is full.
    """

    def __init__(self, config: Config, scratch_dir: str | None) -> None:
        self.names: dict[str, AdapterVersion] = {}  # the default tenant's
        self._names_of = {DEFAULT_TENANT: self.names}
        self._config = config
        self._base_names = {config.model.model_id, *config.model_names}
        self._scratch_dir = scratch_dir
        # The versions that the first engine read. They are never freed, as every engine starts with them.
        self._at_launch: dict[str, AdapterVersion] | None = None
        self._loaded: weakref.WeakValueDictionary[str, AdapterVersion] = weakref.WeakValueDictionary()
        self._digests_of: dict[EngineClient, set[str]] = {}
        self._copies: set[Path] = set()
        self._lock = asyncio.Lock()

    def owned_by(self, tenant: str) -> dict[str, AdapterVersion]:
        """Returns a tenant's own adapters. Removing a name from the result unloads it."""
        return self._names_of.setdefault(tenant, {})

    def visible_to(self, tenant: str) -> Mapping[str, AdapterVersion]:
        shared = {name: self.names[name] for name in self._at_launch or () if name in self.names}
        return ChainMap(self.owned_by(tenant), shared)

    def refuse_unknown_result(self, name: str | None, tenant: str) -> None:
        """Refuses the name of a job's result that is not served: it never stands for the base model."""
        if (
            name
            and name.startswith(FINE_TUNED_PREFIX)
            and name not in self._base_names
            and name not in self.visible_to(tenant)
        ):
            raise UnknownModelError(
                "this server does not have that fine-tuned model. It serves the results of the jobs in its "
                "--adapter-dir when it is started with --fine-tuning, and /v1/models lists them"
            )

    def unload_results(self) -> None:
        """Stops serving the results of fine-tuning jobs, which belong to a base model that has gone."""
        for names in self._names_of.values():
            for name in [name for name in names if name.startswith(FINE_TUNED_PREFIX)]:
                logger.warning("%s is not served any more, as it was trained on the earlier model.", name)
                del names[name]

    def resolve(
        self, adapter_id: str | None, model: str | None, tenant: str
    ) -> tuple[str, AdapterVersion] | None:
        """Returns the adapter that a request names, with its name, or None for the base model.

        On a server without adapters, any `model` means the base, as it cannot be meant as an adapter.
        """
        self.refuse_unknown_result(model, tenant)
        self.refuse_unknown_result(adapter_id, tenant)
        base, lora, names = self._config.model_names[0], self._config.lora, self.visible_to(tenant)
        if model is not None and model not in names:
            is_base = model in (*self._base_names, *_NO_NAME) or model.startswith(("http://", "https://"))
            if (lora.lora_adapters or lora.adapter_dir) and not is_base:
                raise UnknownModelError(f"`model` must be {base} or an adapter that /v1/models lists")
            model = None
        if adapter_id and adapter_id not in names and adapter_id not in self._base_names:
            raise ValidationError("`adapter_id` must be an adapter that /v1/models lists, or be left out")
        if model and adapter_id and model != adapter_id:
            raise ValidationError("`model` and `adapter_id` name different adapters: give one")
        name = model or adapter_id or ""
        return (name, names[name]) if name in names else None

    async def load(self, name: str, files: AdapterFiles, tenant: str = DEFAULT_TENANT) -> None:
        """Loads an adapter on every engine. Requests that run on an earlier one of that name keep theirs."""
        if name in (*self._base_names, *_NO_NAME):
            raise ValidationError("that name stands for the base model")
        digest = await asyncio.to_thread(files.version)
        async with self._lock:
            if (version := self._loaded.get(digest)) is None:
                version = await self._keep_copy(digest, files)
            if not sum([await self._send(engine, digest, files) for engine in list(self._digests_of)]):
                raise UnavailableError(RESTARTING)
            self.owned_by(tenant)[name] = self._loaded[digest] = version

    async def files(self, version: AdapterVersion) -> AdapterFiles:
        for engine in list(self._digests_of):
            with contextlib.suppress(EngineLostError):
                return await engine.call(EngineCalls.get_adapter, version.digest)
        raise UnavailableError(RESTARTING)

    async def add_engine(self, engine: EngineClient, at_launch: Mapping[str, str]) -> None:
        """Sends a new engine the versions in use. `at_launch` has the digests of those it read itself."""
        async with self._lock:
            if self._at_launch is None:
                self._at_launch = await self._copy_from(engine, at_launch)
                self.names.update(self._at_launch)
                self._loaded.update({version.digest: version for version in self._at_launch.values()})
            self._digests_of[engine] = present = set(at_launch.values())
            for version in [each for each in self._loaded.values() if each.digest not in present]:
                try:
                    await self._send(engine, version.digest, await asyncio.to_thread(version.read))
                except RequestError as error:
                    logger.error("An adapter could not be loaded again: %s", error)

    def remove_engine(self, engine: EngineClient) -> None:
        self._digests_of.pop(engine, None)

    async def free_unused(self) -> None:
        """Frees the versions to which no name and no request refers."""
        async with self._lock:
            in_use = set(self._loaded)
            for engine, digests in list(self._digests_of.items()):
                for digest in digests - in_use:
                    digests.remove(digest)
                    with contextlib.suppress(EngineLostError):
                        await engine.call(EngineCalls.drop_adapter, digest)
            for copy in [copy for copy in self._copies if copy.name not in self._loaded]:
                self._copies.remove(copy)
                await asyncio.to_thread(shutil.rmtree, copy, ignore_errors=True)

    async def _send(self, engine: EngineClient, digest: str, files: AdapterFiles) -> bool:
        """Returns False if the engine was lost. Its successor gets every version in `add_engine`."""
        digests = self._digests_of.get(engine, set())
        try:
            if digest not in digests:
                await engine.call(EngineCalls.add_adapter, files)
        except EngineLostError:
            return False
        digests.add(digest)
        return True

    async def _copy_from(self, engine: EngineClient, digests: Mapping[str, str]) -> dict[str, AdapterVersion]:
        versions: dict[str, AdapterVersion] = {}
        for name, digest in digests.items():
            files = await engine.call(EngineCalls.get_adapter, digest)
            version = await self._keep_copy(digest, files, name)
            # Two names may have the same content, and so share one version.
            versions[name] = next((each for each in versions.values() if each.digest == digest), version)
        return versions

    async def _keep_copy(
        self, digest: str, files: AdapterFiles, launch_name: str | None = None
    ) -> AdapterVersion:
        if self._scratch_dir is not None:
            if launch_name is None:
                self._copies.add(folder := Path(self._scratch_dir, digest))
            else:  # a restarted engine looks for it here
                folder = launch_adapters.copy_folder(self._scratch_dir, launch_name)
            try:
                await asyncio.to_thread(write_folder, folder, files.by_name())
                return AdapterVersion(digest, folder)
            except OSError as error:
                logger.warning("An adapter is kept in memory, as TMPDIR cannot take it (%s).", error.strerror)
        return AdapterVersion(digest, files)
