"""The typed RPC between the front end and an engine: gRPC calls whose messages are msgpack.

A call is declared once, as an annotated method. Both ends derive its encoding from the annotations.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol, get_type_hints

from msgspec import Struct, msgpack
from msgspec.structs import replace

from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.messages import Command, EngineInfo, Image, ImageTokens, Update
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.protocol.training import Progress

SERVICE = "tgi_hpu.Engine"
# These two stream Commands in and Updates out. `generate` is the front end's, and replaces the previous
# one. `join` is for a second client beside it, such as the static benchmark.
GENERATE, JOIN = "generate", "join"
# This one takes a BlockRange, and streams its KV blocks back to another engine.
EXPORT_BLOCKS = "export_blocks"
CHANNEL_OPTIONS = (
    # A tokenizer is tens of megabytes, far above gRPC's default limit.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # a proxy that is set for the Hub must not come between our hosts
)
SECRET_METADATA_KEY = "tgi-secret-bin"


class EngineCalls(Protocol):
    """The unary calls of an engine. Each raises a RequestError if its argument cannot be used."""

    def info(self) -> EngineInfo:
        """Returns the model's limits and tokenizer."""

    def plan(self) -> str:
        """Returns the engine's plan, as the JSON that `plan --json` prints."""

    def model_identity(self) -> ModelIdentity:
        """Returns digests of the model's files. The first call reads all the weights."""

    def read_image(self, data: bytes, tenant: str) -> ImageTokens:
        """Preprocesses an image file, and returns the token ids that stand for it in a prompt."""

    def add_adapter(self, files: AdapterFiles) -> str:
        """Checks a LoRA adapter, keeps it in host memory, and returns its version."""

    def get_adapter(self, version: str) -> AdapterFiles:
        """Returns the files of an adapter that was added."""

    def drop_adapter(self, version: str) -> None:
        """Removes an adapter, and cancels the requests that still use it."""

    def check_job(self, folder: str) -> None:
        """Checks that the fine-tuning job in a folder fits this engine."""

    def train(self, folder: str | None) -> list[Progress]:
        """Makes the job in a folder the current one, and returns its progress since the previous call."""


class Signature(NamedTuple):
    """A method's name, with the decoders of its tuple of arguments and of its result."""

    name: str
    decode_arguments: Callable[[bytes], tuple[Any, ...]]
    decode_result: Callable[[bytes], Any]


@cache
def signature(method: Callable[..., Any]) -> Signature:
    hints = get_type_hints(method)
    result = hints.pop("return")
    arguments = tuple[tuple(hints.values())]  # type: ignore[misc,valid-type]
    return Signature(method.__name__, msgpack.Decoder(arguments).decode, msgpack.Decoder(result).decode)


def method_path(name: str) -> str:
    return f"/{SERVICE}/{name}"


def call_metadata(secret: bytes) -> tuple[tuple[str, bytes], ...]:
    """Returns the gRPC metadata with which a call presents the launch's secret."""
    return ((SECRET_METADATA_KEY, secret),) if secret else ()


encode = msgpack.encode
decode_update = msgpack.Decoder(Update).decode


class _CommandWithFiles(Struct):
    """A command whose images hold, in place of their files, an index into `files`."""

    command: Command
    files: list[bytes]


def encode_command(command: Command) -> bytes:
    """Encodes each image file once, however many of the command's requests show it."""
    indices: dict[bytes, int] = {}
    command = _map_images(command, lambda data: b"%d" % indices.setdefault(data, len(indices)))
    return encode(_CommandWithFiles(command, list(indices)))


def decode_command(data: bytes) -> Command:
    received = msgpack.decode(data, type=_CommandWithFiles)
    return _map_images(received.command, lambda index: received.files[int(index)])


def _map_images(command: Command, convert: Callable[[bytes], bytes]) -> Command:
    def converted(images: tuple[Image, ...]) -> tuple[Image, ...]:
        return tuple(replace(image, data=convert(image.data)) for image in images)

    requests = (replace(request, images=converted(request.images)) for request in command.submit)
    return replace(command, submit=tuple(requests))
