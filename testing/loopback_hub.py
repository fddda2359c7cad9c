"""A Hub of one model on loopback, for the real Hub client."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def blob_name(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        hub.requests.append((self.path, self.headers))
        if "/resolve/" in self.path and hub.is_gated:
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return None, b""
        if "/resolve/" in self.path:
            body = hub.files[name]
        elif "/tree/" in self.path:
            tree = [
                {"type": "file", "path": n, "size": len(c), "oid": blob_name(c)} for n, c in hub.files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": hub.model, "sha": hub.commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", blob_name(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        if name in self.server.files:
            self.server.downloads.append(name)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def loopback_hub(model, commit, files):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.model, hub.commit, hub.files, hub.downloads, hub.requests = model, commit, files, [], []
        hub.is_gated = False
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
