import json

import pytest

from tgi_benchmark import experts
from tgi_benchmark.cli import main


@pytest.mark.release
def test_the_dense_model_has_the_active_size_and_both_kinds_of_step_are_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(experts, "_SIZES", experts._SIZES | {"vocab_size": 300, "hidden_size": 32})
    words = ["experts", "--layers", "1", "--runs", "1", "--streams", "2", "--output-tokens", "3"]
    output = tmp_path / "results.json"
    assert main([*words, "--output", str(output)]) == 0
    figures = json.loads(output.read_text())["figures"]
    assert list(figures) == ["Decode", "Prefill"]
    for table in figures.values():
        dense, mixture = table.values()
        idle_experts, router = 56 * 3 * 32 * 384, 64 * 32
        extra = mixture["Parameters, millions"] - dense["Parameters, millions"]
        assert extra == pytest.approx((idle_experts + router) / 1e6)
        assert dense["Over dense"] == 1
        assert mixture["Step, ms"] > 0
