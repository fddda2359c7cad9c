"""`plan --tune`: the search for buckets, and the file that stores them."""

import random
from itertools import combinations

import pytest
from hypothesis import given, settings
from msgspec.structs import replace

from sample_facts import FLAT, GIB, LLAMA_7B, configs, devices
from tgi_server.config.config import Config
from tgi_server.planner.buckets import Bucket, bucket_multiples, replace_buckets
from tgi_server.planner.planner import make_plan
from tgi_server.planner.tuning import StepHistogram, TuningStore, bin_step_size, with_tuned_buckets
from tgi_server.protocol.errors import ConfigError
from tgi_server.tools.tune import best_buckets, padding_fraction, tune


def random_histogram(rng, count):
    kinds = (rng.choice(["prefill", "decode"]) for _ in range(count))
    buckets = (Bucket(kind, rng.randint(1, 300), rng.randint(1, 300)) for kind in kinds)
    return StepHistogram({bin_step_size(bucket): rng.randint(1, 50) for bucket in buckets})


@pytest.mark.parametrize("seed", range(5))
def test_no_other_choice_of_sizes_has_less_padding(seed):
    config, rng = Config.from_settings(model_id="m", max_batch_size=16), random.Random(seed)
    plan = make_plan(config, LLAMA_7B, replace(FLAT, attends_in_place=True))
    histogram = StepHistogram({Bucket("decode", rows, rows): rng.randint(1, 9) ** 3 for rows in range(1, 17)})

    def padding(buckets):
        return padding_fraction(histogram, replace_buckets(plan.buckets, buckets, plan.limits), plan)

    minimum = min(map(padding, combinations(histogram, 3)))
    assert padding(best_buckets(histogram, plan, config, 5)) == pytest.approx(minimum, abs=5e-3)


def test_with_a_bucket_for_each_step_size_nothing_is_padded():
    config = Config.from_settings(model_id="m")
    plan = make_plan(config, LLAMA_7B, FLAT)
    sizes = [
        ("decode", 7, 9),
        ("decode", 7, 40),
        ("decode", 22, 60),
        ("prefill", 640, 0),
        ("prefill", 640, 5),
    ]
    histogram = StepHistogram({Bucket(*each): 100 for each in sizes})
    assert best_buckets(histogram, plan, config, 7) == sorted(histogram)


@settings(max_examples=15)
@given(configs(), devices)
def test_tuned_buckets_are_few_keep_the_multiples_and_hold_every_step(config, device):
    plan = make_plan(config, LLAMA_7B, replace(device, available_bytes=500 * GIB))
    histogram = random_histogram(random.Random(0), 12)
    tuned = replace_buckets(plan.buckets, best_buckets(histogram, plan, config, 10), plan.limits)
    assert len(tuned.prefill + tuned.decode) <= 10
    assert tuned.prefill[-1] == plan.buckets.prefill[-1]
    assert tuned.decode[-1] == plan.buckets.decode[-1]
    for buckets, multiple in zip(
        (tuned.prefill, tuned.decode), bucket_multiples(config, plan.limits), strict=True
    ):
        assert all(bucket.tokens % multiple == 0 or bucket.tokens == buckets[-1].tokens for bucket in buckets)


def test_stored_buckets_are_clamped_to_smaller_limits_and_a_damaged_file_is_ignored(tmp_path, caplog):
    config = Config.from_settings(model_id="m", compile_cache=str(tmp_path))
    plan = make_plan(config, LLAMA_7B, FLAT)
    with pytest.raises(ConfigError, match="serve some traffic first"):
        tune(plan, config, 8)
    store = TuningStore(config, plan)
    store.path.parent.mkdir()
    store.path.write_text('{"format_version":1,"needs":[[{"kind":"decode","tokens":26,"blocks":52},9]]}')
    tuned = tune(plan, config, 3)
    assert tuned.buckets.decode[0] == Bucket("decode", 26, 52)
    assert with_tuned_buckets(plan, config) == tuned
    assert with_tuned_buckets(plan, config.with_settings(tuned_shapes=False)) == plan

    small = make_plan(config.with_settings(max_batch_size=8), LLAMA_7B, FLAT)
    assert with_tuned_buckets(small, config).buckets.decode == (
        Bucket("decode", 8, 52),
        small.buckets.decode[-1],
    )
    store.path.write_text("{")
    assert with_tuned_buckets(plan, config) == plan
    assert "Delete it" in caplog.text
