"""A stand-in for TGI's Rust routers: their calls, in their order, with the checks that they panic on.

Its messages are built from the recorded field numbers, and share nothing with the product's .proto files.
"""

import contextlib
import functools
import json
import math
import os
import subprocess
import tempfile
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from harness import SCRIPTS, START_SECONDS

FACTS = json.loads((Path(__file__).parent / "schemas" / "shard-protocol.json").read_text())
LIVENESS_ID = 2**64 - 1
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "typical_p": 1.0, "repetition_penalty": 1.0}
Field = descriptor_pb2.FieldDescriptorProto


@functools.cache
def recorded_file(release):
    spec = FACTS[release]
    file = descriptor_pb2.FileDescriptorProto(name="facts.proto", package=spec["package"], syntax="proto3")
    for name, values in spec["enums"].items():
        file.enum_type.add(name=name, value=[{"name": key, "number": values[key]} for key in values])
    for name, lines in spec["messages"].items():
        message = file.message_type.add(name=name)
        for line in lines:
            *label, kind, field_name, _, number = line.split()
            entry = message.field.add(name=field_name, number=int(number), label=Field.LABEL_OPTIONAL)
            if kind[0].isupper():
                entry.type_name = f".{spec['package']}.{kind}"
            else:
                entry.type = Field.Type.Value(f"TYPE_{kind.upper()}")
            if label == ["repeated"]:
                entry.label = Field.LABEL_REPEATED
            elif label:
                entry.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field_name}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool.FindFileByName(file.name)


@dataclass
class Entry:
    """A client's request, and what has come back."""

    text: str
    new_tokens: int
    parameters: dict = field(default_factory=dict)
    stopping: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)
    leaves_after: int | None = None  # tokens
    generations: list = field(default_factory=list)
    error: str | None = None

    def column(self, name):
        return [value for generation in self.generations for value in getattr(generation.tokens, name)]

    @property
    def ids(self):
        return self.column("ids")

    @property
    def ending(self):
        assert self.error is None
        assert self.generations[-1].HasField("generated_text")
        return self.generations[-1].generated_text


