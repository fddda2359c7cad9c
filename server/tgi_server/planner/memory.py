"""Estimates the device memory that a model needs under given limits."""

from collections import Counter

from msgspec import Struct

from tgi_server.planner.attention_shapes import block_list, query_tiles
from tgi_server.planner.buckets import (
    SHARED_TOKENS,
    Bucket,
    largest_verify_bucket,
    max_context_blocks,
    max_fallback_blocks,
)
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.planner.recurrent_shapes import SPARE_STATES, scan_shape
from tgi_server.planner.specs import (
    CACHE_SCALE_BYTES,
    DTYPE_BYTES,
    TRAINING_HEAD_ROWS,
    DeviceSpec,
    KVCacheSpec,
    ModelSpec,
    StateSpec,
)

_FLOAT32 = 4
# How many tensors of each width are alive at the peak of a decoder layer, and of the sampler.
_LIVE_HIDDEN = 6
_LIVE_WIDEST = 2
_LIVE_SCAN_VALUES = 6
_LIVE_DEQUANTIZED = 6  # two joined weights, each with the temporaries of its conversion
_LIVE_LOGITS = 8
_LIVE_TRAINING_LOGITS = 4
# glibc unmaps a larger allocation when it is freed, and keeps a smaller one in its heap.
_MAX_HEAP_ALLOCATION = 32 * 2**20
# The LoRA weights, their gradients, the optimizer's two moments, and the temporaries of an update.
_OPTIMIZER_COPIES = 8
# The memory of a captured graph cannot be computed in advance. vllm-gaudi and TGI reserve 10% of what the
# weights leave free, and TGI gives 3 of those 10 points to prefill.
_GRAPH_PERCENT = {"prefill": 3, "decode": 7}
# Each of ten sampling stages keeps its logits for every bucket, and the buckets' rows add up to less than
# 3.5 times the largest.
_GRAPH_LOGITS = 35


class MemoryPlan(Struct, frozen=True, kw_only=True):
    """One rank's memory plan, in bytes. The field names are keys of `plan --json`."""

    weights: int
    kv_cache: int
    workspace: int  # the largest step's temporaries, and the fixed buffers
    graphs: int
    adapters: int
    training: int
    pooling: int  # the weights and the workspaces of the pooling models beside this one
    draft: int = 0  # the draft model's weights, KV cache and workspace, and a head's features
    runtime: int
    total: int
    available: int

    @property
    def fits(self) -> bool:
        return self.total <= self.available


def cache_bytes_per_token(model: ModelSpec, device: DeviceSpec) -> int:
    return sum(_group_bytes_per_token(group, device) for group in model.cache_groups)


def _group_bytes_per_token(group: KVCacheSpec, device: DeviceSpec) -> int:
    head = group.head_dim * DTYPE_BYTES[device.cache_dtype]
    head += CACHE_SCALE_BYTES * bool(device.quantization.cache_dtype)
    return len(group.cached_layers) * group.cached_heads * head


def plan_memory(limits: Limits, model: ModelSpec, device: DeviceSpec) -> MemoryPlan:
    weights = device.weight_bytes(model)
    blocks = [(each, limits.block_size * _group_bytes_per_token(each, device)) for each in model.cache_groups]
    kv_cache = sum(limits.pool_blocks(group) * block for group, block in blocks)
    spare = sum(limits.cache_blocks(group) * block for group, block in blocks) - kv_cache
    kv_cache += limits.num_states * model.state_bytes
    workspace = sum(_workspace_bytes(limits, model, device)) + spare + SPARE_STATES * model.state_bytes
    graphs = _graph_bytes(limits, model, device, weights)
    adapters = model.adapters.slots * adapter_parameters(model) * DTYPE_BYTES[device.activation_dtype]
    training = _training_bytes(limits, model, device)
    draft = _draft_bytes(limits, model, device) if model.draft else 0
    return MemoryPlan(
        weights=weights,
        kv_cache=kv_cache,
        workspace=workspace,
        graphs=graphs,
        adapters=adapters,
        training=training,
        pooling=device.pooling_bytes,
        draft=draft,
        runtime=device.runtime_bytes,
        total=weights
        + kv_cache
        + workspace
        + graphs
        + adapters
        + training
        + device.pooling_bytes
        + draft
        + device.runtime_bytes,
        available=device.available_bytes,
    )


def feature_bytes_per_token(model: ModelSpec, device: DeviceSpec) -> int:
    """Returns what the target keeps of each cached token for a draft head, if it has one."""
    draft = model.draft
    return draft.model.hidden_size * DTYPE_BYTES[device.dtype] if draft and draft.head else 0


def feature_blocks(limits: Limits, model: ModelSpec) -> int:
    """Returns the blocks of those features. After the pool's come a row for each slot, and a spare one."""
    spare = ceil_div(limits.max_batch_size + 1, limits.block_size)
    return limits.pool_blocks(model.cache_groups[model.feature_group]) + spare


