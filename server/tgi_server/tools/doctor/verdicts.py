"""Turns doctor's measurements of a model into findings."""

from collections.abc import Sequence

from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.platforms.finding import Finding
from tgi_server.protocol.messages import Status
from tgi_server.tools.doctor.reference import Comparison, estimate_seconds
from tgi_server.tools.doctor.workload import FAR_POSITION, FAR_PROMPT_TOKENS, Run, admits_far_prompt
from tgi_server.utils.memory import format_bytes

# How far a token's log-probability may lie below the best one's, both as the reference gives them.
_MARGIN_16_BITS = 0.5
_MARGIN_8_BITS = 1.5
_MARGIN_4_BITS = 4.0
_MEMORY_TOLERANCE = 1.1
_MAX_REFERENCE_MINUTES = 15
_BUG = "file a bug with this report"


def margin(device: DeviceSpec) -> float:
    quantization = device.quantization
    # The reference has the checkpoint's own codes, so only further rounding counts.
    rounds = quantization.linears and (quantization.product == "fp8" or not quantization.keeps_codes)
    if rounds or quantization.cache_dtype:
        return _MARGIN_4_BITS if rounds and quantization.format == "INT4" else _MARGIN_8_BITS
    return 0.0 if device.dtype == "float32" else _MARGIN_16_BITS


def reason_to_skip_far(model: ModelSpec, limits: Limits) -> str | None:
    """Returns why no tokens are compared beyond `FAR_POSITION`, or None if they are."""
    if limits.max_total_tokens <= FAR_POSITION + 1:
        return f"no request of up to {limits.max_total_tokens} tokens reaches beyond position {FAR_POSITION}"
    if not admits_far_prompt(limits):
        return (
            f"the limits do not admit a prompt of {FAR_PROMPT_TOKENS} tokens and its answer: to check beyond "
            f"position {FAR_POSITION}, raise --max-input-tokens and --max-total-tokens"
        )
    if (minutes := estimate_seconds(model, FAR_PROMPT_TOKENS) / 60) > _MAX_REFERENCE_MINUTES:
        return (
            f"transformers would need about {minutes:.0f} minutes for {FAR_PROMPT_TOKENS} tokens on this "
            f"host: to check beyond position {FAR_POSITION}, run doctor with a smaller model"
        )
    return None


def judge_tokens(check: str, comparisons: Sequence[Comparison], allowed: float) -> Finding:
    if not comparisons:
        return Finding(check, "fail", "no request gave a token", "fix the failure under `requests` first")
    equal = sum(each.gap == 0 for each in comparisons)
    detail = f"{equal} of {len(comparisons)} are transformers' choice"
    worst = max(comparisons, key=lambda each: each.gap)
    if worst.gap <= allowed:
        ties = f"; the rest are within {worst.gap:.2f} of it in log-probability (margin {allowed:g})"
        return Finding(check, "pass", detail + ties if worst.gap else detail)
    return Finding(
        check,
        "fail",
        f"{detail}; after {worst.position} tokens came id {worst.token_id} and not {worst.best_id}, "
        f"{worst.gap:.3g} lower in log-probability (margin {allowed:g})",
        f"try a wider precision, --disable-custom-kernels and --execution eager in turn, and {_BUG}",
    )


def judge_requests(count: int, errors: Sequence[str]) -> Finding:
    if errors:
        return Finding(
            "requests", "fail", f"{len(errors)} of {count} failed: {errors[0]}", f"{_BUG} and the log"
        )
    return Finding("requests", "pass", f"{count} answered: greedy, sampled and scored")


def judge_compilations(status: Status) -> Finding:
    detail = f"{status.serving_compilations} after warmup, {status.warmup_compilations} during it"
    if status.serving_compilations:
        return Finding(
            "compilations", "fail", detail, f"each stalls a step: try another --execution, and {_BUG}"
        )
    return Finding("compilations", "pass", detail)


def judge_fallbacks(warm: Status, last: Status) -> Finding:
    serving = last.cpu_fallbacks - warm.cpu_fallbacks
    detail = f"{serving} after warmup, {warm.cpu_fallbacks} before"
    if not last.cpu_fallbacks:
        return Finding("CPU fallbacks", "pass", detail)
    # One during warmup is worth a look too: a graph may have captured its result.
    fix = f"run again with PT_HPU_PLACE_ON_CPU=none to make the operator an error, and {_BUG}"
    return Finding("CPU fallbacks", "fail" if serving else "warn", detail, fix)


def judge_memory(peak: int, planned: int) -> Finding:
    detail = f"peak {format_bytes(peak)}, {peak / planned:.0%} of the plan's {format_bytes(planned)}"
    if peak <= _MEMORY_TOLERANCE * planned:
        return Finding("memory", "pass", detail)
    fix = f"leave {format_bytes(peak - planned)} spare by lowering --max-batch-total-tokens, and {_BUG}"
    return Finding("memory", "fail", detail, fix)


def measure_speed(long_prompt: Run, alone: Run, full_batch: Run) -> dict[str, float]:
    """Returns tokens a second. If the limits are too tight for a decode step, its figures are left out."""
    measured = {
        "prefill": (len(long_prompt.transcripts[0].prompt_ids), long_prompt.seconds("prefill")),
        "decode_alone": (alone.decoded_tokens, alone.seconds("decode")),
        "decode_batched": (full_batch.decoded_tokens, full_batch.seconds("decode")),
    }
    return {name: round(tokens / seconds, 1) for name, (tokens, seconds) in measured.items() if seconds}


def describe_speed(speed: dict[str, float], rows: int) -> Finding:
    figures = ", ".join(f"{name.replace('_', ' ')} {rate:,.1f}" for name, rate in speed.items())
    return Finding("speed", "info", f"tokens/s: {figures} (batches of up to {rows})")
