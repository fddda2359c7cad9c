import json

import pytest

from pooling_reference import MINILM
from tgi_benchmark.cli import main


@pytest.mark.release
def test_the_ratio_is_to_the_fastest_batch_size(tmp_path):
    output = tmp_path / "out.json"
    assert main(["embeddings", "--model-id", MINILM, "--requests", "6", "--output", str(output)]) == 0
    [rows] = json.loads(output.read_text())["figures"].values()
    assert list(rows) == ["run 1", "run 2"]
    for row in rows.values():
        best = max(speed for name, speed in row.items() if name.startswith("Batch"))
        assert row["Ratio"] == pytest.approx(row["LLM.embed"] / best)
