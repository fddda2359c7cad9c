"""Decides which slice of each weight a tensor-parallel rank holds.

In a block, such as an attention or an MLP, the first linear layers are column-parallel (split by outputs) and
the last is row-parallel (split by inputs). Each rank computes a partial result, and one all-reduce sums them.
With expert parallelism, a rank has some of the experts whole, and the same all-reduce sums their outputs.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import NamedTuple

from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.layers.tensor_parallel import vocabulary_span
from tgi_server.model.mixers import NORM, OUTPUT_PROJECTION, Mixer, Sections
from tgi_server.model.partition import TensorSlice
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.specs import MXFP4_GROUP_SIZE, KVCacheSpec, LinearSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError

_COLWISE, _ROWWISE = "colwise", "rowwise"
_QKV, _GATE_UP = "fused_qkv", "fused_gate_up"
_LATENT = "mla_kv_a_proj"  # latent attention's projection, which all the heads read
# For families where transformers has no plan, or one that gathers a fused layer's output and so does not
# split the heads.
_FAMILY_PLANS = {
    "bloom": {
        "*.query_key_value": _COLWISE,
        "*.dense_h_to_4h": _COLWISE,
        "*.dense": _ROWWISE,
        "*.dense_4h_to_h": _ROWWISE,
    },
    "gpt2": {"*.c_attn": _QKV, "*.c_fc": _COLWISE, "*.c_proj": _ROWWISE},
    "mpt": {"*.Wqkv": _QKV},
    "phi3": {"*.qkv_proj": _QKV, "*.gate_up_proj": _GATE_UP, "*.o_proj": _ROWWISE, "*.down_proj": _ROWWISE},
}
# The experts' layers, as the patches lay them out.
_EXPERTS = {
    f"*expert*.{name}": _ROWWISE if name in ("w2", "down_proj") else _COLWISE
    for name in ("w1", "w2", "w3", "gate_proj", "up_proj", "down_proj")
}
# Where a family's plan is silent or gathers its outputs, these names are split. Each family of transformers
# is tested on two ranks, so that this does not apply to a model with its own code.
_USUAL_NAMES = {
    **{f"*.{name}_proj": _COLWISE for name in ("q", "k", "v", "g", "gate", "up", "q_b", "kv_b")},
    **{f"*.{name}_proj": _ROWWISE for name in ("o", "out", "down")},
    "*.kv_a_proj_with_mqa": _LATENT,
    "*.fc1": _COLWISE,
    "*.fc2": _ROWWISE,
    "*.shared_mlp.input_linear": _GATE_UP,
    "*.shared_mlp.output_linear": _ROWWISE,
}
EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")


class TensorParallelPlan(NamedTuple):
    """One tensor-parallel rank's part of a model."""

    slices: dict[str, TensorSlice]  # by parameter name
    row_parallel_layers: list[str]  # the row-parallel layers, whose outputs must be all-reduced
    attentions: dict[str, KVCacheSpec]  # the attention modules that are split, with their unsplit specs
    parallel_norms: list[str]  # the norms whose channels lie on all the ranks
    mixer_sizes: dict[str, dict[str, int]]  # the recurrent mixers that are split, with this rank's sizes
    experts: range | None = None  # with expert parallelism, the experts that the rank has in each layer


def valid_tp_sizes(structure: ModelStructure) -> list[int]:
    """Returns the sizes that divide the heads. KV heads are replicated if there are fewer than ranks."""
    groups = structure.spec.cache_groups
    return [
        count
        for count in range(1, groups[0].heads + 1)
        if all(not g.heads % count and not (g.kv_heads % count and count % g.kv_heads) for g in groups)
    ]


def local_heads(group: KVCacheSpec, tp_size: int) -> tuple[int, int]:
    """Returns one rank's number of query heads, and of KV heads."""
    return group.heads // tp_size, ceil_div(group.kv_heads, tp_size)


def splits_evenly(structure: ModelStructure, layout: ParallelLayout) -> bool:
    """Returns whether every rank's slices have the same sizes. Those of heads and of the vocabulary do."""
    spec = structure.spec
    sizes = {
        linear.inputs // _split_unit(spec, linear, linear.inputs)
        for linear in spec.linears
        if linear.in_layer
    } | {spec.experts * (layout.splits_experts or spec.norms_experts)}
    return not any(size % layout.tensor for size in sizes)


