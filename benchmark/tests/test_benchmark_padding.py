"""Padding is counted and not timed, so its target can be a test."""

from sample_facts import FLAT, LLAMA_7B
from tgi_benchmark.padding import measure_padding
from tgi_server.config.config import Config
from tgi_server.planner.planner import make_plan


def test_padding_takes_little_of_the_modelled_time_and_less_after_tuning():
    config = Config.from_settings(model_id="m")
    planned, tuned, fork = measure_padding(make_plan(config, LLAMA_7B, FLAT), config, 300, seed=0).values()
    assert 0 < tuned["Of the modelled time, %"] < planned["Of the modelled time, %"] < 15
    assert planned["Of the cache that decode reads, %"] < fork["Of the cache that decode reads, %"]
    assert max(planned["Shapes"], tuned["Shapes"]) <= 96
