import re
from pathlib import Path

import msgspec
import pytest

from tgi_benchmark.cli import main
from tgi_benchmark.display import show_report
from tgi_benchmark.modes import MODES
from tgi_benchmark.results import Report, read_report

# Synthetic values that use every field. Never edit this file: it represents results that users have stored.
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


@pytest.mark.parametrize("mode", sorted(MODES.keys() - {"report"}))
def test_the_results_of_every_mode_can_be_read_back(tmp_path, mode):
    stored = tmp_path / "results.json"
    stored.write_bytes(msgspec.json.encode(msgspec.json.decode(STORED) | {"mode": mode}))
    assert read_report(stored).mode == mode


def test_the_table_shows_figures_failures_and_the_ratio(capsys):
    show_report(msgspec.json.decode(STORED, type=Report))
    shown = capsys.readouterr().out
    assert "1,000 / 1,000" in shown
    assert "peer, float32: 1 failed: HTTP 500: [/red]" in shown
    assert re.search(r"one work +peer, float32 +2.00 +50%.*2 threads +27.50", shown, re.DOTALL)


def test_the_page_has_tables_and_charts_and_escapes_server_messages(tmp_path):
    stored, page = tmp_path / "results.json", tmp_path / "report.html"
    stored.write_text(STORED.decode().replace("[/red]", "<script>"), encoding="utf-16")
    assert main(["report", str(stored), "--html", str(page)]) == 1
    text = page.read_text()
    assert "<td>1,000 / 1,000</td>" in text
    assert "HTTP 500: &lt;script&gt;" in text
    assert text.count("<svg") == 3
    assert not any(mark in text for mark in ("<script", "src=", "href="))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"format_version": 2}', "upgrade tgi-hpu"), (STORED[:200], "not a file that --output wrote")],
)
def test_results_that_cannot_be_read_are_refused(tmp_path, capsys, content, cause):
    (tmp_path / "results.json").write_bytes(content)
    assert main(["report", str(tmp_path / "results.json")]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [(["no change", "improvement"], 0), (["no change", "too noisy"], 3), (["too noisy", "regression"], 1)],
)
def test_a_comparison_passes_only_if_it_rules_out_a_regression(tmp_path, verdicts, status):
    ratios = [{"figure": "speed", "ratio": 1, "low": 0.5, "high": 2, "verdict": each} for each in verdicts]
    report = msgspec.json.decode(STORED) | {"mode": "compare", "measurements": [], "ratios": ratios}
    (tmp_path / "results.json").write_bytes(msgspec.json.encode(report))
    assert main(["report", str(tmp_path / "results.json")]) == status


def test_an_old_report_of_a_remote_server_does_not_name_the_clients_cpu(capsys):
    report = read_report(Path(__file__).parents[2] / "integration-tests/stored/0.1.0/benchmark.json")
    show_report(report)
    shown = capsys.readouterr().out
    assert "version: unknown, device: unknown, dtype: unknown" in shown
    assert report.cpu not in shown