class Router:
    def __init__(self, release, socket_path):
        self.release = release
        self.queue = deque()
        self.calls = []
        self.batch = None
        self.budget = 16000  # a router's own, where the shard names none
        self._entries = {}
        self._socket_path = socket_path
        # As in the routers, a reply may have 4 MiB.
        self._channel = grpc.insecure_channel(f"unix://{socket_path}")
        self._request_id = self._batch_id = 0

    def close(self):
        self._channel.close()

    def message(self, name):
        return message_factory.GetMessageClass(recorded_file(self.release).message_types_by_name[name])

    def call(self, method, metadata=(), **fields):
        request, response = (self.message(method + kind) for kind in ("Request", "Response"))
        path = f"/{FACTS[self.release]['package']}.TextGenerationService/{method}"
        self.calls.append(method)
        send = self._channel.unary_unary(path, request.SerializeToString, response.FromString)
        return send(request(**fields), timeout=120, metadata=metadata)

    def connect(self, max_input=128, max_total=256, max_prefill=512):
        """Only 3.3 may leave the first two to the shard."""
        assert list(self.call("ServiceDiscovery").urls) == [f"unix://{self._socket_path}"]
        self.call("ClearCache")
        self.info = self.call("Info")
        assert self.info.requires_padding
        self.max_input, self.max_total = max_input or max_prefill, max_total
        filler = Entry("_test " * self.max_input, 1, {"watermark": True}, extra={"top_n_tokens": 20})
        requests = [self.request(0, filler) for _ in range(max(max_prefill // self.max_input, 1))]
        batch = {"id": 0, "requests": requests, "size": len(requests)}
        input_name = "max_input_tokens" if self.release == "3.3" else "max_input_length"
        limits = {input_name: max_input, "max_prefill_tokens": max_prefill, "max_total_tokens": max_total}
        if self.release == "gaudi":
            for count in (1, 2):
                self.call("Warmup", batches=[batch] * count, **limits)
            return None
        requests[0]["input_chunks"]["chunks"].append(
            {"image": {"data": b"\xff\xd8", "mimetype": "image/jpeg"}}
        )
        reply = self.call("Warmup", batch=batch, **limits)
        self.budget = reply.max_supported_total_tokens
        if self.release == "3.3":
            assert self.info.block_size >= 1
            assert max_input in (None, reply.max_input_tokens)
            assert max_total in (None, reply.max_total_tokens)
            self.max_input, self.max_total = reply.max_input_tokens, reply.max_total_tokens
            assert self.max_input < self.max_total
            assert self.max_input <= max_prefill or self.info.support_chunking, "the router would exit"
            assert max_prefill <= self.budget
            # Without an allocator, its queue holds a prompt for ever if that exceeds the rounded budget.
            assert self.max_input <= math.ceil(max_prefill / self.info.block_size) * self.info.block_size
        assert self.max_total <= self.budget
        return reply

    def request(self, request_id, entry):
        request = {
            "id": request_id,
            "inputs": entry.text,
            "truncate": self.max_input,
            "parameters": NEUTRAL | {"seed": 1234} | entry.parameters,
            "stopping_parameters": {"max_new_tokens": entry.new_tokens} | entry.stopping,
        }
        if self.release != "gaudi":
            request |= {"input_chunks": {"chunks": [{"text": entry.text}]}, "add_special_tokens": True}
        return request | entry.extra

    def probe(self):
        """What /health sends while the router doubts the shard."""
        extra = {"truncate": 1, "add_special_tokens": False} if self.release == "3.3" else {"truncate": 10}
        request = self.request(LIVENESS_ID, Entry("liveness", 1, extra=extra))
        return self.call("Prefill", batch={"id": LIVENESS_ID, "requests": [request], "size": 1})

    def run(self, *entries):
        self.queue.extend(entries)
        while self.queue or self.batch is not None:
            self.turn()
        return entries

    def turn(self):
        """One pass of the batching loop: perhaps a Prefill, and then a Decode."""
        batches = [] if self.batch is None else [self.batch]
        if new := dict(enumerate(self._admit(), self._request_id)):
            requests = [self.request(*item) for item in new.items()]
            batch = {"id": self._batch_id, "requests": requests, "size": len(requests)}
            self._request_id += len(new)
            self._batch_id += 1
            if self.release == "3.3" and self.info.support_chunking:
                # The running batch goes along, and the reply or the error is for all the requests.
                self._entries |= new
                fields = {"batch": batch, "cached_batch": self.batch}
                self.batch = self._infer("Prefill", self._entries, [batch["id"]], **fields)
                batches = [] if self.batch is None else [self.batch]
            elif (cached := self._infer("Prefill", new, [batch["id"]], batch=batch)) is not None:
                self._entries |= new
                batches.append(cached)
        if batches:
            self.batch = self._infer("Decode", self._entries, [one.id for one in batches], batches=batches)

    def _admit(self):
        """Without a tokenizer, it charges each prompt as the longest."""
        room = self.budget - (0 if self.batch is None else self.batch.max_tokens)
        while self.queue and (room := room - self.max_input - self.queue[0].new_tokens) >= 0:
            yield self.queue.popleft()

    def _infer(self, method, entries, batch_ids, **fields):
        try:
            reply = self.call(method, **fields)
        except grpc.RpcError as error:
            for batch_id in batch_ids:
                self.call("ClearCache", id=batch_id)
            while entries:
                entries.popitem()[1].error = error.details()
            return None
        for generation in reply.generations:
            entry, tokens = entries[generation.request_id], generation.tokens
            if entry.leaves_after is not None and len(entry.ids) >= entry.leaves_after:
                del entries[generation.request_id]
                continue
            assert len(tokens.ids) == len(tokens.logprobs) == len(tokens.texts) == len(tokens.is_special) > 0
            entry.generations.append(generation)
            if generation.HasField("generated_text"):
                del entries[generation.request_id]
        if not reply.HasField("batch"):
            assert not entries, "these clients would never get an answer"
            return None
        batch = reply.batch
        assert set(entries) <= set(batch.request_ids)
        assert batch.size == len(batch.request_ids)
        if batch.size == len(entries):
            return batch
        if not entries:
            self.call("ClearCache", id=batch.id)
            return None
        batch = self.call("FilterBatch", batch_id=batch.id, request_ids=list(entries)).batch
        assert sorted(batch.request_ids) == sorted(entries)
        return batch


class Shard:
    def __init__(self, process, socket_path, log_folder):
        self.process = process
        self.socket_path = socket_path
        self.routers = []
        self._folder = log_folder

    def log(self):
        """As the launcher reads it."""
        lines = (self._folder / "stdout").read_text().rpartition("\n")[0].splitlines()
        return [(line["record"]["level"]["name"], line["text"]) for line in map(json.loads, lines)]

    def has_logged(self, text):
        return any(text in line for _, line in self.log())

    def wait_until(self, condition):
        deadline = time.monotonic() + START_SECONDS
        while not condition():
            streams = [(self._folder / name).read_text() for name in ("stdout", "stderr")]
            assert self.process.poll() is None, streams
            assert time.monotonic() < deadline, streams
            time.sleep(0.05)

    def router(self, release, **limits):
        """A router that has just started."""
        router = Router(release, self.socket_path)
        self.routers.append(router)
        router.connect(**limits)
        return router


@contextlib.contextmanager
def start_shard(model_id, *flags, env=None, folder=None):
    """With the arguments and the variables that the stock launcher always gives."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(folder or temporary)
        command = [SCRIPTS / "text-generation-server", "serve", model_id, "--uds-path", folder / "shard"]
        command += ["--logger-level", "INFO", "--json-output", *flags]
        command += ["--otlp-service-name", "text-generation-inference.router"]
        variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
        variables |= {"CUDA_MEMORY_FRACTION": "1", "CUDA_GRAPHS": "1,2,4", "HF_HUB_ENABLE_HF_TRANSFER": "1"}
        variables |= {"ATTENTION": "flashinfer", "PREFIX_CACHING": "true", "USE_PREFIX_CACHING": "true"}
        variables |= env or {}
        logs = Path(temporary)
        with (logs / "stdout").open("w") as stdout, (logs / "stderr").open("w") as stderr:
            process = subprocess.Popen(command, env=os.environ | variables, stdout=stdout, stderr=stderr)
        shard = Shard(process, folder / f"shard-{variables['RANK']}", logs)
        try:
            yield shard
        finally:
            for router in shard.routers:
                router.close()
            process.kill()
            process.wait()


@contextlib.contextmanager
def launch_shard(model_id, *flags, **options):
    with start_shard(model_id, *flags, **options) as shard:
        shard.wait_until(shard.socket_path.exists)
        yield shard
