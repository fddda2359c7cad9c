"""Sets the times of doctor's steps beside the cost model's estimates for their buckets."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tgi_server.planner.estimates import reason_for_no_estimate, step_seconds
from tgi_server.planner.planner import Plan
from tgi_server.platforms.finding import Finding
from tgi_server.tools.doctor.workload import Run

# The name of each figure, with the run and the kind of step that it is taken from.
_FIGURES = {
    "prefill": ("long", "prefill"),
    "decode_alone": ("alone", "decode"),
    "decode_batched": ("batched", "decode"),
    "prefill_far": ("far", "prefill"),
    "decode_far": ("far", "decode"),
}


def measure(runs: Mapping[str, Run], plan: Plan) -> dict[str, dict[str, Any]]:
    """Returns, for each figure, the median step of the bucket in which its run spent the most time."""
    figures, is_estimated = {}, reason_for_no_estimate(plan) is None
    for name, (run, kind) in _FIGURES.items():
        times = defaultdict(list)
        for step in runs[run].steps if run in runs else ():
            if step.bucket.kind == kind:
                times[step.bucket, step.sample_rows].append(step.seconds)
        if times:
            (bucket, sample_rows), seconds = max(times.items(), key=lambda item: sum(item[1]))
            figures[name] = {
                "bucket": str(bucket),
                "sample_rows": sample_rows,
                "steps": len(seconds),
                "measured_seconds": statistics.median(seconds),
                "estimated_seconds": step_seconds(plan, bucket, sample_rows) if is_estimated else None,
            }
    return figures


def describe(figures: Mapping[str, Mapping[str, Any]], plan: Plan) -> Finding:
    lines = []
    for name, figure in figures.items():
        measured, estimated = figure["measured_seconds"], figure["estimated_seconds"]
        line = f"{name.replace('_', ' ')} ({figure['bucket']}): {1000 * measured:,.1f} ms"
        if estimated is not None:
            line += f", {measured / estimated:.2f} times the estimate of {1000 * estimated:,.1f} ms"
        lines.append(line)
    if reason := reason_for_no_estimate(plan):
        lines.append(f"There are no estimates, as {reason}")
    else:
        stage = ", for one pipeline stage" * (plan.parallel.pipeline > 1)
        lines.append(f"The estimates are from {plan.device.rates.name}'s peak rates{stage}")
    return Finding("step times", "info", "\n".join(lines))
