"""The key, CORS and the table of routes, on the real application while its engine is yet to start."""

import asyncio
import re

import httpx
import pytest
from openapi_spec_validator import validate

from tgi_server.config.config import Config
from tgi_server.entrypoints.http.app import create_app
from tgi_server.entrypoints.http.service import Service
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.heartbeat import Heartbeat

KEY = "s3cret-Key"
SIGNED = {"authorization": f"Bearer {KEY}"}
APP = "https://app.example.com"
MODEL = "/v2/models/{model_name}/versions/{model_version}"
PROBES = {"/", "/health", "/ping", "/ready", "/live", "/v2/health/live", "/v2/health/ready", f"{MODEL}/ready"}


@pytest.fixture
def starting():
    """Makes an application from settings, and gives the function that calls it."""
    loop = asyncio.new_event_loop()

    async def build(peer, settings):
        service = Service(AsyncLLM(Config.from_settings(model_id="org/model", **settings), [Heartbeat()]))
        transport = httpx.ASGITransport(create_app(service), raise_app_exceptions=False, client=(peer, 1))
        return httpx.AsyncClient(transport=transport, base_url="http://localhost:8080")

    def make(peer="127.0.0.1", **settings):
        client = loop.run_until_complete(build(peer, settings))
        return lambda *target, **options: loop.run_until_complete(client.request(*target, **options))

    yield make
    loop.close()


