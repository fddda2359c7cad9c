"""The services and message classes of TGI's shard protocol.

The classes are built from a descriptor set, because generated modules tie users to one protobuf release.
"""

from importlib.resources import files
from typing import Any, Literal, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message_factory import GetMessageClass

Version = Literal["v2", "v3"]

VERSIONS: tuple[Version, ...] = ("v2", "v3")
# Protobuf's own limit. gRPC's default of 4 MiB is less than one batch of long prompts.
MAX_MESSAGE_BYTES = 2**31 - 1

# The pool is our own, since TGI's generated modules put the same names in the default one.
_POOL = descriptor_pool.DescriptorPool()
_DESCRIPTORS = files("tgi_server.protocol").joinpath("shard.desc").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS).file:
    _POOL.Add(_file)


class Method(NamedTuple):
    request: Any
    response: Any


def service_name(version: Version) -> str:
    return f"generate.{version}.TextGenerationService"


def methods(version: Version) -> dict[str, Method]:
    return {
        method.name: Method(GetMessageClass(method.input_type), GetMessageClass(method.output_type))
        for method in _POOL.FindServiceByName(service_name(version)).methods
    }


def message_class(name: str) -> Any:
    return GetMessageClass(_POOL.FindMessageTypeByName(f"generate.v3.{name}"))
