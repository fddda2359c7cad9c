"""Tests how a child's output enters a JSON log."""

import json
import logging

import pytest

from tgi_server.config.logs import configure_logging
from tgi_server.executor.supervision.child_process import relay_log_line


@pytest.fixture
def relayed(capsys, monkeypatch):
    def relay(line):
        monkeypatch.setattr(logging.root, "handlers", [])
        configure_logging(json_output=True)
        relay_log_line("child", True, line)
        return json.loads(capsys.readouterr().err)

    return relay


@pytest.mark.parametrize("level", ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"])
def test_a_log_record_is_relayed_unchanged(relayed, level):
    record = {
        "timestamp": "2024-02-29T01:02:03.456+00:00",
        "level": level,
        "fields": {"message": "100% of é\nTraceback"},
        "target": "tgi_server.engine",
    }
    assert relayed(json.dumps(record)) == record


@pytest.mark.parametrize("line", ["cc1plus: 5%s done", "7", '{"timestamp": 1, "fields": {}}'])
def test_any_other_line_becomes_a_warning(relayed, line):
    record = relayed(line)
    assert record["level"] == "WARNING"
    assert record["fields"] == {"message": line}
    assert record["target"] == "child"


@pytest.mark.parametrize("handlers", [[], [logging.NullHandler(), logging.NullHandler()]])
def test_a_program_with_its_own_logging_gets_the_lines_on_standard_error(handlers, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger(), "handlers", handlers)
    relay_log_line("child", False, "a rank's line")
    assert capsys.readouterr().err == "a rank's line\n"
