"""The cost model: a formula for the work of each bucket, and the time that a device's rates give for it.

It counts the FLOPs of matrix products, the bytes that they and all copies move, the launches, and the bytes
that ranks exchange. It takes elementwise operators to be fused into those. The `cost` benchmark counts the
same things in the operator trace of the real step, and a test holds the formula to those counts.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tgi_server.planner.attention_shapes import SINK_COLUMNS, block_list, query_tiles
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import Limits
from tgi_server.planner.recurrent_shapes import scan_shape, state_rows
from tgi_server.planner.specs import (
    CACHE_SCALE_BYTES,
    DTYPE_BYTES,
    DeviceSpec,
    KVCacheSpec,
    LinearSpec,
    ModelSpec,
    Rates,
    StateSpec,
)

_FLOAT32 = 4
_OPERATORS_PER_LAYER = 60  # in eager execution, each is a launch


class Work(Struct, frozen=True, gc=False):
    """What one rank does in a step, or in a part of one."""

    flops: float = 0
    bytes: float = 0  # read from or written to the device's memory
    launches: float = 0
    fp8_flops: float = 0
    sent_bytes: float = 0  # to each other rank

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops,
            self.bytes + other.bytes,
            self.launches + other.launches,
            self.fp8_flops + other.fp8_flops,
            self.sent_bytes + other.sent_bytes,
        )

    def __mul__(self, times: float) -> "Work":
        return Work(
            self.flops * times,
            self.bytes * times,
            self.launches * times,
            self.fp8_flops * times,
            self.sent_bytes * times,
        )

    def seconds(self, rates: Rates) -> float:
        """Returns the time at the peak rates, with no overlap between computing, moving and launching."""
        return (
            self.flops / rates.flops
            + self.fp8_flops / rates.fp8_flops
            + self.bytes / rates.memory_bytes
            + self.launches * rates.launch_seconds
            + self.sent_bytes / rates.link_bytes
        )


class CostModel(Struct, frozen=True, kw_only=True):
    """Estimates the time of a step from its bucket. Make one with `cost_model`."""

    rates: Rates
    limits: Limits
    groups: tuple[KVCacheSpec, ...]
    attention: Literal["flat", "padded", "in place"]
    keeps_scores: bool
    itemsize: int  # of the activations
    cache_itemsize: int
    multiplies_fp8_cache: bool
    per_step: dict[str, Work]  # by the kind of bucket, like the next
    per_token: dict[str, Work]
    expert_bytes: float  # the weights of all the experts, which a step reads only if a token goes to them
    expert_share: float  # of the experts, those that one token goes to
    states: tuple[tuple[StateSpec, int], ...]  # each shape of recurrent state, and how often it occurs

    def seconds(self, bucket: Bucket) -> float:
        return self.work(bucket).seconds(self.rates)

    def work(self, bucket: Bucket) -> Work:
        work = self.per_step[bucket.kind] + self.per_token[bucket.kind] * bucket.tokens
        if bucket.kind == "sample":
            return work
        if self.expert_bytes:  # the expected share of them, if tokens choose at random
            work += Work(bytes=self.expert_bytes * (1 - (1 - self.expert_share) ** bucket.tokens))
        for state, count in self.states:
            work += _recurrence(bucket, state) * count
        # Attention in place skips the padding blocks, so its work is the same in every bucket.
        for group in () if self.attention == "in place" else self.groups:
            work += self._attention(bucket, group) * len(group.layers)
        return work

    def block_copy(self, group: KVCacheSpec) -> Work:
        """Returns the work of one copy that compacts a layer group's cache: a gather and a scatter."""
        block = self.limits.block_size * group.cached_heads * group.head_dim * self.cache_itemsize
        return Work(bytes=4 * self.limits.compaction_blocks * block * len(group.cached_layers), launches=1)

    def _attention(self, bucket: Bucket, group: KVCacheSpec) -> Work:
        """Returns the work of one layer's attention, including the write to its cache."""
        width = group.cached_heads * group.head_dim  # a token's keys and values
        write = Work(bytes=2 * bucket.tokens * width * self.cache_itemsize)
        if self.attention == "padded":
            keys, rows = self.limits.row_width(bucket.blocks), bucket.tokens if bucket.kind == "decode" else 1
            flops = 4 * bucket.tokens * keys * group.heads * group.head_dim
            return write + Work(flops, 5 * rows * keys * width * self.itemsize)  # two copies and a read
        return write + (self._decode if bucket.kind == "decode" else self._prefill)(bucket, group)

    def _decode(self, bucket: Bucket, group: KVCacheSpec) -> Work:
        size, (sliced, gathered, shared) = self.limits.block_size, block_list(bucket, group, self.limits)
        listed, block = sliced + gathered, 2 * size * group.kv_heads * group.head_dim
        rows, query, scores = bucket.tokens, group.heads * group.head_dim, group.heads * size
        stored = group.cached_heads / (2 * group.kv_heads)  # both products read the same latents
        in_fp8 = self.multiplies_fp8_cache and not group.float32_scores
        operand = 1 if in_fp8 else self.itemsize  # the size of a value that the products read
        per_value: float = operand
        if self.cache_itemsize != operand:  # keys and values are converted before the products
            per_value += (self.cache_itemsize + operand) * stored
        if group.float32_scores and self.itemsize != _FLOAT32:  # and so are the keys, to float32
            per_value += _FLOAT32
        scales = CACHE_SCALE_BYTES / group.head_dim * (self.cache_itemsize == 1)
        copied = 2 * (gathered + shared) * (self.cache_itemsize + scales) * stored
        moved = block * ((listed + shared) * (per_value + scales) + copied)
        # An entry has a copy of its row's query, and a partial output that a product sums.
        own = listed * (1 + bucket.drafts)
        entries, attended = own + rows * bool(shared), own + rows * shared
        if bucket.drafts and group.kv_heads > 1:  # the queries are copied side by side, and the outputs apart
            moved += 2 * own * query * (operand + self.itemsize)
        parts = 1 + bool(sliced) + bool(shared)
        moved += (3 * entries * query + attended * scores) * operand
        moved += ((2 * entries + parts * rows) * query + attended * scores) * self.itemsize
        products, sums = 4 * query * attended * size, 2 * query * entries * rows
        return Work(sums, moved, fp8_flops=products) if in_fp8 else Work(sums + products, moved)

    def _prefill(self, bucket: Bucket, group: KVCacheSpec) -> Work:
        tiles = query_tiles(bucket, group, self.limits, self.keeps_scores)
        full, cached = group.expanded(), group.cached_heads * group.head_dim
        query, width = full.heads * full.head_dim, full.cached_heads * full.head_dim
        pairs = sum(queries * keys for queries, keys in tiles.planes)
        keys = sum(keys for _, keys in tiles.planes)
        values = 2 * bucket.tokens * query + keys * width
        values += 0 if tiles.is_causal else pairs  # the mask
        if tiles.context:  # it is joined with the step's own keys and values
            values += 2 * (tiles.context + bucket.tokens) * cached
        flops = 0
        if latent := group.latent:  # the step's own tokens are counted with the linear layers
            projected = group.heads * (latent.key_dim + latent.value_dim)
            flops = 2 * tiles.context * latent.rank * projected
            values += tiles.context * (2 * latent.rank + projected)
            # The keys are joined with their rotated part, and narrower values are padded.
            values += (tiles.context + bucket.tokens) * width * (1 + (latent.value_dim < full.head_dim))
        if self.keeps_scores or group.changes_scores:
            values += 2 * pairs * group.heads
        elif tiles.is_causal:
            pairs //= 2
        if group.has_sinks and not (self.keeps_scores or group.softcap):
            # The fused operator's inputs are copied, to add the sinks' columns and their key.
            query += group.heads * SINK_COLUMNS
            values += 2 * bucket.tokens * query + 3 * keys * width
            values += 2 * (bucket.tokens * query if tiles.is_causal else pairs)
        return Work(
            flops + 4 * pairs * query,
            values * self.itemsize + 2 * tiles.context * cached * self.cache_itemsize,
        )


