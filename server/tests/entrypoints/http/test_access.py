"""A server with a key and a hosting platform's variables, used by real clients and a real browser."""

import json
import os
import shutil
from urllib.parse import urlsplit

import openai
import pytest
import text_generation
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError, UnknownError
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from in_process_server import serve
from references import SMOLLM
from schemas.replies import body
from server_client import SMALL_LIMITS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

KEY = "s3cret-Key"
SIGNED = {"Authorization": f"Bearer {KEY}"}
PROMPT = "Monday, Tuesday, Wednesday,"
HI = [{"role": "user", "content": "Hi"}]
HEALTH = "/v1/endpoints/12/deployedModels/34"


@pytest.fixture(scope="module")
def server():
    variables = {
        "API_KEY": KEY,
        "AIP_HEALTH_ROUTE": HEALTH,
        "AIP_PREDICT_ROUTE": f"{HEALTH}:predict",
        "COMPUTE_TYPE": "1-gaudi2 é\r\nx-evil: 1",
    }
    with serve(SMOLLM, *SMALL_LIMITS, "--max-best-of", "3", env=variables) as server:
        yield server
        assert KEY.lower() not in server.log().lower()


def test_openai_sends_the_key_and_understands_a_refusal(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        assert client.chat.completions.create(model="tgi", messages=HI, max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError, match="API key is wrong") as refusal:
            client.with_options(api_key=KEY.lower()).completions.create(model="tgi", prompt=PROMPT)
    assert refusal.value.code == "invalid_api_key"


def test_huggingface_hub_sends_the_key_and_understands_a_refusal(server):
    client = InferenceClient(server.url, token=KEY)
    assert client.text_generation(PROMPT, max_new_tokens=1, return_full_text=False) == " Thursday"
    stranger = InferenceClient(server.url, token="other")
    with pytest.raises(UnknownError, match="API key is wrong"):
        stranger.text_generation(PROMPT)
    with pytest.raises(HfHubHTTPError, match="API key is wrong"):
        stranger.chat_completion(HI)


def test_text_generation_sends_the_key_and_understands_a_refusal(server):
    client = text_generation.Client(server.url, headers=SIGNED, timeout=120)
    assert client.generate(PROMPT, max_new_tokens=1).generated_text == " Thursday"
    stranger = text_generation.Client(server.url)
    for call in lambda: list(stranger.generate_stream(PROMPT)), lambda: stranger.chat(HI):
        with pytest.raises(text_generation.errors.UnknownError, match="API key is missing"):
            call()


def test_vertex_ai_finds_its_routes(server):
    assert server.http.get(HEALTH).status_code == 200
    request = {"instances": [{"inputs": PROMPT, "parameters": {"max_new_tokens": 1, "do_sample": False}}]}
    reply = server.http.post(f"{HEALTH}:predict", json=request, headers=SIGNED)
    assert body(reply) == {"predictions": [" Thursday"]}


def test_settings_reach_the_info_and_the_headers_that_a_page_may_read(server):
    assert body(server.http.get("/info", headers=SIGNED))["max_best_of"] == 3
    request = {"inputs": PROMPT, "parameters": {"max_new_tokens": 1}}
    for route in "/generate", "/generate_stream":
        headers = server.http.post(route, json=request, headers=SIGNED | {"origin": "http://page"}).headers
        assert headers["x-compute-type"] == "1-gaudi2 %C3%A9%0D%0Ax-evil: 1"
        assert headers["access-control-allow-origin"] == "*"
        ours = {name for name in headers if name.startswith("x-")} - {"x-accel-buffering"}
        assert ours <= set(headers["access-control-expose-headers"].split(", "))


@pytest.fixture
def browser(tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    flags = ["headless", "window-size=1280,1800", f"user-data-dir={tmp_path}/profile", "no-first-run"]
    flags += [
        f"disable-{part}" for part in ("gpu", "quic", "background-networking", "component-update", "sync")
    ]
    if os.geteuid() == 0:  # as root it starts in no other way
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        chromium.implicitly_wait(60)
        yield chromium


@pytest.mark.release
def test_a_browser_sends_a_request_from_the_docs_and_calls_no_other_host(server, browser, tmp_path):
    def find(selector):
        return browser.find_element(By.CSS_SELECTOR, selector)

    # In place of typing the password, which the browser then remembers.
    browser.get(f"http://anyone:{KEY}@127.0.0.1:{server.port}/docs/start.js")
    browser.get(f"http://anyone:{KEY}@127.0.0.1:{server.port}/api-doc/openapi.json")
    browser.get_log("browser")
    browser.get(f"{server.url}/docs/")
    find("button.authorize").click()
    find(".auth-container input").send_keys(KEY)
    find(".auth-btn-wrapper .authorize").click()
    find(".auth-btn-wrapper .btn-done").click()
    find("[data-path='/generate'] a").click()
    WebDriverWait(browser, 60).until(lambda _: PROMPT in find("textarea").get_attribute("value"))
    find("button.execute").click()
    shown = json.loads(find(".live-responses-table .highlight-code pre").text)
    browser.save_screenshot(tmp_path / "docs.png")
    assert shown["generated_text"].startswith(" Thursday,")

    messages = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [message["params"] for message in messages if message["method"] == "Network.requestWillBeSent"]
    urls = [urlsplit(item["request"]["url"]) for item in sent if item["documentURL"].startswith(server.url)]
    assert {url.netloc for url in urls if url.scheme != "data"} == {f"127.0.0.1:{server.port}"}
    assert "/generate" in {url.path for url in urls}
    # A request that the page's policy blocked would show here.
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
