"""LoRA adapters over HTTP, against PEFT: on a tiny model, and with --release on a real one."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import openai
import pytest
from huggingface_hub import InferenceClient

import gaudi
from harness import SMALL_LIMITS, SMOLLM, launch, launch_in_process, local_only, reference
from in_process_server import serve
from loopback_hub import loopback_hub
from peft_reference import adapted, save_adapter
from small_models import save_model

pytestmark = local_only

PROMPT = "The port town woke slowly. Fishermen mended nets on the quay, a baker carried 48 loaves uphill, and"
OPTIONS = {
    "a": {"target_modules": ["q_proj", "v_proj"], "r": 8},
    "b": {"rank_pattern": {"up_proj": 2}, "size": 0.02},
    "c": {"use_rslora": True, "target_modules": ["o_proj", "down_proj", "lm_head"], "size": 0.01},
}


@pytest.fixture(scope="module", params=["tiny", pytest.param(SMOLLM, marks=pytest.mark.release)])
def model(request, tmp_path_factory):
    if request.param == SMOLLM:
        return SMOLLM
    folder = save_model(tmp_path_factory.mktemp("llama"), vocab_size=50257)
    Path(folder, "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("adapters")
    for name, options in OPTIONS.items():
        save_adapter(model, root / name, **options | ({} if model == SMOLLM else {"size": 0.2}))
    return root


@pytest.fixture(scope="module")
def stocks(model, folder):
    return {name: adapted(model, folder / name) for name in OPTIONS} | {None: reference(model)}


@pytest.fixture(scope="module")
def server(model, folder):
    flags = "--adapter-dir", str(folder), "--max-loras", "3"
    variables = {"LORA_ADAPTERS": f" a = {folder}/a , b={folder}/b"}
    start = launch if model == SMOLLM else launch_in_process
    with start(model, *SMALL_LIMITS, *flags, env=variables) as server:
        yield server
        assert server.metric("tgi_compilations_total", phase="serving") == 0
        assert "Traceback" not in server.log()


def load(server, name, path):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})


def ask(server, name):
    return server.token_ids(PROMPT, adapter_id=name, max_new_tokens=12, ignore_eos=True)


def is_greedy(stock, ids):
    return ids == stock.greedy_choices(stock.tokenizer.encode(PROMPT), ids)


def assert_mixed_batch(server, stocks):
    with ThreadPoolExecutor(len(stocks)) as pool:
        answers = dict(zip(stocks, pool.map(lambda name: ask(server, name), stocks), strict=True))
    assert [name for name, ids in answers.items() if not is_greedy(stocks[name], ids)] == []
    assert len(set(map(tuple, answers.values()))) > 2


def test_a_mixed_batch_is_pefts_also_with_more_adapters_than_slots(server, model, folder, stocks):
    assert load(server, "c", "c").json()["id"] == "c"
    assert_mixed_batch(server, stocks)
    save_adapter(model, folder / "d", seed=1, **OPTIONS["a"])
    assert load(server, "d", folder / "d").status_code == 200
    assert_mixed_batch(server, stocks | {"d": adapted(model, folder / "d")})


@pytest.mark.release
@pytest.mark.parametrize("model", [SMOLLM], indirect=True)
def test_a_stream_keeps_its_version_through_a_replacement_an_unload_and_a_restart(server, folder, stocks):
    shutil.copytree(folder / "c", folder / "changing")
    load(server, "x", "changing")
    events = server.stream(PROMPT, adapter_id="x", max_new_tokens=150, ignore_eos=True)
    first = list(islice(events, 2))
    shutil.copytree(folder / "a", folder / "changing", dirs_exist_ok=True)
    load(server, "x", "changing")
    assert is_greedy(stocks["a"], ask(server, "x"))  # the same prompt, whose blocks are in the cache
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "x"}).status_code == 200
    shutil.rmtree(folder / "changing")
    assert server.metric("tgi_batch_current_size") == 1
    server.engine().kill()
    assert is_greedy(stocks["c"], [event["token"]["id"] for event in (*first, *events)])
    assert (
        server.http.post("/generate", json={"inputs": "a", "parameters": {"adapter_id": "x"}}).status_code
        == 422
    )


def test_the_clients_choose_by_model_and_an_unknown_one_is_an_error(server, model):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        assert [each.id for each in client.models.list()][:3] == [model, "a", "b"]
        reply = client.completions.create(model="a", prompt=PROMPT, max_tokens=12, temperature=0)
        with pytest.raises(openai.NotFoundError, match="an adapter that /v1/models lists"):
            client.completions.create(model="no-such-adapter", prompt=PROMPT)
    hub = InferenceClient(server.url)
    text = hub.text_generation(PROMPT, adapter_id="a", max_new_tokens=12, return_full_text=False)
    assert reply.model == "a"
    assert reply.choices[0].text == text
    assert hub.chat_completion([{"role": "user", "content": "Hi"}], max_tokens=1).model == model


def test_loading_reaches_only_the_folder_and_a_failure_keeps_the_old_one(
    server, model, folder, stocks, tmp_path
):
    shutil.copytree(folder / "b", tmp_path / "outside")
    (folder / "link").symlink_to(tmp_path / "outside")
    for path in (tmp_path / "outside", f"../{tmp_path.name}/outside", "link", tmp_path / "absent"):
        assert "outside --adapter-dir" in load(server, "a", path).text
    config = json.loads((folder / "b/adapter_config.json").read_text())
    (shutil.copytree(folder / "b", folder / "dora") / "adapter_config.json").write_text(
        json.dumps(config | {"use_dora": True})
    )
    assert [load(server, "a", path).status_code for path in ("dora", "acme/on-the-hub", "a\0")] == [422] * 3
    assert load(server, model, "a").status_code == 422
    assert is_greedy(stocks["a"], ask(server, "a"))


def test_it_is_all_off_until_the_operator_turns_it_on(server):
    with serve(SMOLLM, *SMALL_LIMITS) as without_folder:
        reply = load(without_folder, "a", "a")
    assert reply.status_code == 403
    assert "--adapter-dir" in reply.text
    for route in ("/v1/files", "/v1/fine_tuning/jobs"):
        assert [server.http.request(method, route).status_code for method in ("GET", "POST")] == [403, 403]


@pytest.mark.release
@pytest.mark.parametrize(
    ("flags", "cards"),
    [
        (("--num-shard", "2", "--pipeline-parallel-size", "2"), 0),
        (("--data-parallel-size", "2", "--prefill-replicas", "1"), 0),
        (("--num-shard", "2", "--execution", "graphs"), 2),
        (("--execution", "compile"), 1),
    ],
    ids=str,
)
def test_from_the_hub_and_live_on_several_ranks_and_on_the_stand_in_for_gaudi(tmp_path, flags, cards):
    model = save_model(tmp_path / "model", vocab_size=50257)
    for name, options in OPTIONS.items():
        save_adapter(model, tmp_path / name, **options | {"size": 0.2})
    files = {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()}
    with loopback_hub("acme/a", "a" * 40, files) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        variables |= gaudi.environment(count=cards) if cards else {}
        settings = "--lora-adapters", "acme/a@v2", "--adapter-dir", str(tmp_path), "--max-loras", "2"
        with launch(model, *SMALL_LIMITS, *flags, *settings, env=variables) as server:
            assert [load(server, name, name).status_code for name in "bc"] == [200, 200]
            stocks = {name: adapted(model, tmp_path / name[-1]) for name in ("acme/a", "b", "c")}
            assert_mixed_batch(server, stocks | {None: reference(model)})
            assert server.metric("tgi_compilations_total", phase="serving") == 0
            assert server.metric("tgi_cpu_fallbacks_total") == 0
        assert any("/v2" in path for path, _ in hub.requests)