def plan_tensor_parallel(structure: ModelStructure, rank_info: RankInfo) -> TensorParallelPlan:
    """Returns the part of the model that a rank holds. A block with no known plan stays whole."""
    tp_rank, tp_size = rank_info.tensor_rank, rank_info.parallel.tensor
    sharding = TensorParallelPlan({}, [], {}, [], {}, _local_experts(structure, rank_info))
    if tp_size == 1:
        return sharding
    if not structure.attentions:
        raise ConfigError(
            "--num-shard cannot be honoured: this model has no attention heads. Use --data-parallel-size."
        )
    if tp_size not in (sizes := valid_tp_sizes(structure)):
        first = structure.spec.cache_groups[0]
        raise ConfigError(
            f"--num-shard {tp_size} cannot split {first.heads} heads with {first.kv_heads} KV heads: "
            f"give one of {', '.join(map(str, sizes))}, or use --pipeline-parallel-size."
        )
    style_of, spans_of = cache(partial(_style, structure)), cache(_spans)
    for name, mixer in structure.mixers.items():
        if mixer.splits_over(tp_size):
            _split_mixer(sharding, name, mixer, partial(spans_of, tp_rank=tp_rank, tp_size=tp_size))
    for block, layers in _blocks(structure).items():
        if block in structure.mixers or (sharding.experts and EXPERT_NUMBER.search(f"{block}.")):
            continue
        styles = [style_of(EXPERT_NUMBER.sub(".experts.0.", layer.name)) for layer in layers]
        if _LATENT in styles:  # every rank has the whole of the projections into the latents
            split = [index for index, style in enumerate(styles) if style not in (_LATENT, None)]
            layers, styles = [layers[index] for index in split], [styles[index] for index in split]
        is_known = set(styles) <= {_COLWISE, _ROWWISE, _QKV, _GATE_UP}
        if not (is_known and styles.count(_ROWWISE) == 1 < len(styles)):
            continue
        inner_size, group = layers[styles.index(_ROWWISE)].inputs, structure.attention_of(block)
        if (norms := _norms_to_split(structure, block, inner_size, group)) is None:
            continue
        unit = _split_unit(structure.spec, layers[0], inner_size)
        if group is None and inner_size < tp_size * unit:
            continue
        for layer, style in [*zip(layers, styles, strict=True), *((norm, _COLWISE) for norm in norms)]:
            sections = _sections(layer, style, inner_size, group, unit)
            _add_slices(sharding, layer.name, style, spans_of(tuple(sections), tp_rank, tp_size))
        sharding.parallel_norms.extend(norm.name for norm in norms)
        if group is not None:
            sharding.attentions[block] = group
            if structure.parameters.get(f"{block}.sinks") == (group.heads,):
                heads = spans_of(((group.heads, 1),), tp_rank, tp_size)
                sharding.slices[f"{block}.sinks"] = TensorSlice(0, heads)
    if len(sharding.attentions) < len(structure.attentions):
        raise ConfigError(
            "--num-shard cannot be honoured: there is no tensor-parallel plan for the attention of "
            f"{structure.family} models. Use --pipeline-parallel-size or --data-parallel-size."
        )
    for name in (
        f"{structure.embedding_name}.weight",
        f"{structure.lm_head_name}.weight",
        f"{structure.lm_head_name}.bias",
    ):
        if name in structure.parameters:
            sharding.slices[name] = TensorSlice(
                0, (vocabulary_span(structure.parameters[name][0], tp_rank, tp_size),)
            )
    return sharding


def _norms_to_split(
    structure: ModelStructure, block: str, inner_size: int, group: KVCacheSpec | None
) -> list[LinearSpec] | None:
    """Returns an attention's norms over all its heads, as layers with those outputs.

    Returns None if the block combines its channels in any other way, and so cannot be split.
    """
    reduced = structure.reduced_widths.get(EXPERT_NUMBER.sub(".experts.0.", f"{block}.").rstrip("."), set())
    if group is None:
        return None if inner_size in reduced else []
    if group.latent is not None:  # its norms are over the latents, which every rank has whole
        return []
    widths = {count * group.head_dim for count in (group.heads, group.kv_heads) if count > 1}
    norms = [
        LinearSpec(name=name, outputs=width, inputs=1, in_layer=True)
        for name, width in structure.attention_norms.items()
        if name.rpartition(".")[0] == block and width in widths
    ]
    return norms if reduced & widths <= {norm.outputs for norm in norms} else None


