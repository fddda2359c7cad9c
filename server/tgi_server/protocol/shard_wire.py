"""The services and message classes of TGI's shard protocol."""

from typing import Any, Literal, NamedTuple

from google.protobuf.message_factory import GetMessageClass

from tgi_server.protocol.wire import load_descriptors

Version = Literal["v2", "v3"]

VERSIONS: tuple[Version, ...] = ("v2", "v3")
# Protobuf's own limit. gRPC's default of 4 MiB is less than one batch of long prompts.
MAX_MESSAGE_BYTES = 2**31 - 1

_POOL = load_descriptors("shard.desc")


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
