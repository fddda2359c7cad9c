"""doctor's findings as a table, and as a JSON file without secrets that can go with a public bug report."""

import re
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

import msgspec
from rich.table import Table
from rich.text import Text

from tgi_server.config.config import HIDDEN, Config
from tgi_server.config.logs import without_secrets
from tgi_server.platforms.finding import Finding
from tgi_server.tools.doctor.host import versions

# Raised when a key is removed or changes its meaning, and not when one is added.
FORMAT_VERSION = 1
# Only the variables that steer a device's software are listed.
_VARIABLE_PREFIXES = ("PT_", "HABANA_", "HLS_", "OMP_", "OMPI_", "CUDA_", "TORCH", "RUNTIME_SCALE_")
_SECRET_NAME = re.compile(r"TOKEN(?!S|IZER)|KEY|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "info": ""}


def make_report(
    config: Config, variables: Mapping[str, str], findings: list[Finding], figures: Mapping[str, Any]
) -> dict[str, Any]:
    report = {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "passed": all(finding.verdict != "fail" for finding in findings),
        "checks": msgspec.to_builtins(findings),
        "versions": versions(),
        "settings": config.non_default_settings(),
        "variables": {
            name: variables[name] for name in sorted(variables) if name.startswith(_VARIABLE_PREFIXES)
        },
        **figures,
    }
    keys = {f"--api-key {number}": key for number, key in enumerate(config.server.api_key)}
    return redact(report, {**variables, **keys})


def as_table(report: Mapping[str, Any]) -> Table:
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(no_wrap=True)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for check in report["checks"]:
        text = Text(check["detail"])
        if check["fix"]:
            text.append(f"\nFix: {check['fix']}.", "bold")
        table.add_row(Text(check["verdict"].upper(), _STYLES[check["verdict"]]), check["check"], text)
    return table


def redact(value: Any, variables: Mapping[str, str]) -> Any:
    """Hides secrets in JSON data: the values under secret names, and secret variables quoted in any text."""
    return _redact(value, [text for name, text in variables.items() if _SECRET_NAME.search(name)])


def _redact(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            name: HIDDEN if isinstance(each, str) and _SECRET_NAME.search(name) else _redact(each, secrets)
            for name, each in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_redact(each, secrets) for each in value]
    return without_secrets(value, secrets) if isinstance(value, str) else value
