"""Presents a plan as text and as JSON."""

from itertools import groupby
from typing import Any

from msgspec.structs import asdict
from rich.table import Table
from rich.text import Text

from tgi_server.planner.buckets import Bucket, Buckets, training_lengths
from tgi_server.planner.estimates import Speed, estimate_speeds, reason_for_no_estimate, requests_at_once
from tgi_server.planner.planner import Plan, RankPlan
from tgi_server.planner.pooling import PoolingPlan
from tgi_server.utils.memory import format_bytes

_POOLING_LABELS = {"embed": "Embedding model", "rerank": "Reranker", "answer": "Question answering"}


def as_json(plan: Plan) -> dict[str, Any]:
    """Returns the output of `plan --json`, whose keys are a released format."""
    limits, buckets = plan.limits, plan.buckets
    speeds = {name: asdict(speed) for name, speed in estimate_speeds(plan).items()} if plan.generates else {}
    return {
        "format_version": 1,
        "full_length_requests": requests_at_once(plan, limits.max_total_tokens) if plan.generates else None,
        "estimate": {"card": plan.device.rates.name, **speeds} if speeds else None,
        "device": plan.device.name,
        "device_reason": plan.device.choice_reason,
        "dtype": plan.device.dtype,
        "kv_cache_dtype": plan.device.cache_dtype,
        "quantization": _describe_weights(plan) if plan.device.quantization.linears else None,
        "unchecked": list(plan.device.quantization.unchecked),
        "execution": plan.device.execution,
        "execution_reason": plan.device.execution_reason,
        "runner": plan.model.runner,
        "image_tile_pixels": plan.model.vision and plan.model.vision.tile_pixels,
        "max_input_tokens": limits.max_input_tokens,
        "max_total_tokens": limits.max_total_tokens,
        "max_batch_prefill_tokens": limits.max_batch_prefill_tokens,
        "max_batch_total_tokens": limits.max_batch_total_tokens,
        "max_batch_size": limits.max_batch_size,
        "speculate": limits.draft_tokens,
        "draft_model": plan.model.draft and plan.model.draft.name,
        "block_size": limits.block_size,
        "kv_cache_blocks": limits.num_kv_blocks,
        "kv_cache_tokens": limits.num_kv_blocks * limits.block_size,
        "recurrent_states": limits.num_states,
        "host_tier": asdict(plan.host_tier),
        "prefill_buckets": [{"tokens": s.tokens, "context_blocks": s.blocks} for s in buckets.prefill],
        "decode_buckets": list(map(_decode_bucket_as_json, buckets.decode)),
        "verify_buckets": list(map(_decode_bucket_as_json, buckets.verify)),
        "sample_rows": [bucket.tokens for bucket in buckets.sample],
        "adapter_slots": plan.model.adapters.slots,
        "adapter_rank": plan.model.adapters.rank,
        "training_lengths": training_lengths(plan.model, plan.device),
        "memory_bytes": asdict(plan.memory),
        "task": "generate" if plan.generates else plan.pooling[0].spec.task,
        "pooling_models": list(map(_pooling_as_json, plan.pooling)),
        "mesh": asdict(plan.parallel),
        "ranks": _ranks_as_json(plan),
    }


def _decode_bucket_as_json(bucket: Bucket) -> dict[str, int]:
    sizes = {"rows": bucket.tokens, "blocks": bucket.blocks}
    return sizes | {"sliced_blocks": bucket.sliced, "shared_blocks": bucket.shared}


def _pooling_as_json(plan: PoolingPlan) -> dict[str, Any]:
    return {
        "task": plan.spec.task,
        "model_id": plan.spec.model_id,
        "method": plan.spec.method,
        "dtype": plan.device.dtype,
        "max_tokens": plan.max_tokens,
        "buckets": [{"length": length, "rows": list(plan.rows_for(length))} for length in plan.lengths],
        "memory_bytes": {"weights": plan.weight_bytes, "workspace": plan.workspace_bytes},
    }