def operations(call):
    for path, methods in call("GET", "/api-doc/openapi.json", headers=SIGNED).json()["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), path, operation


def test_the_key_guards_all_but_the_probes_and_the_metrics(starting):
    call = starting(api_key=(KEY,), aip_predict_route="/predict", aip_health_route="/up")
    unguarded = set()
    for method, path, operation in operations(call):
        url = re.sub(r"\{\w+\}", "x", path)
        response = call(method, url)
        assert (response.status_code == 401) == (operation.get("security") == [{"key": []}])
        if response.status_code == 401:
            assert response.headers["www-authenticate"] == "Bearer"
            if path.startswith("/v1/messages"):
                assert response.json()["error"]["type"] == "authentication_error"
            else:
                assert response.json()["error_type"] == "unauthorized"
            assert call(method, url, headers=SIGNED).status_code != 401
        else:
            unguarded.add((method, path))
    assert unguarded == {("GET", path) for path in PROBES | {"/metrics", "/up"}}


@pytest.mark.parametrize(
    ("headers", "passes"),
    [
        ({"x-api-key": KEY}, True),
        ({"x-api-key": KEY, "authorization": "Bearer other"}, True),
        ({"x-api-key": "other"} | SIGNED, True),
        ({"x-api-key": KEY[:-1]}, False),
        ({"x-api-key": ""}, False),
        ({"x-api-key": "é".encode(), "authorization": "Bearer other"}, False),
    ],
)
def test_the_key_may_come_in_anthropics_header(starting, headers, passes):
    call = starting(api_key=(KEY,))
    for method, path in ("POST", "/v1/messages"), ("GET", "/v1/models"):
        assert (call(method, path, headers=headers).status_code != 401) == passes


def management_routes(call):
    stored = re.compile("/v1/(files|fine_tuning|.*_lora_adapter)")
    found = [
        (method, path.replace("{id}", "x")) for method, path, _ in operations(call) if stored.match(path)
    ]
    assert len(found) >= 13
    return found


@pytest.mark.parametrize(
    ("peer", "headers", "cause"),
    [
        ("192.0.2.7", {}, "loopback"),
        ("::ffff:192.0.2.7", {}, "loopback"),
        ("2001:db8::1", {}, "loopback"),
        ("192.0.2.7", {"x-forwarded-for": "127.0.0.1"}, "loopback"),
        ("127.0.0.1", {"x-forwarded-for": "192.0.2.7"}, "proxy"),
        ("127.0.0.1", {"Forwarded": "for=192.0.2.7"}, "proxy"),
        ("127.0.0.1", {"x-real-ip": "192.0.2.7"}, "proxy"),
        ("127.0.0.1", {"host": "site.example:8080", "origin": "http://site.example:8080"}, "Host"),
        ("127.0.0.1", {"host": "127.0.0.1.site.example"}, "Host"),
        ("127.0.0.1", {"host": "[::1"}, "Host"),
        ("127.0.0.1", {"origin": APP}, "origin"),
        ("127.0.0.1", {"origin": "http://localhost:5173"}, "origin"),
        ("127.0.0.1", {"origin": "null"}, "origin"),
        ("127.0.0.1", {"sec-fetch-site": "cross-site"}, "origin"),
    ],
)
def test_without_a_key_only_local_clients_manage_files_jobs_and_adapters(
    starting, tmp_path, peer, headers, cause
):
    call = starting(peer, adapter_dir=str(tmp_path), fine_tuning=True)
    for method, path in management_routes(call):
        response = call(method, path, headers=headers)
        assert response.status_code == 403
        assert cause in response.text
        assert "--api-key" in response.text
    assert call("POST", "/generate", json={"inputs": "Hi"}, headers=headers).status_code == 503


@pytest.mark.parametrize(
    ("peer", "headers", "settings"),
    [
        ("127.0.0.1", {}, {}),
        ("::1", {"host": "[::1]:8080"}, {}),
        ("::ffff:127.0.0.1", {"host": "0.0.0.0:8080"}, {}),
        ("127.0.0.1", {"host": "Node-1:8080"}, {"hostname": "node-1"}),
        ("127.0.0.1", {"origin": "http://localhost:8080", "sec-fetch-site": "same-origin"}, {}),
        ("127.0.0.1", {"origin": APP, "sec-fetch-site": "cross-site"}, {"cors_allow_origin": (APP,)}),
        ("192.0.2.7", SIGNED | {"host": "site.example", "origin": APP, "via": "1.1 a"}, {"api_key": (KEY,)}),
    ],
)
def test_local_clients_and_holders_of_a_key_manage_files(starting, tmp_path, peer, headers, settings):
    call = starting(peer, adapter_dir=str(tmp_path), fine_tuning=True, **settings)
    form = {"data": {"purpose": "fine-tune"}, "files": {"file": b"{}"}}
    file_id = call("POST", "/v1/files", headers=headers, **form).json()["id"]
    assert call("GET", f"/v1/files/{file_id}/content", headers=headers).content == b"{}"


def test_a_browser_gives_the_key_as_a_password_which_opens_only_the_docs(starting):
    call = starting(api_key=(KEY,))
    assets = re.findall(r'(?:src|href)="(.*?)"', call("GET", "/docs", headers=SIGNED).text)
    assert len(assets) == 4
    for path in ("docs", "api-doc/openapi.json", *assets):
        assert call("GET", f"/{path}").headers["www-authenticate"].startswith("Basic ")
        statuses = [call("GET", f"/{path}", auth=("anyone", key)).status_code for key in (KEY, KEY[:-1])]
        assert statuses == [200, 401]
    assert call("GET", "/docs", headers={"authorization": "Basic ="}).status_code == 401
    assert call("POST", "/generate", auth=("anyone", KEY)).status_code == 401


@pytest.mark.parametrize(
    ("key", "header", "status"),
    [
        (KEY, f"Bearer {KEY}", 200),
        (KEY, f"bEARER  {KEY}", 200),
        (KEY, f"Bearer {KEY.lower()}", 401),
        (KEY, f"Bearer {KEY}x", 401),
        (KEY, f"Bearer {KEY[:-1]}", 401),
        (KEY, f"Basic {KEY}", 401),
        (KEY, KEY, 401),
        (KEY, "Bearer", 401),
        (KEY, "Bearer é", 401),
        (None, "Bearer anything", 200),
    ],
)
def test_only_the_exact_key_passes(starting, key, header, status):
    response = starting(api_key=(key,) if key else ())(
        "POST", "/tokenize", headers={"authorization": header.encode()}
    )
    assert (response.status_code == 401) == (status == 401)
    assert KEY.lower()[:-1] not in response.text.lower()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"aip_predict_route": "predict"}, "AIP_PREDICT_ROUTE"),
        ({"aip_health_route": "/{any}"}, "AIP_HEALTH_ROUTE"),
    ],
)
def test_a_setting_that_could_never_match_is_refused(starting, settings, name):
    with pytest.raises(ConfigError, match=name):
        starting(**settings)


