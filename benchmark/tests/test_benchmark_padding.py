"""Padding is counted and not timed, so its target can be a test."""

from sample_facts import FLAT, LLAMA_7B
from tgi_benchmark.padding import measure_padding
from tgi_server.config.config import Config
from tgi_server.planner.planner import make_plan


def test_under_a_tenth_of_the_computed_tokens_are_padding_and_tuning_reads_less():
    config = Config.from_settings(model_id="m")
    planned, tuned, fork = measure_padding(make_plan(config, LLAMA_7B, FLAT), config, 300, seed=0).values()
    assert 0 < planned["Of computed tokens, %"] < 10 < fork["Of computed tokens, %"]
    assert tuned["Of the cache that decode reads, %"] < planned["Of the cache that decode reads, %"]
    assert max(planned["Shapes"], tuned["Shapes"]) <= 64