def _pooling_rows(plan: Plan, *, lists_buckets: bool) -> list[tuple[str, str]]:
    rows = []
    for each in plan.pooling:
        memory = f"weights {format_bytes(each.weight_bytes)}, workspace {format_bytes(each.workspace_bytes)}"
        text = f"{each.spec.model_id}: {each.spec.method}; inputs of up to {each.max_tokens} tokens; {memory}"
        rows.append((_POOLING_LABELS[each.spec.task], text))
        if not each.device.runs_any_shape:
            listed = (f"{length} [{' '.join(map(str, each.rows_for(length)))}]" for length in each.lengths)
            details = f", as length [rows]: {', '.join(listed)}" if lists_buckets else ""
            rows.append(("  its buckets", f"{len(each.buckets)}{details}"))
    return rows


def _ranks_as_json(plan: Plan) -> list[dict[str, Any]]:
    layout = plan.parallel
    ranks = plan.ranks or (RankPlan(0, plan.model.layers - 1, plan.memory),)
    return [
        {
            "card": plan.device.cards[rank_info.index] if rank_info.index < len(plan.device.cards) else None,
            "replica": replica,
            "role": layout.role(replica),
            "stage": rank_info.pipeline_rank,
            "shard": rank_info.tensor_rank,
            "layers": [rank.first_layer, rank.last_layer],
            "memory_bytes": asdict(rank.memory),
        }
        for replica in range(layout.data)
        for rank_info, rank in zip(layout.rank_infos(replica), ranks, strict=True)
    ]


def _adapter_rows(plan: Plan) -> list[tuple[str, str]]:
    lora, lengths, memory = plan.model.adapters, training_lengths(plan.model, plan.device), plan.memory
    rows = {
        "LoRA adapters": lora.slots
        and f"{format_bytes(memory.adapters)} of that: {lora.slots} slots of rank {lora.rank}",
        "Fine-tuning": lengths
        and f"{format_bytes(memory.training)} of that: {', '.join(map(str, lengths))} tokens",
    }
    return [(name, str(text)) for name, text in rows.items() if text]


def _speculation_rows(plan: Plan) -> list[tuple[str, str]]:
    if not (count := plan.limits.draft_tokens):
        return []
    source = "by n-gram lookup"
    if (draft := plan.model.draft) is not None:
        source = f"from {draft.name}"
        if draft.head is not None:
            source += " (an EAGLE-3 head)" if draft.head.layers else " (the model's own layer)"
        source += f", in {draft.quantization.format}" * bool(draft.quantization.linears)
    return [("Speculation", f"up to {count} draft tokens for each request, {source}")]


def _parallelism_rows(plan: Plan) -> list[tuple[str, str]]:
    if (layout := plan.parallel).size == 1:
        return []
    sizes = "data parallel {data} x pipeline parallel {pipeline} x tensor parallel {tensor}"
    sizes += ", with expert parallelism" * layout.splits_experts
    rows = [("Parallelism", f"{layout.size} ranks: {sizes.format_map(asdict(layout))}")]
    for index, rank in enumerate(_ranks_as_json(plan)):
        role = "" if rank["role"] == "both" else f" ({rank['role']})"
        card = "" if rank["card"] is None else f"card {rank['card']}, "
        memory = {name: format_bytes(size) for name, size in rank["memory_bytes"].items()}
        first, last = rank["layers"]
        place = f"replica {rank['replica']}{role}, layers {first}-{last}, shard {rank['shard']}"
        sizes = "{total} of {available} (weights {weights}, KV cache {kv_cache})".format_map(memory)
        rows.append((f"Rank {index}", f"{card}{place}: {sizes}"))
    return rows


