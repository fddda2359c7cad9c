import json

import pytest

from small_models import save_model
from tgi_benchmark.cli import main


@pytest.mark.release
def test_acceptance_and_speed_are_reported_for_both_precisions_and_for_no_drafts(tmp_path):
    folder, output = save_model(tmp_path / "model"), tmp_path / "results.json"
    flags = ["--model-id", folder, "--draft-model", folder, "--runs", "2", "--output-tokens", "12"]
    assert main(["speculation", *flags, "--temperature", "0.5", "--seed", "0", "--output", str(output)]) == 0
    figures = json.loads(output.read_text())["figures"]
    plain, whole, int4 = figures["Held at 3"].values()
    assert (plain["Draft tokens"], plain["Speed over plain"]) == (0, pytest.approx(1))
    assert 0 < int4["Accepted, %"] < whole["Accepted, %"] == 100
    assert {row["Draft tokens"] for row in figures["Held at none"].values()} == {0}
    assert {row["Same answers, %"] for table in figures.values() for row in table.values()} == {100}
