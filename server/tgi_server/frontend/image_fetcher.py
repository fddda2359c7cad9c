"""Fetches a prompt's images. A URL is untrusted, so it reaches only what the operator has allowed."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import aiohttp

from tgi_server.config.config import Config
from tgi_server.frontend.images import TokenizedImage, check_image_count, extract_images, read_data_url
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import NO_IMAGES, ImageTokens
from tgi_server.utils.version import VERSION

_FETCH_SECONDS = 10
_MAX_REDIRECTS = 5
_MIN_FULL_PROMPTS = 4  # the budget holds at least this many prompts with the most and the largest images
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def is_public(host: str) -> bool:
    """Says whether an address is public. An IPv6 address that embeds an IPv4 one never is."""
    address = ipaddress.ip_address(host.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address):
        return address.is_global and address in _GLOBAL_UNICAST and not (address.sixtofour or address.teredo)
    return address.is_global and not address.is_multicast


def image_budget(config: Config) -> int:
    """Returns how many bytes of images all requests may hold at once."""
    bodies = config.server.max_concurrent_requests * config.server.payload_limit
    return max(bodies, _MIN_FULL_PROMPTS * config.multimodal.max_images * config.multimodal.max_image_bytes)


class MarkedPrompt(NamedTuple):
    """A text that already has the model's image token in place of each image, and those images."""

    text: str
    sources: Sequence[str | bytes]  # URLs, or the files themselves


class ImageFetcher:
    """Fetches the images of one request, each once however many of its prompts show it.

    `tokenize` returns the token ids that stand for an image's file. `charge` is told of bytes as they
    arrive, and may refuse them.
    """

    def __init__(
        self,
        config: Config,
        tokenize: Callable[[bytes], Awaitable[ImageTokens]],
        charge: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._config = config
        self._tokenize = tokenize
        self._charge = charge
        self._total_bytes = 0
        self._fetched: dict[str | bytes, TokenizedImage] = {}

    async def read(
        self, prompt: Any, marker: str, refusal: str = NO_IMAGES
    ) -> tuple[Any, list[TokenizedImage]]:
        """Returns the prompt with `marker` in place of each image, and the images in their order."""
        prompt, sources = (
            prompt if isinstance(prompt, MarkedPrompt) else extract_images(prompt, marker, refusal)
        )
        check_image_count(sources, self._config.multimodal.max_images)
        for number, source in enumerate(sources, 1):
            try:
                if source not in self._fetched:
                    data = await self._fetch(source)
                    tokens = await self._tokenize(data)
                    self._fetched[source] = TokenizedImage(data, tokens.token_ids, tokens.columns)
            except ValidationError as error:
                raise ValidationError(f"image {number} cannot be used: {error}") from None
        return prompt, [self._fetched[source] for source in sources]

    async def _fetch(self, source: str | bytes) -> bytes:
        if isinstance(source, bytes):
            return self._count(source)
        scheme, _, rest = source.strip().partition(":")
        if scheme.lower() == "data":
            return self._count(read_data_url(rest))
        if scheme.lower() == "file":
            return self._count(await asyncio.to_thread(self._read_file, rest))
        if scheme.lower() not in ("http", "https"):
            raise ValidationError("its URL must start with data:, https:, http: or file:")
        try:
            return await self._download(source.strip())
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
            raise ValidationError(f"it could not be fetched ({type(error).__name__})") from None

    def _count(self, data: bytes, before: int = 0) -> bytes:
        if before + len(data) > (limit := self._config.multimodal.max_image_bytes):
            raise ValidationError(f"it must have at most {limit} bytes (--max-image-bytes)")
        self._total_bytes += len(data)
        if self._total_bytes > (limit := image_budget(self._config)):  # trying again would never help
            raise ValidationError(f"a request's images must have at most {limit} bytes in all: send fewer")
        self._charge(len(data))
        return data

    def _read_file(self, location: str) -> bytes:
        if self._config.multimodal.image_dir is None:
            raise ValidationError("file: URLs are off, as no --image-dir is given")
        # Every cause gets one message, which then reveals nothing about files outside the folder.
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
        async with session, session.get(url, max_redirects=_MAX_REDIRECTS) as reply:
            if reply.status != 200:
                raise ValidationError(f"its server answers with HTTP {reply.status}")
            data = bytearray()
            async for chunk in reply.content.iter_any():
                data += self._count(chunk, len(data))
            return bytes(data)

    def _open_socket(self, destination: Any) -> socket.socket:
        """Checks the address of each connection, after any name has been resolved or redirect followed."""
        family, kind, protocol, _, address = destination
        if not (self._config.multimodal.allow_private_image_urls or is_public(address[0])):
            raise ValidationError("its address is private, and --allow-private-image-urls is not given")
        return socket.socket(family, kind, protocol)
