"""Traces, the JSON log and the metrics port of one launch."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from harness import GPT2, SMALL_LIMITS, free_port, launch, local_only

pytestmark = pytest.mark.servers

TRACE, CALLER = "4bf9" * 8, "00f0" * 4
SECRET_PROMPT, KEY = "A private remark", "s3cret-key"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, context):
        self.batches += request.resource_spans
        return trace_service_pb2.ExportTraceServiceResponse()


@contextlib.contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield collector, f"127.0.0.1:{port}"
    finally:
        server.stop(None)


@local_only
def test_one_trace_crosses_router_and_engine_and_every_line_of_log_is_json(tmp_path):
    metrics_port = free_port()
    (keys := tmp_path / "keys.yaml").write_text("search: {keys: [the-secret-key-of-search]}")
    flags = ["--execution", "eager", "--json-output", "--env", "--api-key", KEY, "--max-waiting-tokens", "7"]
    flags += ["--log-level", "debug", "--api-keys-file", str(keys)]
    flags += ["--otlp-service-name", "lamp-shop", "--prometheus-port", str(metrics_port)]
    with (
        collecting() as (collector, endpoint),
        launch(GPT2, *SMALL_LIMITS, *flags, "--otlp-endpoint", endpoint) as server,
    ):
        headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "authorization": f"Bearer {KEY}"}
        request = {"inputs": SECRET_PROMPT, "parameters": {"max_new_tokens": 3}}
        assert server.http.post("/generate", json=request, headers=headers).status_code == 200
        metrics = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").text
        assert "tgi_request_success 1" in metrics
        assert 'tgi_tenant_requests_total{tenant="default"} 1' in metrics
        assert httpx.get(f"http://127.0.0.1:{metrics_port}/info").status_code == 404
        server.process.terminate()
        assert server.process.wait(30) == 0
        log = server.log()

    spans = {
        span.name: span for batch in collector.batches for part in batch.scope_spans for span in part.spans
    }
    names = {span.span_id.hex(): name for name, span in spans.items()} | {CALLER: "caller"}
    assert {name: names[span.parent_span_id.hex()] for name, span in spans.items()} == {
        "POST /generate": "caller",
        "generate": "POST /generate",
        **dict.fromkeys(("queue", "prefill", "decode"), "generate"),
    }
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    counts = {item.key: item.value.int_value for item in spans["generate"].attributes}
    assert counts["gen_ai.usage.output_tokens"] == 3
    for batch in collector.batches:
        resource = {item.key: item.value.string_value for item in batch.resource.attributes}
        assert resource["service.name"] == "lamp-shop"

    messages = [json.loads(line)["fields"]["message"] for line in log.splitlines()]
    for start in ("Versions:", "Hardware:", "Settings:", "--max-waiting-tokens has no effect", "Connected"):
        assert sum(message.startswith(start) for message in messages) == 1, start
    lines = [json.loads(line)["fields"] for line in log.splitlines()]
    requests = [
        (each["route"], each["status"], each.get("generated_tokens")) for each in lines if "route" in each
    ]
    assert {("/generate", 200, 3), ("/metrics", 200, None), ("/info", 404, None)} <= set(requests)
    for secret in (SECRET_PROMPT, KEY):
        assert secret not in log + str(collector.batches)
