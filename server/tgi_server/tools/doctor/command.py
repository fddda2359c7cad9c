"""`text-generation-server doctor`. Its own process imports no torch, so it survives any check."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure
from tgi_server.config.compatibility import refuse_settings
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.supervision.child_main import Rendezvous
from tgi_server.platforms import doctor_checks
from tgi_server.platforms.finding import Finding
from tgi_server.protocol.errors import ConfigError
from tgi_server.tools.doctor import reference, trial, verdicts
from tgi_server.tools.doctor.host import examine_host
from tgi_server.tools.doctor.isolation import CheckAborted, run_isolated, run_ranks
from tgi_server.tools.doctor.report import as_table, make_report

_NO_MODEL = "(none)"
_CHECK_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        type=Path,
        default="tgi-doctor.json",
        metavar="PATH",
        help="file for the report (default: %(default)s)",
    )
    add_flags(parser)
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    variables = environment.variables()
    config = configure(flags, {"MODEL_ID": _NO_MODEL} | variables)
    refuse_settings({"--random-weights": config.model.random_weights}, "there would be no answer to check")
    refuse_settings({"--ray-address": config.parallel.ray_address}, "doctor checks the host that it runs on")
    environment.prepare_hub_client()
    path = flags.report.expanduser()
    _require_writable(path)

    figures: dict[str, Any] = {}
    findings = [
        *examine_host(config),
        *doctor_checks.check_before_open(config),
        *_examine_device(config, figures),
    ]
    report = make_report(config, variables, findings, figures)
    Console().print(as_table(report))
    try:
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"--report {path} cannot be written ({error.strerror}): name another.") from None
    failed = [finding.check for finding in findings if finding.verdict == "fail"]
    outcome = f"Failed: {', '.join(failed)}." if failed else "No check failed."
    hint = " Give --model-id to check a model too." if config.model.model_id == _NO_MODEL else ""
    print(f"\n{outcome} The report is in {path}.{hint}")
    if failed:
        sys.exit(_CHECK_FAILED)


def _require_writable(path: Path) -> None:
    """Refuses a bad --report at once, and not after the minutes that warmup takes."""
    if os.path.exists(path):
        is_writable = not os.path.isdir(path) and os.access(path, os.W_OK)
    else:
        is_writable = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)
    if not is_writable:
        raise ConfigError(f"--report {path} cannot be written: name a file in a writable folder.")


def _examine_device(config: Config, figures: dict[str, Any]) -> Iterator[Finding]:
    has_model, evidence = config.model.model_id != _NO_MODEL, None
    # If the work stops, the check that it had not yet reached is the one that fails.
    pending = ["start", "model", "requests"] if has_model else ["device"]
    try:
        for item in _try_model(config) if has_model else run_isolated(trial.try_device, config):
            if isinstance(item, trial.Evidence):
                evidence = item
            elif isinstance(item, trial.Figures):
                figures[item.name] = item.values
            else:
                yield item
                if has_model and item.check in ("device", "model"):
                    pending.pop(0)
    except CheckAborted as stop:
        yield Finding(pending[0], "fail", stop.cause, stop.fix)
    if evidence is not None:
        yield from _examine_tokens(config, evidence)


def _try_model(config: Config) -> Iterator[Finding | trial.Figures | trial.Evidence]:
    with tempfile.TemporaryDirectory(prefix="tgi-") as folder:
        rendezvous = Rendezvous(path=f"{folder}/ranks")
        ranks = [(rank_info, rendezvous) for rank_info in ParallelLayout.of(config).rank_infos(0)]
        yield from run_ranks(trial.try_model, config, ranks)


def _examine_tokens(config: Config, evidence: trial.Evidence) -> Iterator[Finding]:
    folder, parameters, margin, by_check = evidence
    distinct = sorted({each for transcripts in by_check.values() for each in transcripts if each.answer_ids})
    try:
        results = list(run_isolated(reference.compare, config, folder, parameters, distinct))
    except CheckAborted as stop:
        yield Finding("reference", "fail", f"transformers could not judge the tokens: {stop.cause}", stop.fix)
        return
    compared = dict(zip(distinct, results, strict=True))
    for check, transcripts in by_check.items():
        comparisons = [comparison for each in transcripts for comparison in compared.get(each, ())]
        yield verdicts.judge_tokens(check, comparisons, margin)
