"""The API keys in force and their tenants, which follow --api-keys-file while the server runs."""

import asyncio
import logging
from pathlib import Path

from tgi_server.config.groups import ServerConfig
from tgi_server.entrypoints.http.keys_file import (
    KeysFileError,
    NamedKeys,
    default_keys,
    key_digest,
    parse_keys_file,
)
from tgi_server.frontend.tenants import Tenant
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class ApiKeys:
    """Maps keys to tenants. It compares digests, so that its timing reveals not even a key's length."""

    def __init__(self, config: ServerConfig) -> None:
        # A tenant outlives its keys, so that its usage and its debt are still there when it gets new ones.
        self.tenants: dict[str, Tenant] = {}
        self._config = config
        self._apply(default_keys(config.api_key))
        if config.api_keys_file is not None:
            self._path = Path(config.api_keys_file).expanduser()
            self._seen = self._handled = self._read()
            try:
                self._apply(self._parse(self._seen))
            except KeysFileError as error:
                raise ConfigError(f"--api-keys-file cannot be used: {error}.") from None

    def name_of(self, key: bytes) -> str | None:
        return self._names.get(key_digest(key))

    async def watch(self) -> None:
        """Reloads the file whenever it changes. It reads the content, as Kubernetes swaps a link."""
        while self._config.api_keys_file is not None:
            await asyncio.sleep(_POLL_SECONDS)
            await self.poll()

    async def poll(self) -> None:
        """Takes in a change once two reads in a row agree, so that a file is not read as it is written."""
        previous, self._seen = self._seen, await asyncio.to_thread(self._read)
        if self._seen != previous or self._seen == self._handled:
            return
        self._handled = self._seen
        try:
            self._apply(await asyncio.to_thread(self._parse, self._seen))
        except KeysFileError as error:
            logger.error("--api-keys-file cannot be reloaded, so the previous keys stay in force: %s.", error)
        else:
            names = len(set(self._names.values()))
            logger.info("Reloaded --api-keys-file: %d keys under %d names.", len(self._names), names)

    def _read(self) -> bytes | str:
        """Returns the file's content, or why it cannot be read."""
        try:
            return self._path.read_bytes() if self._path.is_file() else "there is no such regular file"
        except OSError as error:
            return f"it cannot be read ({error.strerror})"

    def _parse(self, content: bytes | str) -> NamedKeys:
        if isinstance(content, str):
            raise KeysFileError(None, content)
        return parse_keys_file(content, self._config.api_key)

    def _apply(self, keys: NamedKeys) -> None:
        for name, limits in keys.limits.items():
            self.tenants.setdefault(name, Tenant(name)).set_limits(*limits)
        self._names = keys.tenants
