"""Enough of Docker's Engine API for the SDK, on a Unix socket. It records containers and runs none."""

import contextlib
import json
import socketserver
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

STDOUT, STDERR = "printed\n", "logged\n"


@dataclass
class Container:
    request: dict
    status: int | None = None
    signals: list[int] = field(default_factory=list)
    is_removed: bool = False


class _Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if body:  # otherwise the client may have gone already
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class _ReadyServer(_Handler):
    def do_GET(self):
        self.reply(200 if self.path == "/ready" else 404)


class _Api(_Handler):
    def route(self):
        engine, url = self.server, urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match self.command, *unquote(url.path).removeprefix("/v1.45").strip("/").split("/"):
            case "GET", "version":
                self.reply(200, {"ApiVersion": "1.45"})
            case "GET", "images", name, "json" if name in engine.images:
                variables = [f"{key}={value}" for key, value in engine.images[name].items()]
                self.reply(200, {"Id": name, "Config": {"Env": variables}})
            case "GET", "images", name, "json":
                self.reply(404, {"message": f"No such image: {name}"})
            case "POST", "containers", "create":
                engine.containers.append(Container(json.loads(body)))
                self.reply(201, {"Id": str(len(engine.containers) - 1)})
            case _, "containers", number, *action:
                self.act(number, self.command, action, query)
            case _:
                self.reply(501, {"message": f"unexpected: {self.command} {self.path}"})

    do_GET = do_POST = do_DELETE = route

    def act(self, number, method, action, query):
        container = self.server.containers[int(number)]
        match method, *action:
            case "GET", "json":
                state = {"Running": container.status is None, "ExitCode": container.status or 0}
                self.reply(200, {"Id": number, "State": state, "Config": {"Tty": False}})
            case "GET", "logs":
                streams = [(1, "stdout", STDOUT), (2, "stderr", STDERR)]
                frames = [
                    struct.pack(">BxxxL", code, len(text)) + text.encode()
                    for code, name, text in streams
                    if query[name] == "1"
                ]
                self.reply(200, b"".join(frames))
            case "POST", "start":
                self.server.start(container)
                self.reply(204)
            case "POST", "kill" if container.status is None:
                container.signals.append(int(query["signal"]))
                container.status = 0
                self.reply(204)
            case "POST", "kill":
                self.reply(409, {"message": "container is not running"})
            case ("DELETE",):
                container.is_removed = True
                self.reply(204)


class MockEngine(socketserver.ThreadingUnixStreamServer):
    """`images` maps names to variables. A container answers /ready, unless `exit_status` is set."""

    def __init__(self, path, images):
        super().__init__(str(path), _Api)
        self.images = images
        self.containers = []
        self.exit_status = None
        self._stack = contextlib.ExitStack()
        self._serve(self)

    def start(self, container):
        container.status = self.exit_status
        if container.status is None:
            [binding] = container.request["HostConfig"]["PortBindings"]["80/tcp"]
            address = ("127.0.0.1", int(binding["HostPort"]))
            self._serve(self._stack.enter_context(ThreadingHTTPServer(address, _ReadyServer)))

    def _serve(self, server):
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        self._stack.callback(server.shutdown)

    def server_close(self):
        self._stack.close()
        super().server_close()
