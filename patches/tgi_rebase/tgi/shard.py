"""Compares the shard protocol's RPCs and protobuf field numbers, using TGI's .proto files."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool

from tgi_rebase import RebaseError
from tgi_rebase.tgi.checkout import Checkout, Item
from tgi_server.protocol import shard_wire


def read_shard_protocol(checkout: Checkout) -> Iterator[Item]:
    ours = {shard_wire.service_name(version): shard_wire.methods(version) for version in shard_wire.VERSIONS}
    for file in _parse(checkout.path("proto").absolute()):
        for service in file.services_by_name.values():
            for method in service.methods:
                our_version = ours.get(service.full_name, {}).get(method.name)
                form = f"{method.input_type.name} -> {method.output_type.name}"
                form += ", streamed" * (method.client_streaming or method.server_streaming)
                gap = (
                    "not implemented"
                    if our_version is None
                    else "ours is not streamed"
                    if "," in form
                    else None
                )
                yield Item(f"rpc {file.package}.{method.name}", form, gap)
                for message, our_class in zip(
                    (method.input_type, method.output_type), our_version or (), strict=False
                ):
                    yield from _fields(message, our_class.DESCRIPTOR, ())


def _parse(folder: Path) -> list[Any]:
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.proto"))
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "descriptors")
        options = [f"-I{folder}", "--include_imports", f"--descriptor_set_out={output}"]
        command = [
            sys.executable,
            "-m",
            "grpc_tools.protoc",
            *options,
            *(str(folder / name) for name in names),
        ]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise RebaseError(f"protoc cannot read {folder}: {run.stderr.strip().splitlines()[0]}")
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file:
            pool.Add(file)
    return [pool.FindFileByName(name) for name in names]


def _fields(message: Any, ours: Any, seen: tuple[str, ...]) -> Iterator[Item]:
    """Compares two messages by field number.

    Messages are paired by position, as names are not on the wire.
    """
    for field in message.fields:
        our_version = ours.fields_by_number.get(field.number)
        # A new name for an existing number may indicate a new meaning, so names are compared too.
        gap = (
            "not implemented"
            if our_version is None
            else None
            if _form(our_version) == _form(field)
            else f"ours is {_form(our_version)}"
        )
        yield Item(f"proto {message.full_name} #{field.number}", _form(field), gap)
        if our_version is None or our_version.type != field.type:
            continue
        if field.message_type and message.full_name not in seen:
            yield from _fields(field.message_type, our_version.message_type, (*seen, message.full_name))
        for value in field.enum_type.values if field.enum_type else ():
            is_ours = (
                getattr(our_version.enum_type.values_by_number.get(value.number), "name", None) == value.name
            )
            name = f"proto {field.enum_type.full_name} #{value.number}"
            yield Item(name, value.name, None if is_ours else "not implemented")


def _form(field: Any) -> str:
    repeats = field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
    kind = descriptor_pb2.FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    return f"{'repeated ' * repeats}{kind} {field.name}"
