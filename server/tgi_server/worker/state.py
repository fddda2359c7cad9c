"""Every tensor, other than the model's own weights, that outlives a step."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgi_server.layers.attention.backend import CacheLayout, LayerCache
from tgi_server.layers.lora import LoRASlots, LoRASlotSizes
from tgi_server.planner.planner import Plan
from tgi_server.planner.recurrent_shapes import SPARE_STATES
from tgi_server.platforms.interface import Device
from tgi_server.worker.sampling.rows import row_width


class State(NamedTuple):
    """Each tensor is allocated once and updated in place, so a captured graph may hold its address.

    The tensors that are indexed by slot have one extra row, to which padding writes.
    """

    caches: dict[int, LayerCache]  # the KV cache, by layer; layers that share theirs repeat it
    recurrent: dict[int, list[Tensor]]  # by layer, the pools of states, in the order of their use
    hidden: Tensor  # the last layer's output, where the head finds it whatever the step's bucket was
    is_finite: Tensor  # for each token of the last step, 1 if its hidden state is finite
    sampling_rows: Tensor  # for each sampled row of the last step, its settings and its noise
    last_tokens: Tensor  # by slot: lets a step start before the host has read the previous one
    token_counts: Tensor  # by slot, for the penalties
    lora_weights: dict[str, LoRASlots]  # by the name of the linear layer
    lora_slots: Tensor | None  # for each token of the last step, the slot of its adapter
    head_lora_slots: Tensor | None  # the same for each row that the head last took
    image_embeddings: Tensor | None  # for each image token of the last step, the vision encoder's output
    stage_input: Tensor | None  # the hidden states from the previous pipeline stage
    features: Tensor | None  # what a draft head reads; its state and the target's have the same tensor
    feature_rows: Tensor | None  # for each token of the last step, the row of those that it writes

    def tensors(self) -> list[Tensor]:
        """Returns all the tensors, in an order that is the same in every process."""
        cached = {id(tensor): tensor for cache in self.caches.values() for tensor in cache.tensors()}
        lora = [tensor for slots in self.lora_weights.values() for tensor in slots.buffers()]
        recurrent = [pool for pools in self.recurrent.values() for pool in pools]
        return [*cached.values(), *recurrent, *lora, *(field for field in self if isinstance(field, Tensor))]


def overwrite(buffer: Tensor, rows: Tensor) -> None:
    """Copies `rows` into the start of `buffer` in place, which is safe under graph replay."""
    buffer.index_copy_(0, torch.arange(len(rows), device=rows.device), rows)


def allocate_state(
    plan: Plan,
    layout: CacheLayout,
    device: Device,
    *,
    is_first_stage: bool = True,
    features: Tensor | None = None,
) -> State:
    def zeros(dtype: torch.dtype, *size: int) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=device.torch_device)

    model, lora = plan.model, plan.model.adapters
    tokens, slots = plan.buckets.max_tokens, plan.limits.max_batch_size + 1
    dtype = getattr(torch, plan.device.activation_dtype)
    image_size = model.hidden_size * (1 + model.vision.deepstack_layers) if model.vision else 0
    caches = {
        layer: layout.allocate(group, getattr(torch, plan.device.dtype), device.torch_device)
        for group in model.cache_groups
        for layer in group.cached_layers
    }
    # A layer that reads another's cache also writes to it, but only the values that are there already.
    caches |= {layer: caches[source] for group in model.cache_groups for layer, source in group.kv_sources}
    recurrent: dict[int, list[Tensor]] = {}
    for each in model.states:
        pool = zeros(torch.float32, plan.limits.num_states + SPARE_STATES, *each.shape)
        recurrent.setdefault(each.layer, []).append(pool)
    return State(
        caches=dict(sorted(caches.items())),
        recurrent=recurrent,
        hidden=zeros(dtype, tokens, model.hidden_size),
        is_finite=zeros(torch.float32, tokens),
        sampling_rows=zeros(torch.float32, plan.buckets.sample[-1].tokens, row_width(model.vocab_size)),
        last_tokens=zeros(torch.int32, slots),
        token_counts=zeros(torch.float32, slots, model.vocab_size),
        lora_weights={
            each.name: device.make_lora_slots(LoRASlotSizes(lora.slots, lora.rank, each.inputs, each.outputs))
            for each in (model.adapted_linears if lora.slots else ())
        },
        lora_slots=zeros(torch.int32, tokens) if lora.slots else None,
        head_lora_slots=zeros(torch.int32, tokens) if lora.slots else None,
        image_embeddings=zeros(dtype, tokens, image_size) if image_size and is_first_stage else None,
        stage_input=None if is_first_stage else zeros(dtype, tokens, model.hidden_size),
        features=features,
        feature_rows=None if features is None else zeros(torch.int32, tokens),
    )
