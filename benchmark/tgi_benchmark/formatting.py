"""Formats a report as lines and tables of text, for both the terminal and the HTML page."""

import shlex
from collections.abc import Iterator
from itertools import groupby
from textwrap import fill
from typing import NamedTuple

from tgi_benchmark.ratios import CONFIDENCE
from tgi_benchmark.results import Batch, Comparison, Distribution, Measurement, Report, Run, Server, Workload
from tgi_benchmark.summary import count_failures, distribution

_MAX_REASONS_SHOWN = 5
_CLIENT_MODES = ("serving", "compare")
_MODELLED_MODES = ("cost", "padding")
_ANY_DEVICE_MODES = ("adapters", "buckets", "experts", "hybrid", "start", "training")


class Row(NamedTuple):
    """A table row. `is_bad` highlights a failure or a regression."""

    cells: tuple[str, ...]
    is_bad: bool = False


class TextTable(NamedTuple):
    headers: tuple[str, ...]
    rows: list[Row]


def heading(report: Report) -> list[str]:
    """Returns the title, the workload, and a line for each server that was measured over HTTP."""
    workload = report.workload
    output_tokens = f"up to {workload.output_tokens}" if workload.stop_at_eos else workload.output_tokens
    fields = {
        "streams": None if report.batches else workload.streams,
        "requests per run": workload.requests,
        "input tokens": workload.input_tokens,
        "prompts": workload.prompts_file,
        "output tokens": output_tokens,
        "runs": workload.runs,
        "seed": workload.seed,
        "target for the first token": workload.max_first_token_ms and f"{workload.max_first_token_ms:g} ms",
        "target between tokens": workload.max_between_tokens_ms and f"{workload.max_between_tokens_ms:g} ms",
        **report.engine,
    }
    settings = ", ".join(f"{name}: {value}" for name, value in fields.items() if value or name == "seed")
    servers = [each.server for each in report.measurements if report.mode in _CLIENT_MODES]
    return [_title(report), settings, *dict.fromkeys(map(_describe, servers))]


def _title(report: Report) -> str:
    """Names this machine's CPU only where it did the work."""
    if report.mode in _CLIENT_MODES:
        served = dict.fromkeys(each.server.model or report.model for each in report.measurements)
        return " and ".join(served) or report.model
    if report.mode in _MODELLED_MODES:
        return f"{report.model}, modelled for Gaudi"
    if report.mode in _ANY_DEVICE_MODES:
        return f"{report.model} on the default device of a host with {report.cpu}"
    device = report.engine.get("device", "cpu")
    return f"{report.model} on {report.cpu if device == 'cpu' else device}"


def _describe(server: Server) -> str:
    version = server.version and " ".join(filter(None, [server.software, server.version]))
    facts = {"version": version, "device": server.device, "dtype": server.dtype}
    described = ", ".join(f"{name}: {value or 'unknown'}" for name, value in facts.items())
    return f"server: {server.name}, {described}"


def tables(report: Report) -> Iterator[TextTable]:
    if report.batches:
        yield from _batch_tables(report)
        return
    headers = "Output\ntokens/s", "First token\nms, p50 / p99", "Between tokens\nms, p50 / p99", "Failed"
    for scenario, group in groupby(report.measurements, lambda measurement: measurement.work):
        yield TextTable((scenario or "Server", *headers), list(map(_throughput_row, group)))
    if loads := [row for each in report.measurements if not each.work and (row := _load_row(each))]:
        headers = "Requests/s", "Longest pause\nms, p50 / p99", "Goodput,\nrequests/s", "Within\ntarget"
        yield TextTable(("Server", *headers), loads)
    if warmed := [each for each in report.measurements if each.warmups]:
        rows = [
            Row((each.server.label, _failed_of_all(each.warmups)), bool(count_failures(each.warmups)))
            for each in warmed
        ]
        yield TextTable(("Warm-up, not counted above", "Failed"), rows)
    if report.ratios:
        rows = [
            Row(
                (r.figure, f"{r.ratio:.3f}", f"{r.low:.3f} to {r.high:.3f}", r.verdict),
                r.verdict in ("regression", "too noisy"),
            )
            for r in report.ratios
        ]
        yield TextTable(("Candidate over baseline", "Ratio", f"{CONFIDENCE:.0%} interval", "Verdict"), rows)
    if report.comparisons:
        headers = "Scenario", "Best peer", "Throughput\nratio", "Share of\nroofline"
        yield TextTable(headers, list(map(_comparison_row, report.comparisons)))
    for title, table in report.figures.items():
        columns = list(dict.fromkeys(column for row in table.values() for column in row))
        rows = [Row((name, *(_number(row.get(each)) for each in columns))) for name, row in table.items()]
        yield TextTable((title, *(fill(column, 10, break_long_words=False) for column in columns)), rows)


