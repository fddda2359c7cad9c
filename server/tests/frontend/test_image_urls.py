"""Every connection here goes to a mock of the test's own, on loopback."""

import asyncio
import http.server
import threading

import pytest

from tgi_server.config.config import Config
from tgi_server.frontend import image_fetcher
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import ImageTokens

CONTENT = b"0123456789"


@pytest.fixture
def mock_at():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            target = self.path.partition("?")[2] or (self.path if self.path == "/loop" else None)
            self.send_response(302 if target else 404 if self.path == "/absent" else 200)
            if target:
                self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(CONTENT * (100 if self.path == "/large" else 1))

        def log_message(self, *_):
            pass

    def start(host):
        servers.append(server := http.server.HTTPServer((host, 0), Handler))
        server.paths, server.url = [], f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    servers = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def fetch(url, **settings):
    async def tokenize(data):
        return ImageTokens((1,))

    fetcher = image_fetcher.ImageFetcher(
        Config.from_settings(model_id="any", max_image_bytes=100, **settings), tokenize
    )
    prompt, [image] = asyncio.run(fetcher.read(f"a![]({url})b", "<image>"))
    assert prompt == "a<image>b"
    return image.data


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:127.0.0.1]"])
def test_a_private_address_is_not_reached_however_it_is_spelled(mock_at, host):
    server = mock_at("127.0.0.1")
    with pytest.raises(ValidationError, match="image 1 cannot be used"):
        fetch(f"http://{host}:{server.server_port}/")
    assert server.paths == []
    assert fetch(server.url, allow_private_image_urls=True) == CONTENT


def test_a_redirect_reaches_no_private_address_and_no_file(mock_at, monkeypatch, tmp_path):
    outside, inside = mock_at("127.0.0.1"), mock_at("127.0.0.2")
    monkeypatch.setattr(image_fetcher, "is_public", lambda host: host == "127.0.0.1")
    (tmp_path / "secret").write_bytes(CONTENT)
    assert fetch(f"{outside.url}/?{outside.url}/there") == CONTENT
    for target, cause in (inside.url, "is private"), ((tmp_path / "secret").as_uri(), "could not be fetched"):
        with pytest.raises(ValidationError, match=cause):
            fetch(f"{outside.url}/?{target}")
    assert inside.paths == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/large", "at most 100 bytes"), ("/absent", "HTTP 404"), ("/loop", "TooManyRedirects")],
)
def test_a_server_that_misbehaves_fails_the_image(mock_at, path, cause):
    with pytest.raises(ValidationError, match=cause):
        fetch(mock_at("127.0.0.1").url + path, allow_private_image_urls=True)


def test_addresses_are_judged_without_being_reached():
    private = "10.1.2.3 192.168.0.9 169.254.7.7 100.64.0.1 0.0.0.0 224.0.0.9 ::1 fe80::1%eth0 fd00::1"
    carried = "::ffff:10.1.2.3 64:ff9b::a01:203 2002:a01:203:: ::10.1.2.3"
    assert not any(map(image_fetcher.is_public, f"{private} {carried}".split()))
    assert all(map(image_fetcher.is_public, ["93.184.0.1", "2a00::1"]))


def test_a_file_is_read_only_within_the_operators_folder(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for path in (folder / "a b.png", tmp_path / "secret"):
        path.write_bytes(CONTENT)
    (folder / "link").symlink_to(tmp_path / "secret")
    assert fetch((folder / "a b.png").as_uri(), image_dir=str(folder)) == CONTENT
    for url in ((tmp_path / "secret").as_uri(), "file:../secret", "file:link", "file:", "file:%00"):
        with pytest.raises(ValidationError, match="not a file within --image-dir"):
            fetch(url, image_dir=str(folder))
    for url, cause in ((folder / "a b.png").as_uri(), "are off"), (tmp_path / "secret", "must start with"):
        with pytest.raises(ValidationError, match=cause):
            fetch(url)


def test_a_data_url_may_be_wrapped_or_unpadded_and_is_limited_too():
    assert fetch("DATA:image/png;BASE64,MDEyMzQ1\r\nNjc4OQ") == CONTENT
    for url, cause in ("data:image/png;base64," + "A" * 200, "100 bytes"), ("data:;base64,te.xt", "base64"):
        with pytest.raises(ValidationError, match=cause):
            fetch(url)
