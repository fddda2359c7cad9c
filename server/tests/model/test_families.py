"""Compares each family in the docs' table with transformers."""

import json
from pathlib import Path

import pytest
import transformers

import families
import sweep
from references import Reference
from small_models import (
    check_batch_matches_transformers,
    greedy,
    open_engine,
    run,
    save_family,
    save_model,
    token_ids,
)
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.errors import StartupError

pytestmark = pytest.mark.parity

# Every family runs with flat attention by default. These, one of each design, also run on the CPU's kernels
# and graph replay, and the others do so with --release.
QUICK_ON_CPU_KERNELS = (
    "Llama 3",
    "Gemma 2",
    "Phi-3",
    "GPT-2",
    "Falcon",
    "Mixtral",
    "DeepSeek 3",
    "Falcon RW",
)
ON_FALLBACK = families.BY_NAME["Bloom" if transformers.__version__.startswith("4.") else "Falcon RW"]


def family_cases():
    for family in families.FAMILIES:
        yield pytest.param(family, {"disable_custom_kernels": True}, id=f"{family.name}-flat")
        marks = () if family.name in QUICK_ON_CPU_KERNELS else pytest.mark.release
        yield pytest.param(family, {"execution": None}, id=f"{family.name}-best", marks=marks)


@pytest.mark.parametrize(("family", "settings"), list(family_cases()))
def test_a_batch_equals_transformers_with_two_steps_in_flight(tmp_path, family, settings, caplog):
    folder = save_family(tmp_path, family)
    engine = open_engine(folder, 2, **settings, max_batch_total_tokens=208)
    assert engine.plan.model.runner == family.runner
    check_batch_matches_transformers(engine, folder)
    assert engine.status().preemptions > 0 or family.runner == "dense"
    assert "cannot be recorded" not in caplog.text


@pytest.mark.release
def test_gpt2_on_its_real_weights():
    check_batch_matches_transformers(
        open_engine("openai-community/gpt2", execution=None), "openai-community/gpt2"
    )


def test_the_docs_list_these_families():
    assert families.table() in (Path(__file__).parents[3] / "docs" / "models.md").read_text()


def test_the_fallback_runner_resumes_preempted_requests(tmp_path):
    folder = save_family(tmp_path, ON_FALLBACK)
    engine = open_engine(folder, 2, max_batch_total_tokens=144)
    requests = [greedy(n, 5 + n, 60) for n in range(4)]
    answers, stock = map(token_ids, run(engine, *requests)), Reference(folder)
    for request, answer in zip(requests, answers, strict=True):
        assert answer == stock.greedy_choices(request.prompt_ids, answer)
    assert engine.status().preemptions > 0


def test_a_request_joins_a_running_fallback_batch_and_hits_the_prefix_cache(tmp_path):
    folder = save_family(tmp_path, ON_FALLBACK, max_position_embeddings=128)
    engine, first = open_engine(folder, warmup="early"), greedy(0, 100, 28)
    # Only the largest buckets are warm, so their padding must stop at the model's last position.
    while not engine.warmup.ready:
        engine.warmup.warm_next()
    assert engine.plan.model.runner_reason.startswith("the fallback, as it")
    engine.add(first)
    early = [output for _ in range(12) for output in engine.step().outputs]
    while not engine.warmup.done:
        engine.warmup.warm_next()
    second = greedy(1, 0, 9, prompt_ids=(*first.prompt_ids[:50], 7, 8))
    engine.add(second)
    updates = [engine.step() for _ in range(40)]
    assert max(update.step.requests for update in updates if update.step) == 2
    assert engine.status().prefix_hit_tokens == 48
    outputs, stock = early + [output for update in updates for output in update.outputs], Reference(folder)
    for request in (first, second):
        answer = token_ids(output for output in outputs if output.request_id == request.id)
        assert answer == stock.greedy(request.prompt_ids, request.max_new_tokens, eos_token_id=None)


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("jetmoe", {"kv_channels": 16}, "jetmoe model cannot be served"),
        ("rwkv", {}, "rwkv model cannot be served"),
    ],
)
def test_a_model_that_neither_runner_serves_is_refused_from_its_config(tmp_path, family, overrides, cause):
    save_model(tmp_path, family, **overrides)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=cause):
        create_engine_config(Config.from_settings(model_id=str(tmp_path)))


def test_sparse_attention_is_served_up_to_its_budget_and_no_further(tmp_path):
    folder = save_family(tmp_path, families.BY_NAME["DeepSeek 3.2"], index_topk=48)
    engine, request = open_engine(folder, max_total_tokens=None), greedy(0, 40, 8, score_prompt=True)
    assert engine.plan.limits.max_total_tokens == 48
    sweep.compare(Reference(folder).model, request, *run(engine, request))
    with pytest.raises(StartupError, match=r"at most 48 tokens.*sparse attention"):
        open_engine(folder, max_total_tokens=49)


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ({"speculate": 2}, "--speculate"),
        ({"kv_cache_dtype": "int8"}, "--kv-cache-dtype int8"),
        ({"execution": "graphs"}, "--execution graphs"),
    ],
)
def test_features_that_the_fallback_runner_lacks_are_refused_by_name(tmp_path, setting, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_neo"}))
    with pytest.raises(StartupError, match=f"{name} cannot be honoured"):
        create_engine_config(Config.from_settings(model_id=str(tmp_path), **setting))


@pytest.mark.parity
def test_falcon_with_alibi_equals_its_default_attention_or_is_refused(tmp_path):
    folder = save_model(tmp_path, "falcon", **families.BY_NAME["Falcon RW"].config)
    request = greedy(0, 40, 1, score_prompt=True)
    eager, default = (
        Reference(folder, attn_implementation=each).logprobs(request.prompt_ids) for each in ("eager", "sdpa")
    )
    if eager != pytest.approx(default, abs=1e-3):
        with pytest.raises(StartupError, match="adds ALiBi twice"):
            open_engine(folder)
    else:
        scores = run(open_engine(folder), request)[0][0].prompt_scores
        assert [each.logprob for each in scores] == pytest.approx(default, abs=1e-3)