def cost_model(model: ModelSpec, device: DeviceSpec, limits: Limits, tensor_size: int = 1) -> CostModel:
    """Returns the cost model of one rank, whose part of the model is `model`."""
    itemsize = DTYPE_BYTES[device.activation_dtype]
    # Without a fused operator, static shapes make every expert run on every token.
    routes = device.routes_experts and model.experts and model.experts_per_token
    share = model.experts_per_token / model.experts if routes else 1
    experts = [linear for linear in model.linears if routes and ".experts." in linear.name]
    routed = {linear.name for linear in experts}
    dense = [linear for linear in model.linears if linear.in_layer and linear.name not in routed]
    head = [linear for linear in model.linears if not linear.in_layer]

    # A ring sends 2 / n of an all-reduce's bytes over each link, and 1 / n of an all-gather's.
    sums, gathers = (2 * model.layers + 1, 1) if tensor_size > 1 else (0, 0)
    layers = _token_work(dense, device) + _token_work(experts, device) * share
    layers += Work(sent_bytes=sums * model.hidden_size * itemsize * 2 / tensor_size)
    logits = _token_work(head, device) + Work(sent_bytes=gathers * model.vocab_size * itemsize / tensor_size)

    def per_step(kind: str, linears: list[LinearSpec], regions: int, collectives: int) -> Work:
        # Outside a captured graph, a collective is a launch, and it cuts its region in two.
        launches = 1 if kind in device.graph_kinds else regions + 2 * collectives
        converted = _conversion_bytes(linears if kind == "sample" else linears + experts, device)
        return Work(bytes=_product_bytes(linears, device) + converted, launches=launches)

    # Around the layers come the upload, the embedding, and the saving of the hidden states.
    regions = 3 + model.layers * (_OPERATORS_PER_LAYER if device.execution == "eager" else 1)
    return CostModel(
        rates=device.rates,
        limits=limits,
        groups=model.cache_groups,
        attention="in place" if device.attends_in_place else "padded" if model.uses_fallback else "flat",
        keeps_scores=device.prefill_keeps_scores,
        itemsize=itemsize,
        cache_itemsize=DTYPE_BYTES[device.cache_dtype],
        multiplies_fp8_cache=device.multiplies_fp8_cache,
        per_step={
            "prefill": per_step("prefill", dense, regions, sums),
            "decode": per_step("decode", dense, regions, sums),
            "sample": per_step("sample", head, 3, gathers),
        },
        per_token={"prefill": layers, "decode": layers, "sample": logits},
        expert_bytes=_product_bytes(experts, device),
        expert_share=share,
        states=tuple(Counter(replace(state, layer=0) for state in model.states).items()),
    )


