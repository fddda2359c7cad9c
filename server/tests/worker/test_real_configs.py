"""The configs of deployed models plan on their usual cards, and equal transformers when they are shrunk."""

import csv
import functools
import math
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import sweep
from gaudi import run_on_card
from small_models import greedy, open_engine, run, token_ids
from test_static_steps import trace_every_bucket
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.executor.engine_config import create_engine_config

MODELS = Path(__file__).parents[4] / "shared" / "models"
if not MODELS.is_dir() or transformers.__version__.startswith("4."):
    pytest.skip("needs the real configs, and transformers 5", allow_module_level=True)

pytestmark = pytest.mark.release

ROWS = list(csv.DictReader((MODELS / "cards.tsv").read_text().splitlines(), delimiter="\t"))
CARDS = {row["name"]: int(row["cards_of_96GiB"]) for row in ROWS if row["group"] == "architecture"}
QUANTIZED = {row["name"]: int(row["cards_of_96GiB"]) for row in ROWS if row["group"] == "quantized"}
ON_STAND_IN = {
    "dtype": "float32",
    "warmup": "full",
    "block_size": 16,
    "max_batch_size": 2,
    "minimal_buckets": True,
}


@functools.cache
def on_paper(name):
    config = Config.from_settings(
        model_id=str(MODELS / name), num_shard=(CARDS | QUANTIZED)[name], device_memory=96 * 2**30
    )
    return create_engine_config(config, plan_only=True, rank_info=RankInfo(ParallelLayout.of(config)))


def parameters(spec):
    return spec.linear_parameters + spec.other_parameters


@pytest.mark.parametrize("name", CARDS)
def test_it_plans_on_the_paged_runner_with_an_even_share_of_the_weights(name):
    engine_config = on_paper(name)
    assert engine_config.plan.model.runner == "paged"
    assert parameters(engine_config.plan.model) * CARDS[name] <= 1.1 * parameters(
        engine_config.structure.spec
    )


# The bytes that each format stores for a weight, with its scales and zero points.
STORED_BYTES = {"FP8": 1, "INT4": (4 + 20 / 128) / 8, "MXFP4": 17 / 32}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_one_plans_with_about_its_checkpoints_size(name):
    _, _, structure, device, plan = on_paper(name)
    whole, quantization = structure.spec, device.spec.quantization
    packed = sum(each.outputs * each.inputs for each in whole.linears if each.name in quantization.linears)
    plain = parameters(whole) - packed + (whole.vision.parameters if whole.vision else 0)
    assert packed > 0.8 * parameters(whole)
    stored = packed * STORED_BYTES[quantization.format] + 2 * plain
    held = sum(rank.memory.weights for rank in plan.ranks) if plan.ranks else plan.memory.weights
    assert held == pytest.approx(stored, rel=0.1)
    assert plan.limits.max_total_tokens >= 32768 or name != "DeepSeek-R1"


def needed_values(config, cards):
    """Returns a rank's share of transformers' own cache: the values for a token, and the recurrent ones."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, experts_implementation="batched_mm")
        cache = model(input_ids=torch.zeros((1, 1), dtype=torch.long), use_cache=True).past_key_values
    per_token = states = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            _, heads, _, width = layer.keys.shape
            latent = getattr(config, "kv_lora_rank", None) and config.kv_lora_rank + config.qk_rope_head_dim
            per_token += latent or 2 * math.ceil(heads / cards) * width
        kept = tree_leaves([getattr(layer, name, None) for name in ("conv_states", "recurrent_states")])
        states += sum(each.numel() for each in kept if each is not None) / cards
    return per_token, states


@pytest.mark.parametrize("name", CARDS)
def test_a_rank_caches_its_share_or_one_whole_head(name):
    model, config = on_paper(name).plan.model, transformers.AutoConfig.from_pretrained(MODELS / name)
    wanted = needed_values(config.get_text_config(), CARDS[name])
    assert (model.cached_values_per_token, model.state_bytes / 4) == pytest.approx(wanted, rel=0.1)


@pytest.mark.parametrize("name", CARDS)
def test_shrunk_it_equals_transformers_on_one_rank_and_on_two(tmp_path, name):
    config = transformers.AutoConfig.from_pretrained(MODELS / name)
    assert sweep.check(config, tmp_path) == sweep.Outcome("paged", detail="")


@pytest.mark.parametrize("name", [row["name"] for row in ROWS if row["name"] not in CARDS])
def test_shrunk_any_other_equals_transformers_or_is_refused(tmp_path, name):
    outcome = sweep.check(lambda: transformers.AutoConfig.from_pretrained(MODELS / name), tmp_path)
    if outcome.verdict == "not run":
        pytest.skip(outcome.detail)


def serve_on_the_stand_in(folder, execution):
    engine = open_engine(folder, None, device="hpu", execution=execution, **ON_STAND_IN)
    while not engine.warmup.done:
        engine.warmup.warm_next()
    answers, status = list(map(token_ids, run(engine, *stand_in_requests()))), engine.status()
    return answers, status.serving_compilations, status.cpu_fallbacks


def stand_in_requests():
    return [greedy(number, length, 4) for number, length in enumerate([1, 5, 17, 70])]


@pytest.mark.parametrize("execution", ["graphs", "compile"])
@pytest.mark.parametrize("name", CARDS)
def test_shrunk_it_serves_on_the_stand_in_without_compiling(tmp_path, name, execution):
    stock = sweep.save_shrunk(transformers.AutoConfig.from_pretrained(MODELS / name), tmp_path)
    variables = {"PT_HPU_LAZY_MODE": f"{execution == 'graphs':d}"}
    answers, *counts = run_on_card(serve_on_the_stand_in, str(tmp_path), execution, variables=variables)
    assert counts == [0, 0]
    for request, answer in zip(stand_in_requests(), answers, strict=True):
        logits = stock(input_ids=torch.tensor([[*request.prompt_ids, *answer[:-1]]])).logits
        assert answer == logits[0, -len(answer) :].argmax(-1).tolist()


def test_shrunk_they_all_use_only_operators_that_the_card_has(tmp_path):
    for name in CARDS:
        sweep.save_shrunk(transformers.AutoConfig.from_pretrained(MODELS / name), tmp_path / name)
    cases = [(str(tmp_path / name), {"minimal_buckets": True}) for name in CARDS]
    found = run_on_card(trace_every_bucket, cases, variables={"PT_HPU_LAZY_MODE": "0"})
    assert (found["differing"], found["objections"]) == ([], [])
    assert found["buckets"] >= 2 * len(cases)
