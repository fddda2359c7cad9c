"""The answers that `plan` gives first: the requests that run at once, and the estimated speeds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sample_facts import FLAT, GIB, LLAMA_7B, configs
from small_models import greedy, open_engine, save_model
from tgi_server.config.config import Config
from tgi_server.planner.planner import make_plan
from tgi_server.planner.report import as_json, describe
from tgi_server.planner.specs import LinearSpec
from tgi_server.platforms.hpu.spec import GAUDI_2, GAUDI_3

# All of Llama 2 7B's linear layers, as one.
MODEL = replace(
    LLAMA_7B,
    linears=(
        LinearSpec(name="all", outputs=LLAMA_7B.linear_parameters // 2**16, inputs=2**16, in_layer=True),
    ),
)


def plan_for(model=MODEL, rates=GAUDI_2):
    config = Config.from_settings(model_id="m", max_batch_size=16)
    return make_plan(config, model, replace(FLAT, rates=rates, execution="compile"))


def decode_rows(engine, count):
    """Runs requests to the full length, and returns the numbers of them that decode steps had."""
    for number in range(count):
        engine.add(greedy(number, 4, engine.plan.limits.max_total_tokens - 4))
    rows = set()
    while engine.has_work:
        if (step := engine.step().step).kind == "decode":
            rows.add(step.requests)
    return rows


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 9})])
def test_the_full_length_requests_decode_together_and_one_more_does_not(tmp_path, family, changes):
    folder = save_model(tmp_path, family, num_hidden_layers=1, **changes)
    engine = open_engine(folder, max_total_tokens=48, max_batch_total_tokens=128, prefix_caching=False)
    count = as_json(engine.plan)["full_length_requests"]
    assert decode_rows(engine, count) == {count}
    assert decode_rows(engine, count + 1) > {count + 1}


@pytest.mark.parametrize("rates", [GAUDI_2, GAUDI_3], ids=lambda rates: rates.name)
def test_the_estimates_are_near_the_bounds_of_bandwidth_and_of_flops(rates):
    estimate = as_json(plan_for(rates=rates))["estimate"]
    assert estimate["card"] == rates.name
    weights = 2 * MODEL.linear_parameters
    for speed in (estimate["typical"], estimate["full_length"]):
        context, requests = speed["context_tokens"], speed["requests"]
        cache = context * 2 * MODEL.cached_values_per_token
        assert 0.7 < speed["tokens_per_second_alone"] / (rates.memory_bytes / (weights + cache)) < 1
        assert (
            0.6
            < speed["tokens_per_second"] / (requests * rates.memory_bytes / (weights + requests * cache))
            < 1
        )
        assert 1 < speed["prefill_seconds"] / (context * weights / rates.flops) < 2.5


@settings(max_examples=15)
@given(configs(), st.sampled_from(["paged", "dense"]), st.sampled_from([None, 100]))
def test_every_plan_has_an_estimate(config, runner, window):
    model = replace(MODEL, runner=runner, cache_groups=(replace(MODEL.cache_groups[0], window=window),))
    device = replace(FLAT, rates=GAUDI_2, available_bytes=500 * GIB)
    result = as_json(make_plan(config, model, device))
    typical, full = result["estimate"]["typical"], result["estimate"]["full_length"]
    assert (
        1
        <= result["full_length_requests"]
        == full["requests"]
        <= typical["requests"]
        <= result["max_batch_size"]
    )
    assert 0 < full["tokens_per_second_alone"] <= typical["tokens_per_second_alone"]


def test_no_speed_is_claimed_without_rates_or_for_weights_that_are_not_counted():
    stacked_experts = replace(MODEL, other_parameters=3 * MODEL.linear_parameters)
    for plan in (plan_for(rates=FLAT.rates), plan_for(stacked_experts)):
        assert as_json(plan)["estimate"] is None
        assert dict(describe(plan))["Speed"].startswith("no estimate, as")


def test_the_text_answers_first_and_lists_the_buckets_only_on_request():
    rows = dict(describe(plan := plan_for()))
    assert list(rows)[:4] == ["Fits", "Context", "Requests", "Speed"]
    assert rows["Speed"].startswith("an estimate")
    assert "Decode buckets" in dict(describe(plan, lists_buckets=True)).keys() - rows.keys()