def _recurrence(bucket: Bucket, state: StateSpec) -> Work:
    """Returns the work of one recurrent operator. A scan is counted as the delta rule's, which is larger."""
    work = Work(bytes=4 * state_rows(bucket) * state.bytes)  # a gather and a scatter
    if state.kind == "convolution":
        return work + Work(bytes=2 * bucket.tokens * (state.bytes + 2 * state.shape[1] * _FLOAT32))
    heads, key_dim, value_dim = state.shape
    if bucket.kind == "decode":
        return work + Work(4 * heads * key_dim * value_dim, state.bytes) * bucket.tokens
    tiles, length = scan_shape(bucket)
    pair = 6 * key_dim + 4 * value_dim + 4 * length * (length.bit_length() - 1)
    token = Work(
        flops=6 * key_dim * value_dim + length * pair,
        bytes=(14 * (key_dim + value_dim) + 6 * length * length.bit_length()) * _FLOAT32,
    )
    return work + (token * (heads * length) + Work(bytes=7 * state.bytes)) * tiles


def _product_bytes(linears: Iterable[LinearSpec], device: DeviceSpec) -> int:
    """Returns the size of the weights as the products read them."""
    if device.quantization.product == "dequantized":
        return sum(each.inputs * each.outputs for each in linears) * DTYPE_BYTES[device.linear_dtype]
    return sum(map(device.linear_bytes, linears))


def _conversion_bytes(linears: Iterable[LinearSpec], device: DeviceSpec) -> int:
    """Returns what a step moves to dequantize weights, if no compiler fuses that into the products."""
    if device.quantization.product != "dequantized":
        return 0
    quantized = [each for each in linears if each.name in device.quantization.linears]
    return sum(map(device.linear_bytes, quantized)) + _product_bytes(quantized, device)


def _token_work(linears: list[LinearSpec], device: DeviceSpec) -> Work:
    """Returns the work that one more token adds to these linear layers."""
    in_fp8 = device.quantization.linears if device.quantization.product == "fp8" else frozenset()
    return Work(
        flops=sum(2 * each.inputs * each.outputs for each in linears if each.name not in in_fp8),
        fp8_flops=sum(2 * each.inputs * each.outputs for each in linears if each.name in in_fp8),
        bytes=sum(each.inputs + each.outputs for each in linears) * DTYPE_BYTES[device.activation_dtype],
    )