def _answer_rows(plan: Plan) -> list[tuple[str, str]]:
    """Returns what an operator asks first: whether the model fits, for how many requests, and how fast."""
    limits, layout, rates = plan.limits, plan.parallel, plan.device.rates
    fullest = max((rank.memory for rank in plan.ranks), default=plan.memory, key=lambda each: each.total)
    used = f"{format_bytes(fullest.total)} of {format_bytes(fullest.available)}"
    device = rates.name if rates.is_published else plan.device.name
    fits = f"on {device}: {used}" if layout.size == 1 else f"on {layout.size} x {device}: up to {used} each"
    if not plan.generates:
        return [("Fits", f"yes, {fits}")]

    context = (
        f"up to {limits.max_total_tokens} tokens in a request, and {limits.max_input_tokens} in its prompt"
    )
    if (plan.model.max_positions or 0) > limits.max_total_tokens:
        context += f"; the model has {plan.model.max_positions} positions"

    full = requests_at_once(plan, limits.max_total_tokens)
    requests = f"{full} of full length at once"
    if full < limits.max_batch_size:
        requests += f", and up to {limits.max_batch_size} shorter ones"
    if layout.data > 1:
        requests += f", in each of {layout.data - layout.prefill_replicas} replicas that decode"
    return [("Fits", f"yes, {fits}"), ("Context", context), ("Requests", requests), *_speed_rows(plan)]


def _speed_rows(plan: Plan) -> list[tuple[str, str]]:
    if reason := reason_for_no_estimate(plan):
        return [("Speed", f"no estimate, as {reason}; text-generation-benchmark measures it")]
    replica = " for one replica," * (plan.parallel.data > 1)
    label = f"an estimate{replica} from {plan.device.rates.name}'s peak rates; a real server will be slower"
    by_context = {speed.context_tokens: speed for speed in estimate_speeds(plan).values()}
    return [
        ("Speed", label),
        *((f"  at {context} tokens", _describe_speed(speed)) for context, speed in by_context.items()),
    ]


def _describe_speed(speed: Speed) -> str:
    text = f"about {_rounded(speed.tokens_per_second_alone)} tokens/s for one request"
    if speed.requests > 1:
        text += f", {_rounded(speed.tokens_per_second)} for {speed.requests} together"
    return f"{text}; {_rounded(speed.prefill_seconds)} s to read a prompt"


def _rounded(value: float) -> str:
    """Keeps two significant digits, since an estimate has no more."""
    return f"{float(f'{value:.2g}'):.10g}"


def _bucket_rows(buckets: Buckets, *, in_full: bool) -> list[tuple[str, str]]:
    prefill, decode, verify, sample = buckets.prefill, buckets.decode, buckets.verify, buckets.sample
    if not in_full:
        counts = f"{len(prefill)} prefill, {len(decode) + len(verify)} decode and {len(sample)} sampling"
        return [("Buckets", f"{counts}; `plan --buckets` lists them")]
    legend = "blocks/of which sliced+shared" if any(bucket.sliced for bucket in decode) else "blocks"
    return [
        ("Prefill buckets", f"{len(prefill)}, as tokens [context blocks]: {_format_buckets(prefill)}"),
        ("Decode buckets", f"{len(decode)}, as rows [{legend}]: {_format_buckets(decode)}"),
        *([("Verify buckets", f"{len(verify)}, likewise: {_format_buckets(verify)}")] if verify else []),
        ("Sampling buckets", ", ".join(str(bucket.tokens) for bucket in sample) + " rows"),
    ]


