import json

from small_models import save_model
from tgi_benchmark.cli import main


def test_both_engines_take_every_turn_and_agree(tmp_path):
    sizes = ["--streams", "10", "--input-tokens", "64", "--output-tokens", "2", "--runs", "2"]
    output = tmp_path / "out.json"
    assert (
        main(["offload", "--model-id", save_model(tmp_path / "model"), *sizes, "--output", str(output)]) == 0
    )
    times, bits = json.loads(output.read_text())["figures"].values()
    assert times["Device alone"]["Later turns, times lower"] == 1
    assert bits == {"Both engines": {"Turns": 30, "With the same bits": 30}}
