import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from google.protobuf import descriptor_pb2

from tgi_server.protocol import rpc
from tgi_server.protocol.messages import (
    Command,
    ImageTokens,
    Output,
    Request,
    Sampling,
    ScoredToken,
    Status,
    StepReport,
    Update,
)

FOLDER = Path(rpc.__file__).parent


def descriptors(path):
    return descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes())


def test_the_shard_descriptor_is_built_from_the_proto_files(tmp_path):
    name, sources = "shard.desc", ["shard_v3.proto", "shard_v2.proto"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{FOLDER}"]
    subprocess.run([*protoc, f"--descriptor_set_out={tmp_path / name}", *sources], check=True)
    assert descriptors(tmp_path / name) == descriptors(FOLDER / name), "run `make protos`"


@pytest.mark.parametrize(
    "message",
    [
        Command(
            submit=(
                Request(id=2**64 - 1, prompt_ids=(0, 5), max_new_tokens=0, sampling=Sampling(seed=2**64 - 1)),
            ),
            cancel=(0,),
        ),
        Update(status=Status()),
        Update(
            status=Status(ready=True, kv_cache_usage=0.25),
            step=StepReport(kind="decode", requests=2, seconds=0.5),
            outputs=(
                Output(request_id=0, token=ScoredToken(0, 0.0), finish_reason="length"),
                Output(request_id=1, error="", prompt_scores=(ScoredToken(3, -0.5, (4,), (-0.25,)),)),
            ),
        ),
    ],
)
def test_zero_and_absent_survive_the_wire(message):
    if isinstance(message, Command):
        assert rpc.decode_command(rpc.encode_command(message)) == message
    else:
        assert rpc.decode_update(rpc.encode(message)) == message


def test_a_call_is_decoded_and_checked_by_its_annotations():
    signature = rpc.signature(rpc.EngineCalls.read_image)
    assert signature.decode_arguments(rpc.encode((b"file", "a"))) == (b"file", "a")
    assert signature.decode_result(rpc.encode(ImageTokens((1, 2)))) == ImageTokens((1, 2))
    with pytest.raises(msgspec.ValidationError, match="Expected `bytes`"):
        signature.decode_arguments(rpc.encode((3, "a")))
