"""Which slice of each weight a shard holds.

A block, such as an attention or an MLP, has its first layers cut by outputs and its last by inputs. Each
shard then computes a term of the block's result, and one sum joins them.
"""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import NamedTuple

from tgi_server.layers.tensor_parallel import vocabulary_span
from tgi_server.model.partition import Cut
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.specs import KVCacheSpec, LinearSpec
from tgi_server.protocol.errors import ConfigError

_COLUMNS, _ROWS = "colwise", "rowwise"
_QKV, _HALVES = "queries, keys and values", "gates and values"
# Where transformers has no plan, or one that gathers a fused layer's output and so shares out no heads.
_OWN_PLANS = {
    "gpt2": {"*.c_attn": _QKV, "*.c_fc": _COLUMNS, "*.c_proj": _ROWS},
    "phi3": {"*.qkv_proj": _QKV, "*.gate_up_proj": _HALVES, "*.o_proj": _ROWS, "*.down_proj": _ROWS},
}
# As the patches lay them out.
_EXPERTS = {
    f"*expert*.{name}": _ROWS if name in ("w2", "down_proj") else _COLUMNS
    for name in ("w1", "w2", "w3", "gate_proj", "up_proj", "down_proj")
}


class Sharding(NamedTuple):
    cuts: dict[str, Cut]  # by parameter
    summed: list[str]  # the linear layers whose output is a term of a sum
    attentions: dict[str, KVCacheSpec]  # by module, with this shard's heads


def shard_counts(structure: ModelStructure) -> list[int]:
    """With fewer KV heads than shards, each is held by several."""
    groups = structure.spec.cache_groups
    return [
        count
        for count in range(1, groups[0].heads + 1)
        if all(not g.heads % count and not (g.kv_heads % count and count % g.kv_heads) for g in groups)
    ]


def local_heads(group: KVCacheSpec, shards: int) -> tuple[int, int]:
    return group.heads // shards, ceil_div(group.kv_heads, shards)


def plan_shard(structure: ModelStructure, shard: int, shards: int) -> Sharding:
    if shards not in (counts := shard_counts(structure)):
        first = structure.spec.cache_groups[0]
        raise ConfigError(
            f"--num-shard {shards} cannot share out {first.heads} heads with {first.kv_heads} KV heads: "
            f"give one of {', '.join(map(str, counts))}, or use --pipeline-parallel-size."
        )
    sharding = Sharding({}, [], {})
    for block, layers in _blocks(structure).items():
        styles = [_style(structure, layer.name) for layer in layers]
        is_known = set(styles) <= {_COLUMNS, _ROWS, _QKV, _HALVES} and styles.count(_ROWS) == 1 < len(styles)
        if is_known:
            last = layers[styles.index(_ROWS)]
            group = structure.attention_of(block)
            for layer, style in zip(layers, styles, strict=True):
                sections = _sections(layer, style, last.inputs, group)
                _add_cuts(sharding, layer, style, _spans(sections, shard, shards))
            if group is not None:
                sharding.attentions[block] = group
    if len(sharding.attentions) < structure.spec.layers:
        raise ConfigError(
            f"--num-shard cannot be honoured: transformers has no plan to share out the attention of "
            f"{structure.family} models. Use --pipeline-parallel-size or --data-parallel-size."
        )
    for name in (
        f"{structure.table_name}.weight",
        f"{structure.head_name}.weight",
        f"{structure.head_name}.bias",
    ):
        if name in structure.parameters:
            sharding.cuts[name] = Cut(0, (vocabulary_span(structure.parameters[name][0], shard, shards),))
    return sharding


def _blocks(structure: ModelStructure) -> dict[str, list[LinearSpec]]:
    blocks = defaultdict(list)
    for linear in structure.spec.linears:
        if linear.in_layer:
            blocks[linear.name.rpartition(".")[0]].append(linear)
    return blocks


def _style(structure: ModelStructure, name: str) -> str | None:
    plan = _EXPERTS | {f"*.{key}": style for key, style in structure.tensor_plan.items()}
    plans = _OWN_PLANS.get(structure.family, {}), plan
    return next((style for each in plans for key, style in each.items() if fnmatchcase(name, key)), None)


def _sections(
    layer: LinearSpec, style: str | None, inner: int, group: KVCacheSpec | None
) -> list[tuple[int, int]]:
    """What the axis to be cut is made of, as counts and sizes of units that must stay whole."""
    if group is None:
        return [(inner, 1)] * (2 if style == _HALVES else 1)
    keys = (group.kv_heads, group.head_dim)
    if style == _QKV:
        return [(group.heads, group.head_dim), keys, keys]
    size = layer.inputs if style == _ROWS else layer.outputs
    return [keys] if size == group.kv_heads * group.head_dim else [(group.heads, size // group.heads)]


def _spans(sections: list[tuple[int, int]], shard: int, shards: int) -> tuple[range, ...]:
    spans, offset = [], 0
    for count, unit in sections:
        start = count * shard // shards
        end = max(count * (shard + 1) // shards, start + 1)
        spans.append(range(offset + start * unit, offset + end * unit))
        offset += count * unit
    return tuple(spans)


def _add_cuts(sharding: Sharding, layer: LinearSpec, style: str | None, spans: tuple[range, ...]) -> None:
    if style != _ROWS:
        sharding.cuts.update(dict.fromkeys((f"{layer.name}.weight", f"{layer.name}.bias"), Cut(0, spans)))
        return
    sharding.cuts[f"{layer.name}.weight"] = Cut(1, spans)
    sharding.summed.append(layer.name)
