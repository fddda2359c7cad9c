"""Gets a prompt's images. A URL is a stranger's word, so it reaches only what the operator has allowed."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import aiohttp
from msgspec import msgpack

from tgi_server.config.config import Config
from tgi_server.frontend.images import SeenImage, check_count, read_data_url, take_images
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import READ_IMAGE
from tgi_server.utils.version import VERSION

Ask = Callable[[str, bytes], Awaitable[bytes]]

_FETCH_SECONDS = 10
_MOST_REDIRECTS = 5
_LARGEST_PROMPTS = 4
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def is_public(host: str) -> bool:
    """IPv6 has several ways to carry an IPv4 address, and all of those are refused."""
    address = ipaddress.ip_address(host.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):
        return address.is_global and address in _GLOBAL_UNICAST and not (address.sixtofour or address.teredo)
    return address.is_global and not address.is_multicast


def image_budget(config: Config) -> int:
    """Returns how many bytes of images all requests may hold at once."""
    bodies = config.server.max_concurrent_requests * config.server.payload_limit
    return max(bodies, _LARGEST_PROMPTS * config.multimodal.max_images * config.multimodal.max_image_bytes)


class ImageFetcher:
    """Serves one request, whose prompts share what it has read. `charge` may refuse bytes as they come."""

    def __init__(self, config: Config, ask: Ask, charge: Callable[[int], None] = lambda _: None) -> None:
        self._config = config
        self._ask = ask
        self._charge = charge
        self._total_bytes = 0
        self._seen: dict[str | bytes, SeenImage] = {}

    async def read(self, prompt: Any, marker: str) -> tuple[Any, list[SeenImage]]:
        prompt, sources = take_images(prompt, marker)
        check_count(sources, self._config.multimodal.max_images)
        for number, source in enumerate(sources, 1):
            try:
                if source not in self._seen:
                    data = await self._get(source)
                    self._seen[source] = SeenImage(data, msgpack.decode(await self._ask(READ_IMAGE, data)))
            except ValidationError as error:
                raise ValidationError(f"image {number} cannot be used: {error}") from None
        return prompt, [self._seen[source] for source in sources]

    async def _get(self, source: str | bytes) -> bytes:
        if isinstance(source, bytes):
            return self._counted(source)
        scheme, _, rest = source.strip().partition(":")
        if scheme.lower() == "data":
            return self._counted(read_data_url(rest))
        if scheme.lower() == "file":
            return self._counted(await asyncio.to_thread(self._read_file, rest))
        if scheme.lower() not in ("http", "https"):
            raise ValidationError("its URL must start with data:, https:, http: or file:")
        try:
            return await self._download(source.strip())
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
            raise ValidationError(f"it could not be fetched ({type(error).__name__})") from None

    def _counted(self, data: bytes, before: int = 0) -> bytes:
        if before + len(data) > (most := self._config.multimodal.max_image_bytes):
            raise ValidationError(f"it must have at most {most} bytes (--max-image-bytes)")
        self._total_bytes += len(data)
        if self._total_bytes > (most := image_budget(self._config)):  # trying again would never help
            raise ValidationError(f"a request's images must have at most {most} bytes in all: send fewer")
        self._charge(len(data))
        return data

    def _read_file(self, location: str) -> bytes:
        if self._config.multimodal.image_dir is None:
            raise ValidationError("file: URLs are off, as no --image-dir is given")
        # One message for all, so that it tells nothing of what lies outside.
        absent = ValidationError("it is not a file within --image-dir")
        try:
            folder = Path(self._config.multimodal.image_dir).expanduser().resolve()
            path = (folder / unquote(location.removeprefix("//"))).resolve()
            if not (path.is_relative_to(folder) and path.is_file()):
                raise absent
            with path.open("rb") as file:
                return file.read(self._config.multimodal.max_image_bytes + 1)
        except (OSError, ValueError, RuntimeError):
            raise absent from None

    async def _download(self, url: str) -> bytes:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=self._open_socket, happy_eyeballs_delay=None),
            timeout=aiohttp.ClientTimeout(total=_FETCH_SECONDS),
            headers={"User-Agent": f"tgi-hpu/{VERSION}", "Accept-Encoding": "identity"},
            auto_decompress=False,
        )
        async with session, session.get(url, max_redirects=_MOST_REDIRECTS) as reply:
            if reply.status != 200:
                raise ValidationError(f"its server answers with HTTP {reply.status}")
            data = bytearray()
            async for piece in reply.content.iter_any():
                data += self._counted(piece, len(data))
            return bytes(data)

    def _open_socket(self, destination: Any) -> socket.socket:
        """Every connection passes here, with the very address that a name or a redirect has led to."""
        family, kind, protocol, _, address = destination
        if not (self._config.multimodal.allow_private_image_urls or is_public(address[0])):
            raise ValidationError("its address is private, and --allow-private-image-urls is not given")
        return socket.socket(family, kind, protocol)