def _local_experts(structure: ModelStructure, rank_info: RankInfo) -> range | None:
    spec, layout = structure.spec, rank_info.parallel
    if not (layout.splits_experts or (spec.norms_experts and layout.tensor > 1)):
        return None
    if not spec.experts_per_token or spec.experts < layout.tensor:
        raise ConfigError(
            f"--enable-expert-parallel cannot be honoured: the model has {spec.experts or 'no'} experts to "
            f"divide among {layout.tensor} ranks. Remove it."
        )
    return _spans(((spec.experts, 1),), rank_info.tensor_rank, layout.tensor)[0]


def _split_mixer(
    sharding: TensorParallelPlan, name: str, mixer: Mixer, spans_of: Callable[[Sections], tuple[range, ...]]
) -> None:
    for owner, sections in mixer.tensors.items():
        style = _ROWWISE if owner == OUTPUT_PROJECTION else _COLWISE
        _add_slices(sharding, f"{name}.{owner}", style, spans_of(sections))
    sharding.parallel_norms.extend([f"{name}.{NORM}"] * mixer.has_whole_norm)
    sharding.mixer_sizes[name] = {key: sum(map(len, spans_of(each))) for key, each in mixer.sizes.items()}


def _blocks(structure: ModelStructure) -> dict[str, list[LinearSpec]]:
    """Groups the linear layers of the decoder layers by their parent module."""
    blocks = defaultdict(list)
    for linear in structure.spec.linears:
        if linear.in_layer:
            blocks[linear.name.rpartition(".")[0]].append(linear)
    return blocks


def _style(structure: ModelStructure, name: str) -> str | None:
    known = {
        f"*.{key}": each
        for key, each in structure.tensor_plan.items()
        if each in (_COLWISE, _ROWWISE, _LATENT)
    }
    usual = {} if structure.has_own_code else _USUAL_NAMES
    plans = _FAMILY_PLANS.get(structure.family, {}), _EXPERTS | known, usual
    return next((style for each in plans for key, style in each.items() if fnmatchcase(name, key)), None)


def _split_unit(spec: ModelSpec, layer: LinearSpec, size: int) -> int:
    """Returns the channels of an MLP that stay on one rank. An MXFP4 operator takes only whole groups."""
    is_mxfp4 = layer.is_stored_quantized and spec.stored_format and spec.stored_format.element == "fp4"
    return MXFP4_GROUP_SIZE if is_mxfp4 and not size % MXFP4_GROUP_SIZE else 1


def _sections(
    layer: LinearSpec, style: str | None, inner_size: int, group: KVCacheSpec | None, unit: int
) -> list[tuple[int, int]]:
    """Returns the sections of the axis to split, each as (number of units, unit size). Units stay whole."""
    if group is None:
        return [(inner_size // unit, unit)] * (2 if style == _GATE_UP else 1)
    group = group.expanded()  # the layers that are split have heads, and not the latent that is cached
    keys = (group.kv_heads, group.head_dim)
    if style == _QKV:
        return [(group.heads, group.head_dim), keys, keys]
    size = layer.inputs if style == _ROWWISE else layer.outputs
    return [keys] if size == group.kv_heads * group.head_dim else [(group.heads, size // group.heads)]


def _spans(sections: Sections, tp_rank: int, tp_size: int) -> tuple[range, ...]:
    """Returns this rank's range of each section."""
    spans, offset = [], 0
    for count, unit in sections:
        start = count * tp_rank // tp_size
        end = max(count * (tp_rank + 1) // tp_size, start + 1)
        spans.append(range(offset + start * unit, offset + end * unit))
        offset += count * unit
    return tuple(spans)


def _add_slices(sharding: TensorParallelPlan, name: str, style: str | None, spans: tuple[range, ...]) -> None:
    """Slices the weight and the bias of a layer, or else the parameter of this name."""
    if style != _ROWWISE:
        sharding.slices.update(dict.fromkeys((name, f"{name}.weight", f"{name}.bias"), TensorSlice(0, spans)))
        return
    sharding.slices[f"{name}.weight"] = TensorSlice(1, spans)
    sharding.row_parallel_layers.append(name)