def failures(report: Report) -> Iterator[str]:
    for measurement in report.measurements:
        yield from (f"{measurement.label}: {line}" for line in _failures(measurement))


def conclusion(report: Report) -> str | None:
    """Returns the one-line outcome of a comparison, or None if there is nothing to say."""
    if report.mode in ("peers", "compare") and not all(each.succeeded for each in report.measurements):
        return "A ratio needs every request to every server to succeed."
    if not report.ratios:
        return None
    if worse := [ratio.figure for ratio in report.ratios if ratio.verdict == "regression"]:
        return f"Regression in {' and '.join(worse)}."
    if any(ratio.verdict == "too noisy" for ratio in report.ratios):
        return "Too noisy to judge: the runs vary too much to rule out a regression. Raise --runs."
    return "No regression."


def batch_metrics(batch: Batch, workload: Workload) -> dict[str, list[float]]:
    """Returns each metric's value in every run.

    The first token comes from the prefill, so decode produces one token fewer than the output length.
    """
    prefills = [run.prefill_seconds for run in batch.runs if run.prefill_seconds]
    decodes = [run.decode_seconds for run in batch.runs if run.decode_seconds]
    steps = max(workload.output_tokens - 1, 1)
    return {
        "Prefill, ms": [1000 * seconds for seconds in prefills],
        "Decode, ms per token": [1000 * seconds / steps for seconds in decodes],
        "Decode, total ms": [1000 * seconds for seconds in decodes],
        "Prefill, tokens/s": [batch.size * (workload.input_tokens or 0) / seconds for seconds in prefills],
        "Decode, tokens/s": [batch.size * steps / seconds for seconds in decodes],
    }


def _batch_tables(report: Report) -> Iterator[TextTable]:
    figures = [(batch.size, batch_metrics(batch, report.workload)) for batch in report.batches]
    for title in figures[0][1]:
        rows = []
        for size, values in figures:
            if stats := distribution(values[title]):
                numbers = stats.mean, stats.min, stats.max, stats.p50, stats.p90, stats.p99
                rows.append(Row((f"batch of {size}", *(f"{number:,.1f}" for number in numbers))))
        if rows:
            yield TextTable((title, "Average", "Lowest", "Highest", "p50", "p90", "p99"), rows)


def _throughput_row(measurement: Measurement) -> Row:
    if (summary := measurement.summary) is None:
        return Row((measurement.label, "-", "-", "-", "all"), is_bad=True)
    cells = (
        measurement.label,
        f"{summary.output_tokens_per_second:,.1f}",
        _percentiles(summary.time_to_first_token_ms, decimals=0),
        _percentiles(summary.time_between_tokens_ms, decimals=1),
        _failed_of_all(measurement.runs),
    )
    return Row(cells, not measurement.succeeded)


def _failed_of_all(runs: list[Run]) -> str:
    return f"{count_failures(runs).total()} of {sum(len(run.requests) for run in runs)}"


def _load_row(measurement: Measurement) -> Row | None:
    summary = measurement.summary
    if summary is None or summary.requests_per_second is None:
        return None
    cells = (
        measurement.label,
        f"{summary.requests_per_second:,.2f}",
        _percentiles(summary.longest_pause_ms, decimals=0),
        "-" if summary.goodput_per_second is None else f"{summary.goodput_per_second:,.2f}",
        "-" if summary.share_within_target is None else f"{summary.share_within_target:.0%}",
    )
    return Row(cells)


def _comparison_row(comparison: Comparison) -> Row:
    share = "-" if comparison.share_of_limit is None else f"{comparison.share_of_limit:.0%}"
    return Row(
        (comparison.work or "", comparison.best_peer.label, f"{comparison.throughput_ratio:.2f}", share)
    )


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value == int(value) else 2}f}"


def _percentiles(times: Distribution | None, decimals: int) -> str:
    return f"{times.p50:,.{decimals}f} / {times.p99:,.{decimals}f}" if times else "-"


def _failures(measurement: Measurement) -> Iterator[str]:
    if measurement.error:
        yield measurement.error
        if measurement.server.command:
            yield f"to see its full log, run: {shlex.join(measurement.server.command)}"
    reasons = count_failures([*measurement.warmups, *measurement.runs]).most_common()
    for reason, count in reasons[:_MAX_REASONS_SHOWN]:
        yield f"{count} failed: {reason}"
    if others := sum(count for _, count in reasons[_MAX_REASONS_SHOWN:]):
        yield f"{others} failed for other reasons"
