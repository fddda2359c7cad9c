"""Protobuf encoding of the messages, for use as gRPC serializers.

Classes are built from a descriptor set, because generated modules tie users to one protobuf release.
"""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar, get_args, get_origin

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from msgspec.structs import replace

from tgi_server.protocol.messages import Command, Output, Update
from tgi_server.protocol.shared_images import pack_images, unpack_images

PACKAGE = "tgi_hpu.v1"
SERVICE = f"{PACKAGE}.Engine"
INFO_METHOD = f"/{SERVICE}/Info"
GENERATE_METHOD = f"/{SERVICE}/Generate"
JOIN_METHOD = f"/{SERVICE}/Join"
ASK_METHOD = f"/{SERVICE}/Ask"
EXPORT_METHOD = f"/{SERVICE}/Export"
CHANNEL_OPTIONS = (
    # A tokenizer is tens of megabytes, far above gRPC's default limit.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # one that is set for the Hub must not come between our hosts
)

SECRET_METADATA_KEY = "tgi-secret-bin"

MessageT = TypeVar("MessageT", bound=msgspec.Struct)


def call_metadata(secret: bytes) -> tuple[tuple[str, bytes], ...]:
    """Returns the gRPC metadata with which a call presents the launch's secret."""
    return ((SECRET_METADATA_KEY, secret),) if secret else ()


def load_descriptors(file_name: str) -> Any:
    """A pool of its own, as TGI's generated modules put the same names in the default one."""
    pool = descriptor_pool.DescriptorPool()
    data = files("tgi_server.protocol").joinpath(file_name).read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.Add(file)
    return pool


_POOL = load_descriptors("engine.desc")
_pack = msgspec.msgpack.encode


def encode(message: msgspec.Struct) -> bytes:
    if isinstance(message, Command):
        message = pack_images(message)
    if isinstance(message, Update):
        fields = msgspec.to_builtins(replace(message, outputs=())) | {"outputs": _pack(message.outputs)}
    else:
        fields = msgspec.to_builtins(message, builtin_types=(bytes,))
    return _proto_class(type(message))(**fields).SerializeToString()


def decoder(kind: type[MessageT]) -> Callable[[bytes], MessageT]:
    parse, read = _proto_class(kind).FromString, _reader(kind)
    finish: Callable[[Any], Any] = unpack_images if kind is Command else _same
    return lambda data: finish(read(parse(data)))


@cache
def _proto_class(kind: type) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{PACKAGE}.{kind.__name__}"))


def _reader(kind: Any) -> Callable[[Any], Any]:
    """A function from the protobuf value to the plain value of type `kind`."""
    arguments = get_args(kind)
    if type(None) in arguments:
        return _reader(arguments[0])
    if kind == tuple[Output, ...]:
        return msgspec.msgpack.Decoder(kind).decode
    if get_origin(kind) is dict:
        return dict
    if get_origin(kind) is tuple:
        read_item = _reader(arguments[0])
        return tuple if read_item is _same else lambda items: tuple(map(read_item, items))
    if not (isinstance(kind, type) and issubclass(kind, msgspec.Struct)):
        return _same
    fields = [
        (field.name, _reader(field.type), type(None) in get_args(field.type))
        for field in msgspec.structs.fields(kind)
    ]
    return lambda proto: kind(
        **{
            name: None if optional and not proto.HasField(name) else read(getattr(proto, name))
            for name, read, optional in fields
        }
    )


def _same(value: Any) -> Any:
    return value