def describe(plan: Plan, *, lists_buckets: bool = False) -> list[tuple[str, str]]:
    """Returns the plan as rows of a label and a text, for `plan` and for the startup log."""
    device, limits = plan.device, plan.limits
    memory = {name: format_bytes(size) for name, size in asdict(plan.memory).items()}
    side = plan.model.vision and plan.model.vision.tile_pixels
    image_buckets = plan.model.vision.buckets(plan.limits.max_input_tokens) if plan.model.vision else []
    opening = [*_answer_rows(plan), ("Device", f"{device.name} ({device.choice_reason}), in {device.dtype}")]
    execution = [("Execution", f"{device.execution} ({device.execution_reason})")]
    pooling = _pooling_rows(plan, lists_buckets=lists_buckets)
    if not plan.generates:
        return opening + execution * (not device.runs_any_shape) + pooling + _quantization_rows(plan)
    return [
        *opening,
        *execution,
        ("Runner", f"{plan.model.runner} ({plan.model.runner_reason})"),
        *([("Images", f"tiles of {side} x {side} pixels, one at a time")] if side else []),
        *([("Images", f"padded to {', '.join(map(str, image_buckets))} tokens")] if image_buckets else []),
        *_quantization_rows(plan),
        (
            "Step",
            f"up to {limits.max_batch_prefill_tokens} prefill tokens, "
            f"or {limits.max_decode_rows} decode rows",
        ),
        *_speculation_rows(plan),
        ("KV cache", _describe_cache(plan)),
        *([("Host tier", _describe_host_tier(plan))] if plan.host_tier.bytes else []),
        (
            "Memory",
            "{total} of {available}: weights {weights}, KV cache {kv_cache}, "
            "workspace {workspace}, graphs {graphs}, runtime {runtime}".format_map(memory)
            + f", pooling models {memory['pooling']}" * bool(plan.pooling)
            + f", draft model {memory['draft']}" * bool(plan.model.draft),
        ),
        *pooling,
        *_adapter_rows(plan),
        *_parallelism_rows(plan),
        *_bucket_rows(plan.buckets, in_full=lists_buckets),
    ]


def _describe_cache(plan: Plan) -> str:
    limits, size = plan.limits, plan.limits.block_size
    text = f"{limits.num_kv_blocks * size} tokens, in {limits.num_kv_blocks} blocks of {size}"
    pools = {
        f"{'chunks' if group.is_chunked else 'a window'} of {group.window}": limits.pool_blocks(group)
        for group in plan.model.cache_groups
    }
    return text + "".join(
        f"; {blocks} blocks in the layers with {window}"
        for window, blocks in pools.items()
        if blocks < limits.num_kv_blocks
    )


def _describe_host_tier(plan: Plan) -> str:
    tier = plan.host_tier
    text = f"{format_bytes(tier.bytes)} for {tier.blocks * plan.limits.block_size} evicted tokens"
    return text + f" and {tier.states} recurrent states" * bool(tier.states)


def _describe_weights(plan: Plan) -> str:
    quantization = plan.device.quantization
    count = sum(linear.name in quantization.linears for linear in plan.model.linears)
    return f"{count} of {len(plan.model.linears)} linear layers, {quantization.method}"


def _quantization_rows(plan: Plan) -> list[tuple[str, str]]:
    quantization = plan.device.quantization
    rows = {
        f"{quantization.format} weights": quantization.linears and _describe_weights(plan),
        f"{'int8' if quantization.cache_dtype == 'int8' else 'FP8'} cache": quantization.cache_dtype,
        "Not checked": "; ".join(quantization.unchecked),
    }
    return [(name, str(text)) for name, text in rows.items() if text]


def as_table(plan: Plan, *, lists_buckets: bool) -> Table:
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column()
    for name, text in describe(plan, lists_buckets=lists_buckets):
        table.add_row(name, Text(text))
    return table


def _format_buckets(buckets: tuple[Bucket, ...]) -> str:
    def blocks(bucket: Bucket) -> str:
        parts = zip("/+", (bucket.sliced, bucket.shared), strict=True)
        return str(bucket.blocks) + "".join(f"{sign}{count}" for sign, count in parts if count)

    return ", ".join(
        f"{tokens} [{' '.join(map(blocks, group))}]"
        for tokens, group in groupby(buckets, key=lambda bucket: bucket.tokens)
    )
