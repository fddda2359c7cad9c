"""A router's prompt, as text with a marker for each image, and those images."""

from typing import Any

from msgspec import msgpack

from tgi_server.config.config import Config
from tgi_server.engine.plugin import RemoteCalls
from tgi_server.frontend.images import SeenImage, check_count, read_data_url, take_images
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import READ_IMAGE


class InputReader:
    """The router has fetched every image. It sends them as chunks, or as data: URLs within `inputs`."""

    def __init__(self, marker: str, config: Config, calls: RemoteCalls) -> None:
        self._marker = marker
        self._config = config
        self._calls = calls

    def read(self, request: Any) -> tuple[str, list[SeenImage]]:
        if chunks := request.input_chunks.chunks:
            text = "".join(self._marker if chunk.HasField("image") else chunk.text for chunk in chunks)
            sources = [chunk.image.data for chunk in chunks if chunk.HasField("image")]
        else:
            text, sources = take_images(request.inputs, self._marker)
        if sources and not self._marker:
            raise ValidationError("Images are not supported by this model: send only text")
        check_count(sources, self._config.multimodal.max_images)
        return text, [self._read_image(number, source) for number, source in enumerate(sources, 1)]

    def _read_image(self, number: int, source: str | bytes) -> SeenImage:
        try:
            if isinstance(source, str) and not source.lower().startswith("data:"):
                raise ValidationError("the router has not fetched it: send it as a data: URL")
            data = read_data_url(source) if isinstance(source, str) else source
            if len(data) > (most := self._config.multimodal.max_image_bytes):
                raise ValidationError(f"it must have at most {most} bytes (the shard's MAX_IMAGE_BYTES)")
            return SeenImage(data, msgpack.decode(self._calls[READ_IMAGE](data)))
        except ValidationError as error:
            raise ValidationError(f"image {number} cannot be used: {error}") from None
