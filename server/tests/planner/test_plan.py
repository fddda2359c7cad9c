import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sample_facts import FLAT, GIB, IN_PLACE, LLAMA_7B, configs, devices
from tgi_server.config.config import Config
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import MAX_MODEL_BUCKETS, Bucket
from tgi_server.planner.planner import DoesNotFitError, make_plan
from tgi_server.protocol.errors import ConfigError


def plan_for(device=FLAT, **settings):
    return make_plan(Config.from_settings(model_id="m", **settings), LLAMA_7B, device)


@settings(max_examples=300)
@given(configs(), devices)
def test_shapes_are_few_and_within_the_limits_given(config, device):
    plan = make_plan(config, LLAMA_7B, replace(device, available_bytes=500 * GIB))
    limits, buckets = plan.limits, plan.buckets
    for name in ("max_input_tokens", "max_total_tokens", "max_batch_total_tokens"):
        assert config.settings()[name] in (None, getattr(limits, name))
    budget = limits.max_batch_total_tokens
    assert limits.max_input_tokens < limits.max_total_tokens <= budget
    # The pool is the budget in whole blocks, and rounds up only to hold one longest request.
    assert limits.pool_blocks == max(budget // limits.block_size, limits.blocks_per_request)
    assert len(buckets.prefill) + len(buckets.decode) <= MAX_MODEL_BUCKETS
    assert all(shape.blocks <= limits.pool_blocks for shape in buckets.all)
    assert all(
        shape.tokens <= min(budget, config.scheduler.max_batch_prefill_tokens or budget)
        for shape in buckets.prefill
    )
    assert all(
        shape.tokens <= (config.scheduler.max_batch_size or 128) for shape in buckets.decode + buckets.sample
    )
    for shapes, multiple in (
        (buckets.prefill, config.buckets.pad_sequence_to_multiple_of),
        (buckets.decode, config.buckets.batch_bucket_size),
    ):
        largest = shapes[-1].tokens
        assert all(shape.tokens % (multiple or 1) == 0 or shape.tokens == largest for shape in shapes)
        assert multiple is None or shapes[0].tokens == min(multiple, largest)


@settings(max_examples=300)
@given(configs(), devices, st.data())
def test_every_admissible_step_has_a_planned_shape_from_readiness_on(config, device, data):
    plan = make_plan(config, LLAMA_7B, replace(device, available_bytes=500 * GIB))
    limits, shapes = plan.limits, BucketManager(plan.buckets)
    for shape in shapes.cold[: data.draw(st.integers(len(shapes.essential), shapes.total))]:
        shapes.mark_warm(shape)
    rows = data.draw(st.integers(1, limits.max_batch_size))
    steps = [
        Bucket(
            "decode",
            rows,
            data.draw(st.integers(rows, min(rows * limits.blocks_per_request, limits.pool_blocks))),
        ),
        Bucket(
            "prefill",
            data.draw(st.integers(1, limits.max_batch_prefill_tokens)),
            data.draw(st.integers(0, limits.blocks_per_request)),
        ),
        Bucket("sample", rows),
    ]
    for step in steps:
        shape = shapes.fit(step.kind, step.tokens, step.blocks)
        assert shape in plan.buckets.all
        assert shape not in shapes.cold
        assert shape.tokens >= step.tokens
        assert shape.blocks >= step.blocks


@settings(max_examples=200)
@given(configs(budget=2_000_000), devices, st.integers(14 * GIB, 30 * GIB))
def test_the_values_in_a_refusal_do_fit(config, device, available):
    device = replace(device, available_bytes=available)
    try:
        plan = make_plan(config, LLAMA_7B, device)
    except DoesNotFitError as refusal:
        plan = make_plan(config.with_settings(**refusal.fitting_values), LLAMA_7B, device)
    assert plan.memory.total <= available


def test_a_refusal_names_the_flag_and_keeps_the_context():
    with pytest.raises(DoesNotFitError, match=r"96.00 GiB. It fits with: --max-batch-total-tokens \d+$"):
        plan_for(max_total_tokens=2048, max_batch_total_tokens=1_048_576)


def test_weights_that_cannot_fit_are_refused_with_the_precision_that_could():
    wide = replace(FLAT, dtype="float32", linear_dtype="float32", available_bytes=20 * GIB)
    with pytest.raises(DoesNotFitError, match="try --dtype bfloat16"):
        plan_for(wide)


def test_unset_limits_follow_the_model_and_the_memory():
    roomy, tight = plan_for(), plan_for(replace(FLAT, available_bytes=16 * GIB))
    assert (roomy.limits.max_input_tokens, roomy.limits.max_total_tokens) == (4095, 4096)
    assert 0.9 * 96 * GIB < roomy.memory.total <= 96 * GIB
    assert tight.limits.max_total_tokens == tight.limits.max_batch_total_tokens < 4096
    assert plan_for(IN_PLACE).memory.kv_cache == 2 * GIB
    assert plan_for(max_total_tokens=1000).limits.max_input_tokens == 999


@pytest.mark.parametrize("limit", [{"max_total_tokens": 4097}, {"max_input_tokens": 4096}])
def test_limits_beyond_the_models_positions_are_refused(limit):
    with pytest.raises(ConfigError, match="4096 positions"):
        plan_for(**limit)


def test_warmup_starts_with_the_largest_shapes_and_leaves_most_for_later():
    buckets = plan_for().buckets
    shapes = BucketManager(buckets)
    assert shapes.cold[:3] == [buckets.prefill[-1], buckets.decode[-1], buckets.sample[-1]]
    assert sorted(shapes.cold) == sorted(buckets.all)
    assert len(shapes.essential) <= 8 < shapes.total


def test_prompts_that_end_together_are_rounded_to_the_forks_multiple():
    shapes = BucketManager(plan_for(prefill_batch_bucket_size=4).buckets)
    for shape in list(shapes.cold):
        shapes.mark_warm(shape)
    assert [shapes.fit_prompt_rows(rows).tokens for rows in (1, 4, 5)] == [4, 4, 8]
