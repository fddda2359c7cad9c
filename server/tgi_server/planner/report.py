"""Presents a plan as text and as JSON."""

from itertools import groupby
from typing import Any

from msgspec.structs import asdict
from rich.table import Table
from rich.text import Text

from tgi_server.planner.buckets import Bucket, training_lengths
from tgi_server.planner.planner import Plan, RankPlan
from tgi_server.utils.memory import format_bytes


def as_json(plan: Plan) -> dict[str, Any]:
    """Returns the output of `plan --json`, whose keys are a released format."""
    limits, buckets = plan.limits, plan.buckets
    return {
        "format_version": 1,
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
        "block_size": limits.block_size,
        "kv_cache_blocks": limits.num_kv_blocks,
        "kv_cache_tokens": limits.num_kv_blocks * limits.block_size,
        "prefill_buckets": [{"tokens": s.tokens, "context_blocks": s.blocks} for s in buckets.prefill],
        "decode_buckets": [{"rows": s.tokens, "blocks": s.blocks} for s in buckets.decode],
        "sample_rows": [bucket.tokens for bucket in buckets.sample],
        "adapter_slots": plan.model.adapters.slots,
        "adapter_rank": plan.model.adapters.rank,
        "training_lengths": training_lengths(plan.model, plan.device),
        "memory_bytes": asdict(plan.memory),
        "mesh": asdict(plan.parallel),
        "ranks": _ranks_as_json(plan),
    }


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


def _parallelism_rows(plan: Plan) -> list[tuple[str, str]]:
    if (layout := plan.parallel).size == 1:
        return []
    sizes = "data parallel {data} x pipeline parallel {pipeline} x tensor parallel {tensor}"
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


def describe(plan: Plan) -> list[tuple[str, str]]:
    """Returns the plan as rows of a label and a text, for `plan` and for the startup log."""
    device, limits, buckets = plan.device, plan.limits, plan.buckets
    memory = {name: format_bytes(size) for name, size in asdict(plan.memory).items()}
    side = plan.model.vision and plan.model.vision.tile_pixels
    drafts = limits.draft_tokens
    return [
        ("Device", f"{device.name} ({device.choice_reason}), in {device.dtype}"),
        ("Execution", f"{device.execution} ({device.execution_reason})"),
        ("Runner", f"{plan.model.runner} ({plan.model.runner_reason})"),
        *([("Images", f"tiles of {side} x {side} pixels, one at a time")] if side else []),
        *_quantization_rows(plan),
        ("Request", f"up to {limits.max_input_tokens} input tokens, {limits.max_total_tokens} in total"),
        (
            "Step",
            f"up to {limits.max_batch_prefill_tokens} prefill tokens, "
            f"or {limits.max_decode_rows} decode rows",
        ),
        *([("Speculation", f"up to {drafts} draft tokens for each request")] if drafts else []),
        (
            "KV cache",
            f"{limits.num_kv_blocks * limits.block_size} tokens, "
            f"in {limits.num_kv_blocks} blocks of {limits.block_size}",
        ),
        (
            "Prefill buckets",
            f"{len(buckets.prefill)}, as tokens [context blocks]: {_format_buckets(buckets.prefill)}",
        ),
        ("Decode buckets", f"{len(buckets.decode)}, as rows [blocks]: {_format_buckets(buckets.decode)}"),
        ("Sampling buckets", ", ".join(str(bucket.tokens) for bucket in buckets.sample) + " rows"),
        (
            "Memory",
            "{total} of {available}: weights {weights}, KV cache {kv_cache}, "
            "workspace {workspace}, graphs {graphs}, runtime {runtime}".format_map(memory),
        ),
        *_adapter_rows(plan),
        *_parallelism_rows(plan),
    ]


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


def as_table(plan: Plan) -> Table:
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column()
    for name, text in describe(plan):
        table.add_row(name, Text(text))
    return table


def _format_buckets(buckets: tuple[Bucket, ...]) -> str:
    return ", ".join(
        f"{tokens} [{' '.join(str(bucket.blocks) for bucket in group)}]"
        for tokens, group in groupby(buckets, key=lambda bucket: bucket.tokens)
    )