def _draft_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    """Returns all that a draft model adds. Its graphs, but for the sampler's, share the target's reserve."""
    draft = device.with_draft(model)
    own = plan_memory(limits, *draft)
    size = own.weights + own.kv_cache + own.workspace + _sampler_graph_bytes(limits, model, device)
    # The two models' steps take turns, so the larger one's temporaries are enough.
    both = (model, device), draft
    size -= min(_workspace_bytes(limits, *each)[1] for each in both)
    size -= min(_freed_heap_bytes(limits, *each) for each in both)  # they share one heap too
    if model.draft and model.draft.head:
        size += feature_blocks(limits, model) * limits.block_size * feature_bytes_per_token(model, device)
        # A step holds the hidden states that they are made from, and a copy of them side by side.
        states = 2 * len(model.draft.head.layers) * limits.max_batch_prefill_tokens * model.hidden_size
        size += states * DTYPE_BYTES[device.activation_dtype]
    return size


def adapter_parameters(model: ModelSpec) -> int:
    """Returns the size of an adapter of the largest rank, on all the layers that have LoRA slots."""
    rank = model.adapters.rank
    return rank and rank * sum(linear.inputs + linear.outputs for linear in model.adapted_linears)


def rope_table_positions(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    """Returns the rows of RoPE's tables, or 0 if none is needed. A position is its own largest angle."""
    positions = max(limits.max_total_tokens, model.adapters.training_tokens)
    return positions if device.max_angle is not None and positions > device.max_angle else 0


def _training_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    """Returns the memory of a fine-tuning job of the largest rank, on every layer."""
    if not (tokens := model.adapters.training_tokens):
        return 0
    itemsize = DTYPE_BYTES[device.activation_dtype]
    # The backward pass needs each linear layer's input (in float32) and output, and the norms' values.
    widths = sum(each.inputs * _FLOAT32 + each.outputs * itemsize for each in model.linears if each.in_layer)
    saved_per_token = widths + _LIVE_HIDDEN * model.layers * model.hidden_size * _FLOAT32
    heads = sum(len(group.layers) * group.heads for group in model.cache_groups)
    scores = heads * tokens * (itemsize + _FLOAT32) * (not device.attends_in_place)
    unpacked = max(linear.inputs * linear.outputs for linear in model.linears) * _FLOAT32
    head = _LIVE_TRAINING_LOGITS * TRAINING_HEAD_ROWS * model.vocab_size * _FLOAT32
    rows = tokens + limits.max_batch_prefill_tokens * model.adapters.shares_passes
    # Every tensor-parallel rank trains the whole adapter.
    optimizer = _OPTIMIZER_COPIES * (adapter_parameters(model) + model.adapters.remote_parameters) * _FLOAT32
    return rows * saved_per_token + tokens * scores + unpacked + head + optimizer


def _graph_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec, weights: int) -> int:
    free = max(device.available_bytes - weights - device.pooling_bytes, 0)
    reserve = free * sum(_GRAPH_PERCENT.get(kind, 0) for kind in device.graph_kinds) // 100
    return reserve + _sampler_graph_bytes(limits, model, device)


def _sampler_graph_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    is_captured = "sample" in device.graph_kinds
    return is_captured * _GRAPH_LOGITS * limits.max_decode_rows * model.vocab_size * _FLOAT32


def _logits_bytes(limits: Limits, model: ModelSpec) -> int:
    return (limits.max_decode_rows + 1) * model.vocab_size * _FLOAT32


def _freed_heap_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    """Returns what the heap keeps, as the freed temporaries of one sampling bucket fit the next one badly."""
    return device.computes_on_host * _LIVE_LOGITS * min(_logits_bytes(limits, model), _MAX_HEAP_ALLOCATION)


def _workspace_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> tuple[int, int]:
    """Returns the sizes of the fixed buffers, and of the largest step's temporaries."""
    itemsize = DTYPE_BYTES[device.activation_dtype]
    tokens = max(limits.max_batch_prefill_tokens, limits.max_decode_rows)
    logits = _logits_bytes(limits, model)
    buffers = tokens * model.hidden_size * itemsize + logits  # final hidden states, penalty counts
    buffers += rope_table_positions(limits, model, device) * model.rope_bytes_per_position
    buffers += _freed_heap_bytes(limits, model, device)
    layer = tokens * (_LIVE_HIDDEN * model.hidden_size + _LIVE_WIDEST * model.widest_activation) * itemsize
    if device.quantization.linears:
        layer += _quantization_bytes(model, device, tokens)
    if device.routes_experts and device.computes_on_host:
        layer += tokens * model.experts_per_token * _expert_values(model) * itemsize
    if model.uses_fallback:
        layer += _fallback_bytes(limits, model, itemsize)
    elif not device.attends_in_place:
        layer += _flat_attention_bytes(limits, model, device)
    layer += max((_recurrent_bytes(limits, state) for state in model.states), default=0)
    if model.vision:
        deepstack = tokens * model.hidden_size * model.vision.deepstack_layers * itemsize
        buffers += tokens * model.hidden_size * itemsize + deepstack
        largest = max(model.vision.buckets(limits.max_input_tokens), default=1)
        layer = max(layer + deepstack, largest * model.vision.workspace_values * _FLOAT32)
    return buffers, max(layer, _LIVE_LOGITS * logits)


