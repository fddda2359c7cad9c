"""The planner's limits, buckets and refusals."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sample_facts import FLAT, GIB, IN_PLACE, LLAMA_7B, configs, devices
from tgi_server.config.config import Config
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import MAX_MODEL_BUCKETS, Bucket
from tgi_server.planner.fitting import fitting_limits
from tgi_server.planner.planner import DoesNotFitError, make_plan
from tgi_server.protocol.errors import ConfigError


def plan_for(device=FLAT, **settings):
    return make_plan(Config.from_settings(model_id="m", **settings), LLAMA_7B, device)


@settings(max_examples=60)
@given(configs(), devices)
def test_buckets_are_few_and_within_the_configured_limits(config, device):
    plan = make_plan(config, LLAMA_7B, replace(device, available_bytes=500 * GIB))
    limits, buckets = plan.limits, plan.buckets
    for name in ("max_input_tokens", "max_total_tokens", "max_batch_total_tokens"):
        assert config.settings()[name] in (None, getattr(limits, name))
    budget = limits.max_batch_total_tokens
    assert limits.max_input_tokens < limits.max_total_tokens <= budget
    # The KV cache is rounded down to whole blocks, unless the longest request would then not fit.
    assert limits.num_kv_blocks == max(budget // limits.block_size, limits.max_blocks_per_request)
    assert len(buckets.prefill) + len(buckets.decode) <= MAX_MODEL_BUCKETS
    assert all(bucket.blocks <= limits.num_kv_blocks for bucket in buckets.all)
    assert all(
        bucket.tokens <= min(budget, config.scheduler.max_batch_prefill_tokens or budget)
        for bucket in buckets.prefill
    )
    assert all(
        bucket.tokens <= (config.scheduler.max_batch_size or 128)
        for bucket in buckets.decode + buckets.sample
    )
    for of_kind, multiple in (
        (buckets.prefill, config.buckets.pad_sequence_to_multiple_of),
        (buckets.decode, config.buckets.batch_bucket_size),
    ):
        largest = of_kind[-1].tokens
        assert all(bucket.tokens % (multiple or 1) == 0 or bucket.tokens == largest for bucket in of_kind)
        assert multiple is None or of_kind[0].tokens == min(multiple, largest)


@settings(max_examples=60)
@given(configs(), devices, st.data())
def test_every_allowed_step_has_a_warm_bucket_once_the_essential_ones_are_warm(config, device, data):
    plan = make_plan(config, LLAMA_7B, replace(device, available_bytes=500 * GIB))
    limits, manager = plan.limits, BucketManager(plan)
    for bucket in manager.cold[: data.draw(st.integers(len(manager.essential), manager.total))]:
        manager.mark_warm(bucket)
    rows = data.draw(st.integers(1, limits.max_batch_size))
    steps = [
        Bucket(
            "decode",
            rows,
            data.draw(st.integers(rows, min(rows * limits.max_blocks_per_request, limits.num_kv_blocks))),
        ),
        Bucket(
            "prefill",
            data.draw(st.integers(1, limits.max_batch_prefill_tokens)),
            data.draw(st.integers(0, limits.max_blocks_per_request)),
        ),
        Bucket("sample", rows),
    ]
    for step in steps:
        bucket = manager.fit(step)
        assert bucket in plan.buckets.all
        assert bucket not in manager.cold
        assert bucket.tokens >= step.tokens
        assert bucket.blocks >= step.blocks
        holding = [each for each in manager.warm(step.kind) if each.holds(step)]
        assert plan.cost.seconds(bucket) == min(map(plan.cost.seconds, holding))


@settings(max_examples=50)
@given(configs(budget=2_000_000), devices, st.integers(14 * GIB, 30 * GIB))
def test_the_values_in_a_refusal_do_fit(config, device, available):
    device = replace(device, available_bytes=available)
    try:
        plan = make_plan(config, LLAMA_7B, device)
    except DoesNotFitError:
        plan = make_plan(config.with_settings(**fitting_limits(config, [LLAMA_7B], device)), LLAMA_7B, device)
    assert plan.memory.total <= available


def test_fitting_limits_give_up_the_cache_before_the_context():
    def fitting(available, **settings):
        config = Config.from_settings(model_id="m", **settings)
        return fitting_limits(config, [LLAMA_7B], replace(FLAT, available_bytes=available))

    assert list(fitting(96 * GIB, max_total_tokens=2048, max_batch_total_tokens=2**20)) == [
        "max_batch_total_tokens"
    ]
    [(name, context)] = fitting(16 * GIB, max_total_tokens=4096).items()
    assert (name, 1024 < context < 4096) == ("max_total_tokens", True)
    assert fitting(12 * GIB) == {}


def test_unset_limits_follow_the_model_and_the_memory():
    ample, tight = plan_for(), plan_for(replace(FLAT, available_bytes=16 * GIB))
    assert ample.limits.max_input_tokens == 4095
    assert ample.limits.max_total_tokens == 4096
    assert 0.9 * 96 * GIB < ample.memory.total <= 96 * GIB
    assert tight.limits.max_total_tokens == tight.limits.max_batch_total_tokens < 4096
    assert plan_for(IN_PLACE).memory.kv_cache == 2 * GIB
    assert plan_for(max_total_tokens=1000).limits.max_input_tokens == 999


@pytest.mark.parametrize("limit", [{"max_total_tokens": 4097}, {"max_input_tokens": 4096}])
def test_limits_beyond_the_models_positions_are_refused(limit):
    with pytest.raises(ConfigError, match="4096 positions"):
        plan_for(**limit)


def test_warmup_starts_with_the_largest_buckets_and_leaves_most_for_later():
    buckets, manager = plan_for().buckets, BucketManager(plan_for())
    assert manager.cold[:3] == [buckets.prefill[-1], buckets.decode[-1], buckets.sample[-1]]
    assert sorted(manager.cold) == sorted(buckets.all)
    assert len(manager.essential) <= 8 < manager.total


def test_sampled_prompt_rows_are_rounded_up_to_prefill_batch_bucket_size():
    manager = BucketManager.all_warm(plan_for(prefill_batch_bucket_size=4))
    assert [manager.fit_sampling_rows(rows).tokens for rows in (1, 4, 5)] == [4, 4, 8]


@pytest.mark.parametrize(("rows", "kept"), [(7, 8 * 8 * 32_000 * 4), (512, 256 * 2**20)])
def test_a_host_plans_for_the_freed_logits_that_its_heap_keeps(rows, kept):
    limits = {"max_batch_size": rows, "max_batch_total_tokens": 16_384}
    on_card, on_host = (
        plan_for(replace(IN_PLACE, computes_on_host=is_host), **limits).memory.workspace
        for is_host in (False, True)
    )
    assert on_host - on_card == kept
