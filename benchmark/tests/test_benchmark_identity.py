import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tgi_benchmark.identity import identify
from tgi_benchmark.load import Endpoint
from tgi_benchmark.results import Server

TGI = {"/info": {"router": "text-generation-router", "version": "3.3.7", "model_id": "m"}}
VLLM = {"/version": {"version": "0.11.0"}, "/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}}


@pytest.mark.parametrize(
    ("replies", "facts"),
    [
        (TGI, {"software": "text-generation-router", "version": "3.3.7", "model": "m"}),
        (VLLM, {"software": "vllm", "version": "0.11.0", "model": "m"}),
        ({"/info": {"version": "\x1b[2J", "model_dtype": 16}}, {}),
        ({"/info": [], "/v1/models": {"data": None}}, {}),
    ],
)
def test_a_server_is_named_by_what_it_reports(replies, facts):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_found = self.path in replies and self.headers["authorization"] == "Bearer key"
            self.send_response(200 if is_found else 404)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(replies.get(self.path)).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            endpoint = Endpoint(f"http://127.0.0.1:{http.server_port}/v1", api_key="key")
            assert identify(Server(name="a"), endpoint) == Server(name="a", **facts)
        finally:
            http.shutdown()
