"""The fuzz targets: quickly over inputs made of their words, and at length under atheris."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fuzz_targets
from fuzz_targets import TARGETS

each_target = pytest.mark.parametrize("name", TARGETS)


@each_target
@settings(max_examples=200)
@given(data=st.data())
def test_an_edited_example_holds(name, data):
    target = TARGETS[name]
    text = data.draw(st.sampled_from(target.examples))
    edits = st.tuples(st.integers(0, len(text)), st.integers(0, 3), st.sampled_from((*target.words, "~")))
    for at, removed, word in data.draw(st.lists(edits, max_size=6)):
        text = text[:at] + word + text[at + removed :]
    target.check(text)


@pytest.mark.release
@each_target
def test_atheris_finds_nothing(name, tmp_path):
    command = [sys.executable, fuzz_targets.__file__, name, "-max_total_time=120", "-seed=1"]
    # libFuzzer limits the peak memory, which a direct child would inherit from this process.
    in_shell = ["sh", "-c", '"$@"; exit $?', "sh"]
    run = subprocess.run([*in_shell, *command], cwd=tmp_path, capture_output=True, errors="replace")
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-2000:]
    assert "DONE" in run.stderr, run.stdout[-2000:] + run.stderr[-2000:]