def _quantization_bytes(model: ModelSpec, device: DeviceSpec, tokens: int) -> int:
    """Returns the workspace of a quantized layer's product."""
    itemsize = DTYPE_BYTES[device.activation_dtype]
    if device.quantization.product != "dequantized":  # an input's absolute values, and its quantized copy
        return tokens * model.widest_activation * (itemsize + 1)
    largest, experts = 0, Counter[str]()
    for linear in model.linears:
        if linear.name in device.quantization.linears:
            largest = max(largest, size := linear.outputs * linear.inputs)
            block, is_expert, _ = linear.name.partition(".experts.")
            experts[block] += size * bool(is_expert)
    # A fused operator needs all of a layer's experts at once.
    fused = max(experts.values(), default=0) * device.routes_experts
    return (_LIVE_DEQUANTIZED * largest + fused) * itemsize


def _expert_values(model: ModelSpec) -> int:
    """Returns the values that grouped products hold for one expert of one token.

    Each projection's output is alive beside its activated or weighted copy.
    """
    experts = (linear for linear in model.linears if ".experts." in linear.name)
    return 2 * sum({linear.name.rpartition(".")[2]: linear.outputs for linear in experts}.values())


def _recurrent_bytes(limits: Limits, state: StateSpec) -> int:
    """Returns the workspace of one recurrent operator: copies of its states, and of its tokens' values."""
    tiles, length = scan_shape(Bucket("prefill", limits.max_batch_prefill_tokens, 1))
    if state.kind == "convolution":
        return 2 * max(tiles * length, limits.max_decode_rows) * (state.bytes + 2 * state.shape[1] * _FLOAT32)
    heads, key_dim, value_dim = state.shape
    pairs = length * (value_dim > 1)  # Mamba 1, whose heads are single channels, has no products of pairs
    token = heads * (_LIVE_SCAN_VALUES * (key_dim + value_dim + pairs)) * _FLOAT32
    return max(tiles * (3 * state.bytes + length * token), 2 * limits.max_decode_rows * state.bytes)


def _fallback_bytes(limits: Limits, model: ModelSpec, itemsize: int) -> int:
    """Returns the fallback runner's workspace.

    That is a padded copy of every layer's cache, two more of one layer's, and one layer's attention scores.
    """
    copied = max_fallback_blocks(limits) * limits.block_size * model.cached_values_per_token * itemsize
    pairs = min(limits.max_batch_prefill_tokens, limits.max_total_tokens) * limits.max_total_tokens
    heads = max(group.heads for group in model.cache_groups)
    return copied + 2 * copied // model.layers + pairs * heads * 2 * (itemsize + _FLOAT32)


def _flat_attention_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    """Returns the workspace of flat attention in the largest buckets, which gather all of their blocks."""
    itemsize, rows = DTYPE_BYTES[device.activation_dtype], limits.max_decode_rows
    decode = Bucket("decode", rows, max_context_blocks(limits, rows))
    prefill = Bucket("prefill", limits.max_batch_prefill_tokens, limits.max_blocks_per_request)
    masks = decode_layer = prefill_layer = 0
    for group in model.cache_groups:
        width = group.kv_heads * group.head_dim
        token = (
            group.cached_heads * group.head_dim * (itemsize + (device.cache_dtype != device.dtype))
        )  # and before dequantization
        scores = 3 * group.heads * _FLOAT32 + group.float32_scores * width * _FLOAT32
        entry = limits.block_size * scores + 4 * group.heads * group.head_dim * itemsize
        shared = min(SHARED_TOKENS[-1], limits.max_total_tokens) * (token + rows * scores)
        for bucket in (decode, largest_verify_bucket(limits)):
            block = limits.block_size * token + (1 + bucket.drafts) * entry
            decode_layer = max(decode_layer, block_list(bucket, group, limits).gathered * block + shared)

        tiles = query_tiles(prefill, group, limits, device.prefill_keeps_scores)
        pairs = [queries * keys for queries, keys in tiles.planes]
        masks += sum(pairs) * itemsize  # every group's masks last for the whole step
        # In one tile, each pair has the mask's temporaries and, where they are kept, each head's score.
        pair = 4 + bool(device.prefill_keeps_scores or group.changes_scores) * group.heads * (
            itemsize + 2 * _FLOAT32
        )
        pair += group.has_sinks * itemsize  # the mask is copied, like the keys, to add the sinks' key
        key = (3 + 2 * group.has_sinks) * token
        if group.latent:  # it is expanded into keys and values, which are copied once
            key += 4 * group.heads * group.expanded().head_dim * itemsize
        prefill_layer = max(prefill_layer, (tiles.context + prefill.tokens) * key + max(pairs) * pair)
    return max(decode_layer, masks + prefill_layer)
