"""Real servers on the stand-in for a Gaudi card."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import gaudi
from families import VISION_FAMILIES
from harness import GPT2, SMOLLM, launch, reference, run_command
from small_models import save_model
from vision_models import data_url, picture, save_vision_model

pytestmark = pytest.mark.servers

LIMITS = (
    *("--dtype", "float32", "--block-size", "16", "--max-total-tokens", "64", "--warmup", "full"),
    *("--max-batch-prefill-tokens", "32", "--max-batch-total-tokens", "112", "--max-batch-size", "3"),
)
BUCKETS = {"BATCH_BUCKET_SIZE": "4", "PREFILL_BATCH_BUCKET_SIZE": "4", "PAD_SEQUENCE_TO_MULTIPLE_OF": "32"}
MODES = {
    "compile": {},
    "graphs": {"ENABLE_HPU_GRAPH": "true", "FLASH_ATTENTION_RECOMPUTE": "false", "SPECULATE": "1"},
    "limited graphs": {"ENABLE_HPU_GRAPH": "true", "LIMIT_HPU_GRAPH": "true", "USE_FLASH_ATTENTION": "false"},
    "lazy": {"PT_HPU_LAZY_MODE": "1", "ENABLE_HPU_GRAPH": "false"},
}


@pytest.fixture(scope="module")
def small_llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), vocab_size=50257)


def on_card(model_id, cache, *flags, card=None, **variables):
    env = gaudi.environment(**card or {}) | BUCKETS | variables
    return launch(model_id, *LIMITS, "--compile-cache", str(cache), *flags, env=env)


def check_answers(server, model_id):
    """Checks a batch that is chunked, shares a prefix, runs out of blocks and uses the whole sampler."""
    stock = reference(model_id)
    prompts = [
        stock.prompt_ids(length, skip) for length, skip in ((5, 3), (33, 0), (20, 50), (40, 0), (1, 9))
    ]
    sampled = {"temperature": 0.8, "top_p": 0.9, "typical_p": 0.9, "frequency_penalty": 1, "top_n_tokens": 3}

    def ask(job):
        ids, parameters = job
        return server.token_ids(stock.tokenizer.decode(ids), max_new_tokens=20, ignore_eos=True, **parameters)

    jobs = [*((ids, {}) for ids in prompts), (prompts[0], sampled | {"seed": 1}), (prompts[0], {"top_k": 1})]
    with ThreadPoolExecutor(len(jobs)) as pool:
        *answers, drawn, top_one = pool.map(ask, jobs)
    assert answers == [stock.greedy_choices(*pair) for pair in zip(prompts, answers, strict=True)]
    assert top_one == answers[0] != drawn == ask(jobs[-2])
    assert ask(jobs[3]) == answers[3]
    scored = server.generate(stock.tokenizer.decode(prompts[3]), max_new_tokens=1, decoder_input_details=True)
    logprobs = [token["logprob"] for token in scored["prefill"][1:]]
    assert logprobs == pytest.approx(stock.logprobs(prompts[3]), abs=1e-3)

    processed = {"watermark": True, "grammar": {"type": "regex", "value": "[0-9]{4}"}}
    assert re.fullmatch("[0-9]{4}", stock.tokenizer.decode(server.token_ids("Year", **processed)[:-1]))
    comma = {"prompt": "A", "max_tokens": 9, "logit_bias": {stock.tokenizer.encode(",")[0]: 100}}
    assert server.http.post("/v1/completions", json=comma).json()["choices"][0]["text"] == "," * 9

    assert server.metric("tgi_prefix_cache_hit_tokens_total") > 0
    assert server.metric("tgi_compilations_total", phase="warmup") > 0
    assert server.metric("tgi_compilations_total", phase="serving") == 0
    assert server.metric("tgi_cpu_fallbacks_total") == 0


@pytest.mark.parametrize(
    ("model_id", "mode"),
    [
        (None, "compile"),
        pytest.param(None, "graphs", marks=pytest.mark.release),
        pytest.param(GPT2, "limited graphs", marks=pytest.mark.release),
        pytest.param(None, "lazy", marks=pytest.mark.release),
        pytest.param(GPT2, "compile", marks=pytest.mark.release),
        pytest.param(SMOLLM, "compile", marks=pytest.mark.release),
        pytest.param(SMOLLM, "graphs", marks=pytest.mark.release),
    ],
)
def test_it_gives_transformers_tokens_and_compiles_nothing_while_serving(
    tmp_path, small_llama, model_id, mode
):
    with on_card(model_id or small_llama, tmp_path, **MODES[mode]) as server:
        assert "Device: hpu (a Gaudi card is present)" in server.log()
        assert f"Execution: {'compile' if mode == 'compile' else 'graphs'} (" in server.log()
        check_answers(server, model_id or small_llama)
        assert (server.metric("tgi_accepted_draft_tokens_total") > 0) == ("SPECULATE" in MODES[mode])


def test_images_of_new_sizes_compile_nothing_while_serving(tmp_path):
    [family] = (each for each in VISION_FAMILIES if each.model_type == "llava_next")
    model = save_vision_model(tmp_path / "model", family)
    with on_card(model, tmp_path / "cache", "--max-total-tokens", "112", "--execution", "graphs") as server:
        for size in ((60, 25), (20, 40)):
            server.generate(f"![]({data_url(picture(*size))})Monday,", max_new_tokens=2)
        assert server.metric("tgi_compilations_total", phase="serving") == 0


@pytest.mark.release
def test_recipes_survive_a_restart_and_the_profiler_records_the_steps_asked_for(tmp_path, small_llama):
    profile = {"PROF_WAITSTEP": "1", "PROF_STEP": "2", "PROF_PATH": str(tmp_path / "profile")}
    compilations = []
    for variables in ({}, profile):
        with on_card(small_llama, tmp_path / "cache", "--execution", "eager", **variables) as server:
            compilations.append(server.metric("tgi_compilations_total", phase="warmup"))
            server.generate("Monday,", max_new_tokens=8, ignore_eos=True)
    assert compilations[0] > compilations[1] == 0
    [recipes] = (tmp_path / "cache" / "recipes").iterdir()
    assert recipes.name.startswith("1.24.1-torch")
    [trace] = (tmp_path / "profile").iterdir()
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert sum(name.startswith("decode 3") for name in names) == 2


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        ({"count": 0}, "a container needs --runtime=habana"),
        pytest.param(
            {"import_error": "libSynapse.so is missing"},
            "libSynapse.so is missing",
            marks=pytest.mark.release,
        ),
        pytest.param(
            {"init_error": "device is busy"}, "no other process holds it", marks=pytest.mark.release
        ),
    ],
)
def test_an_unusable_card_is_fatal_when_it_was_asked_for(small_llama, card, cause):
    flags = ("plan", "--model-id", small_llama)
    result = run_command("text-generation-server", *flags, env=gaudi.environment(**card) | {"DEVICE": "hpu"})
    assert result.returncode == 2
    assert cause in result.stderr.splitlines()[-1]


@pytest.mark.release
def test_left_to_choose_without_a_card_it_says_why_it_takes_the_cpu(small_llama):
    env = gaudi.environment(count=0) | {"ENABLE_HPU_GRAPH": "true"}
    result = run_command("text-generation-server", "plan", "--json", "--model-id", small_llama, env=env)
    assert json.loads(result.stdout)["device"] == "cpu"
    assert "No Gaudi card can be used: none is visible" in result.stderr
    assert "ENABLE_HPU_GRAPH has no effect" in result.stderr
