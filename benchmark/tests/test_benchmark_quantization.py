import json

import pytest

from small_models import save_model
from tgi_benchmark.cli import main


@pytest.mark.release
def test_weights_and_caches_are_timed_in_both_kinds_of_step(tmp_path):
    sizes = ["--runs", "1", "--input-tokens", "20", "--output-tokens", "3", "--cached-tokens", "100"]
    folder, output = save_model(tmp_path / "model"), tmp_path / "results.json"
    assert main(["quantization", "--model-id", folder, *sizes, "--output", str(output)]) == 0
    figures = json.loads(output.read_text())["figures"]
    assert [list(table)[:2] for table in figures.values()] == 2 * [["int8", "int4"]] + 2 * [
        ["16-bit", "int8"]
    ]
    assert figures["Decode, by weights"]["int8"]["Speed over int8"] == 1
