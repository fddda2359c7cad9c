from pathlib import Path

import msgspec

from tgi_benchmark.display import show_report
from tgi_benchmark.results import Report

# Made-up values that use every field. Never edited: it stands for the files that users have kept.
STORED = Path(__file__).with_name("report_version_1.json").read_bytes()


def includes(new, old):
    if isinstance(old, dict):
        return all(key in new and includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


def test_every_field_of_version_1_is_still_read_and_written():
    written = msgspec.json.decode(STORED, type=Report).to_json()
    assert includes(msgspec.json.decode(written), msgspec.json.decode(STORED))


def test_the_table_shows_figures_failures_and_the_ratio(capsys):
    show_report(msgspec.json.decode(STORED, type=Report))
    shown = capsys.readouterr().out
    assert "1,000 / 1,000" in shown
    assert "peer, float32: 1 failed: HTTP 500: [/red]" in shown
    assert "Ratio to the best peer (peer, float32): 2.00" in shown
