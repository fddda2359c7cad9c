"""The memory that a set of limits needs."""

from msgspec import Struct

from tgi_server.planner.buckets import dense_blocks, most_blocks
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import DTYPE_BYTES, TRAINING_HEAD_ROWS, DeviceSpec, KVCacheSpec, ModelSpec

_FLOAT = 4
# Tensors of each width that are alive at the worst moment of a layer, and of the sampler.
_LIVE_HIDDEN = 6
_LIVE_WIDEST = 2
_LIVE_LOGITS = 8
_LIVE_TRAINING_LOGITS = 4
# The factors, their gradient, two moments, and an update's temporaries.
_OPTIMIZER_COPIES = 8
# What a model graph holds cannot be worked out from outside. vllm-gaudi and TGI set aside a tenth of
# what the weights leave, and TGI gives prefill three parts of it.
_GRAPH_PERCENT = {"prefill": 3, "decode": 7}
# Nine sampling stages each keep their logits for every size, and the sizes sum to under 3.5 of the largest.
_KEPT_LOGITS = 31


class Memory(Struct, frozen=True, kw_only=True):
    weights: int
    kv_cache: int
    workspace: int  # the largest step's temporaries, and the fixed buffers
    graphs: int
    adapters: int
    training: int
    runtime: int
    total: int
    available: int

    @property
    def fits(self) -> bool:
        return self.total <= self.available


def weight_bytes(model: ModelSpec, device: DeviceSpec) -> int:
    quantized = [linear for linear in model.linears if linear.name in device.quantization.linears]
    codes = sum(linear.outputs * linear.inputs for linear in quantized)
    return (
        codes
        + sum(linear.outputs for linear in quantized) * _FLOAT  # at most a scale for each channel
        + (model.linear_parameters - codes) * DTYPE_BYTES[device.linear_dtype]
        + model.other_parameters * DTYPE_BYTES[device.dtype]
        + (model.vision.parameters if model.vision else 0) * DTYPE_BYTES[device.linear_dtype]
    )


def cache_bytes_per_token(model: ModelSpec, device: DeviceSpec) -> int:
    scales = sum(2 * len(group.layers) * group.kv_heads for group in model.cache_groups)
    return model.cached_values_per_token * DTYPE_BYTES[device.cache_dtype] + scales * (
        device.cache_dtype == "int8"
    )


def plan_memory(limits: Limits, model: ModelSpec, device: DeviceSpec) -> Memory:
    weights = weight_bytes(model, device)
    block = limits.block_size * cache_bytes_per_token(model, device)
    kv_cache = limits.pool_blocks * block
    workspace = _workspace_bytes(limits, model, device) + block  # the spare one, that padding writes to
    graphs = _graph_bytes(limits, model, device)
    adapters = model.adapters.slots * _adapter_values(model) * DTYPE_BYTES[device.activation_dtype]
    training = _training_bytes(limits, model, device)
    return Memory(
        weights=weights,
        kv_cache=kv_cache,
        workspace=workspace,
        graphs=graphs,
        adapters=adapters,
        training=training,
        runtime=device.runtime_bytes,
        total=weights + kv_cache + workspace + graphs + adapters + training + device.runtime_bytes,
        available=device.available_bytes,
    )


def _adapter_values(model: ModelSpec) -> int:
    return model.adapters.rank * sum(linear.inputs + linear.outputs for linear in model.adapted_linears)


def _training_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    """For a job of the largest rank, on every layer."""
    if not (tokens := model.adapters.training_tokens):
        return 0
    value = DTYPE_BYTES[device.activation_dtype]
    # Kept for the backward pass: each linear layer's input in float32 and its output, and the norms' values.
    widths = sum(each.inputs * _FLOAT + each.outputs * value for each in model.linears if each.in_layer)
    kept = widths + _LIVE_HIDDEN * model.layers * model.hidden_size * _FLOAT
    heads = sum(len(group.layers) * group.heads for group in model.cache_groups)
    scores = heads * tokens * (value + _FLOAT) * (not device.attends_in_place)
    unpacked = max(linear.inputs * linear.outputs for linear in model.linears) * _FLOAT
    head = _LIVE_TRAINING_LOGITS * TRAINING_HEAD_ROWS * model.vocab_size * _FLOAT
    rows = tokens + limits.max_batch_prefill_tokens * model.adapters.shares_passes
    return (
        rows * kept + tokens * scores + unpacked + head + _OPTIMIZER_COPIES * _adapter_values(model) * _FLOAT
    )


def _graph_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    free = max(device.available_bytes - weight_bytes(model, device), 0)
    reserve = free * sum(_GRAPH_PERCENT.get(kind, 0) for kind in device.graph_kinds) // 100
    if "sample" not in device.graph_kinds:
        return reserve
    return reserve + _KEPT_LOGITS * limits.decode_rows * model.vocab_size * _FLOAT


def _workspace_bytes(limits: Limits, model: ModelSpec, device: DeviceSpec) -> int:
    value = DTYPE_BYTES[device.activation_dtype]
    tokens = max(limits.max_batch_prefill_tokens, limits.decode_rows)
    logits = (limits.decode_rows + 1) * model.vocab_size * _FLOAT
    buffers = tokens * model.hidden_size * value + logits  # final hidden states, penalty counts
    layer = tokens * (_LIVE_HIDDEN * model.hidden_size + _LIVE_WIDEST * model.widest_activation) * value
    if device.quantization.linears:
        layer += tokens * model.widest_activation * (value + 1)  # an input's magnitudes, and its codes
    if model.uses_fallback:
        layer += _dense_bytes(limits, model, value)
    elif not device.attends_in_place:
        layer += max(_flat_attention_bytes(limits, group, device) for group in model.cache_groups)
    if model.vision:
        buffers += tokens * model.hidden_size * value
        layer = max(layer, model.vision.workspace_values * _FLOAT)
    return buffers + max(layer, _LIVE_LOGITS * logits)


def _dense_bytes(limits: Limits, model: ModelSpec, value: int) -> int:
    """Every layer's padded copy of the cache, one of them twice over, and one layer's scores."""
    copied = dense_blocks(limits) * limits.block_size * model.cached_values_per_token * value
    pairs = min(limits.max_batch_prefill_tokens, limits.max_total_tokens) * limits.max_total_tokens
    heads = max(group.heads for group in model.cache_groups)
    return copied + 2 * copied // model.layers + pairs * heads * 2 * (value + _FLOAT)


def _flat_attention_bytes(limits: Limits, group: KVCacheSpec, device: DeviceSpec) -> int:
    """The flat form copies the listed blocks out of one layer's cache."""
    value = DTYPE_BYTES[device.activation_dtype]
    gathered_token = 3 * group.kv_heads * group.head_dim * value  # keys, values and a transposed copy
    if device.cache_dtype != device.dtype:
        gathered_token += 2 * group.kv_heads * group.head_dim  # as they were before widening
    listed = most_blocks(limits, limits.decode_rows)
    per_block = limits.block_size * (gathered_token + 3 * group.heads * _FLOAT)
    decode = listed * (per_block + 4 * group.heads * group.head_dim * value)
    keys = limits.blocks_per_request * limits.block_size + limits.max_batch_prefill_tokens
    # For each pair of a query and a key: the mask, what it is made from, and perhaps each head's score.
    pair = value + 6 + bool(device.prefill_keeps_scores or group.softcap) * group.heads * (value + 2 * _FLOAT)
    prefill = keys * (2 * gathered_token + limits.max_batch_prefill_tokens * pair)
    return max(decode, prefill)
