"""Which slice of each weight a shard holds.

A block, such as an attention or an MLP, has its first layers cut by outputs and its last by inputs. Each
shard then computes a term of the block's result, and one sum joins them.
"""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import NamedTuple

from tgi_protocol.errors import ConfigError
from tgi_server.model.anatomy import Anatomy
from tgi_server.model.share import Cut
from tgi_server.plan.facts import CacheGroup, LinearFacts
from tgi_server.plan.limits import ceil_div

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
    attentions: dict[str, CacheGroup]  # by module, with this shard's heads


def shard_counts(anatomy: Anatomy) -> list[int]:
    """With fewer KV heads than shards, each is held by several."""
    groups = anatomy.facts.cache_groups
    return [
        count
        for count in range(1, groups[0].heads + 1)
        if all(not g.heads % count and not (g.kv_heads % count and count % g.kv_heads) for g in groups)
    ]


def local_heads(group: CacheGroup, shards: int) -> tuple[int, int]:
    return group.heads // shards, ceil_div(group.kv_heads, shards)


def vocabulary_span(size: int, shard: int, shards: int) -> range:
    """All are of one length, so the last may overlap the one before."""
    length = ceil_div(size, shards)
    return range(start := min(shard * length, size - length), start + length)


def plan_shard(anatomy: Anatomy, shard: int, shards: int) -> Sharding:
    if shards not in (counts := shard_counts(anatomy)):
        first = anatomy.facts.cache_groups[0]
        raise ConfigError(
            f"--num-shard {shards} cannot share out {first.heads} heads with {first.kv_heads} KV heads: "
            f"give one of {', '.join(map(str, counts))}, or use --pipeline-parallel-size."
        )
    sharding = Sharding({}, [], {})
    for block, layers in _blocks(anatomy).items():
        styles = [_style(anatomy, layer.name) for layer in layers]
        is_known = set(styles) <= {_COLUMNS, _ROWS, _QKV, _HALVES} and styles.count(_ROWS) == 1 < len(styles)
        if is_known:
            last = layers[styles.index(_ROWS)]
            group = anatomy.attention_of(block)
            for layer, style in zip(layers, styles, strict=True):
                sections = _sections(layer, style, last.inputs, group)
                _add_cuts(sharding, layer, style, _spans(sections, shard, shards))
            if group is not None:
                sharding.attentions[block] = group
    if len(sharding.attentions) < anatomy.facts.layers:
        raise ConfigError(
            f"--num-shard cannot be honoured: transformers has no plan to share out the attention of "
            f"{anatomy.family} models. Use --pipeline-parallel-size or --data-parallel-size."
        )
    for name in (f"{anatomy.table_name}.weight", f"{anatomy.head_name}.weight", f"{anatomy.head_name}.bias"):
        if name in anatomy.parameters:
            sharding.cuts[name] = Cut(0, (vocabulary_span(anatomy.parameters[name][0], shard, shards),))
    return sharding


def _blocks(anatomy: Anatomy) -> dict[str, list[LinearFacts]]:
    blocks = defaultdict(list)
    for linear in anatomy.facts.linears:
        if linear.in_layer:
            blocks[linear.name.rpartition(".")[0]].append(linear)
    return blocks


def _style(anatomy: Anatomy, name: str) -> str | None:
    plan = _EXPERTS | {f"*.{key}": style for key, style in anatomy.tensor_plan.items()}
    plans = _OWN_PLANS.get(anatomy.family, {}), plan
    return next((style for each in plans for key, style in each.items() if fnmatchcase(name, key)), None)


def _sections(
    layer: LinearFacts, style: str | None, inner: int, group: CacheGroup | None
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


def _add_cuts(sharding: Sharding, layer: LinearFacts, style: str | None, spans: tuple[range, ...]) -> None:
    if style != _ROWS:
        sharding.cuts.update(dict.fromkeys((f"{layer.name}.weight", f"{layer.name}.bias"), Cut(0, spans)))
        return
    sharding.cuts[f"{layer.name}.weight"] = Cut(1, spans)
    sharding.summed.append(layer.name)
