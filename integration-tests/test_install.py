"""The package works away from its checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import GPT2, SMALL_LIMITS, launch, reference
from tgi_benchmark.scratch import ScratchEnvironment

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.release
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_on_its_tuned_path(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
    scratch = ScratchEnvironment(tmp_path / "venv")
    scratch.install_ours(requirement)
    location = run(scratch.python, "-c", "import tgi_server; print(tgi_server.__file__)", cwd=tmp_path)
    assert location.startswith(str(scratch.packages))

    with launch(GPT2, *SMALL_LIMITS, scripts=scratch.scripts) as server:
        stock = reference(GPT2)
        assert server.token_ids("Monday,", max_new_tokens=8) == stock.greedy(
            stock.tokenizer.encode("Monday,"), 8
        )
        assert "Execution: graphs" in server.log()
