"""Sends each image's file once in a command, however many of its requests show that image."""

from collections.abc import Callable

from msgspec.structs import replace

from tgi_server.protocol.messages import Command, Image


def pack_images(command: Command) -> Command:
    numbers: dict[bytes, int] = {}
    packed = _with_images(
        command, lambda image: replace(image, data=b"", file=numbers.setdefault(image.data, len(numbers)))
    )
    return replace(packed, files=tuple(numbers))


def unpack_images(command: Command) -> Command:
    """The requests then share one object for each file."""
    unpacked = _with_images(command, lambda image: replace(image, data=command.files[image.file], file=0))
    return replace(unpacked, files=())


def _with_images(command: Command, change: Callable[[Image], Image]) -> Command:
    requests = (replace(request, images=tuple(map(change, request.images))) for request in command.submit)
    return replace(command, submit=tuple(requests))
