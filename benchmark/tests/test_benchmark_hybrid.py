import json

import pytest

from tgi_benchmark import hybrid
from tgi_benchmark.cli import main


@pytest.mark.release
def test_each_run_times_both_sides(tmp_path, monkeypatch):
    monkeypatch.setattr(hybrid, "_SIZES", hybrid._SIZES | {"vocab_size": 300, "hidden_size": 32})
    words, output = ["hybrid", "--layers", "4", "--runs", "2", "--output-tokens", "3"], tmp_path / "out.json"
    assert main([*words, "--output", str(output)]) == 0
    [rows] = json.loads(output.read_text())["figures"].values()
    assert list(rows) == ["run 1", "run 2"]
    assert all(row["Ratio"] == pytest.approx(row["transformers"] / row["tgi-hpu"]) for row in rows.values())