@pytest.mark.parametrize(
    ("allowed", "answer"),
    [
        ((), "*"),
        (("http://localhost:5173", APP), APP),
        ((f"{APP}:8443", "http://app.example.com"), None),
    ],
)
def test_origins_decide_preflights_and_replies(starting, allowed, answer):
    call = starting(api_key=(KEY,), cors_allow_origin=allowed)
    wanted = "anthropic-version,authorization,content-type,x-api-key,x-stainless-os"
    asking = {"access-control-request-method": "POST", "access-control-request-headers": wanted}
    preflight = call("OPTIONS", "/generate", headers={"origin": APP} | asking)
    assert preflight.status_code == (200 if answer else 400)
    assert preflight.headers["access-control-allow-headers"] == wanted
    replies = [
        call(method, path, headers={"origin": APP})
        for method, path in (("GET", "/live"), ("POST", "/generate"), ("GET", "/nowhere"), ("GET", "/ready"))
    ]
    assert [reply.status_code for reply in replies] == [200, 401, 404, 503]
    assert {reply.headers.get("access-control-allow-origin") for reply in (preflight, *replies)} == {answer}


def test_a_page_can_read_even_a_crash(starting, monkeypatch):
    monkeypatch.setattr(Service, "ready_model", lambda _: 1 / 0)
    response = starting()("GET", "/info", headers={"origin": APP})
    assert (response.status_code, response.json()["error_type"]) == (500, "internal")
    assert response.headers["access-control-allow-origin"] == "*"


def test_readiness_is_truthful_on_every_probe(starting):
    call = starting()
    alive = {path for path in PROBES if call("GET", re.sub(r"\{\w+\}", "x", path)).status_code != 503}
    assert alive == {"/live", "/v2/health/live"}
    assert "\ntgi_ready 0.0\n" in call("GET", "/metrics").text


def test_vertex_routes_may_lie_under_v1_and_keep_tgis_errors(starting):
    health = "/v1/models/mine/versions/1"
    call = starting(api_key=(KEY,), aip_health_route=health, aip_predict_route=f"{health}:predict")
    assert call("GET", health).json()["error"].startswith("Not ready")
    response = call("POST", f"{health}:predict", json={}, headers={"authorization": f"Bearer {KEY}"})
    assert "`instances`" in response.json()["error"]
    assert call("GET", "/v1/nowhere").json()["error"]["http_status_code"] == 404


def test_vertex_variables_leave_an_existing_route_as_it_is(starting):
    call = starting(api_key=(KEY,), aip_predict_route="/invocations", aip_health_route="/v1/models")
    response = call("POST", "/invocations", json={}, headers={"authorization": f"Bearer {KEY}"})
    assert "`inputs`, `messages`, `prompt`" in response.json()["error"]
    assert call("GET", "/v1/models", headers=SIGNED).json()["error"]["http_status_code"] == 503


def test_the_document_is_valid_openapi(starting):
    document = starting()("GET", "/api-doc/openapi.json")
    validate(document.json())
    referred = set(re.findall(r'"#/components/schemas/(.*?)"', document.text))
    assert referred == set(document.json()["components"]["schemas"])


@pytest.mark.parametrize("name", ["LICENSE", "..%2f__init__.py", "index.html"])
def test_the_page_serves_only_its_own_files(starting, name):
    assert starting()("GET", f"/docs/{name}").status_code == 404
