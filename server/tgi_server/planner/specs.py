"""What the planner needs to know about the model and about the device."""

import math
from collections.abc import Container
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1, "float8_e5m2": 1, "int8": 1}
CACHE_SCALE_BYTES = 2  # in an 8-bit KV cache, for each head of each token
TRAINING_HEAD_ROWS = 64  # the rows whose logits training computes at a time
CACHE_DTYPES = {"fp8_e4m3fn": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2", "int8": "int8"}


class LatentSpec(Struct, frozen=True):
    """The sizes of latent attention (MLA). Its one KV head is a latent, followed by a rotated key."""

    rank: int
    key_dim: int  # of the part of each head's key that is projected from the latent
    value_dim: int


class KVCacheSpec(Struct, frozen=True, kw_only=True):
    """A group of layers whose attention is alike. A request has one block table for each group."""

    layers: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # a token sees this many tokens, itself included
    is_chunked: bool = False  # the window does not slide, but starts again at each multiple of its size
    softcap: float | None = None  # attention scores are soft-capped at this
    has_sinks: bool = False  # each head has a learned score, which takes a share of its softmax
    has_alibi: bool = False  # each head subtracts its slope times the distance from a score
    float32_scores: bool = False  # its scores are too large for 16 bits to tell them apart
    # Pairs of a layer and the earlier one whose keys and values it attends to. The two have one cache.
    kv_sources: tuple[tuple[int, int], ...] = ()
    latent: LatentSpec | None = None
    lookahead: int = 0  # an image's token also sees the rest of its image, which is at most this many tokens

    @property
    def cached_heads(self) -> int:
        """The vectors of `head_dim` that a layer caches for a token. A latent is both key and value."""
        return self.kv_heads if self.latent else 2 * self.kv_heads

    @property
    def changes_scores(self) -> bool:
        """Whether prefill needs a value for each head and pair of tokens, even with a fused operator."""
        return bool(self.softcap or self.has_alibi)

    def expanded(self) -> "KVCacheSpec":
        """Returns the same attention with each head's keys and values in the place of a latent."""
        if self.latent is None:
            return self
        head_dim = self.head_dim - self.latent.rank + self.latent.key_dim
        return replace(self, kv_heads=self.heads, head_dim=head_dim, latent=None)

    @property
    def cached_layers(self) -> tuple[int, ...]:
        """The layers that have a cache of their own."""
        readers = dict(self.kv_sources)
        return tuple(layer for layer in self.layers if layer not in readers)

    def window_start(self, positions: Any) -> Any:
        """Returns the first position that each token sees, which may be negative.

        `positions` is an integer, an array or a tensor.
        """
        if self.window is None:
            return positions * 0
        return positions - (positions % self.window if self.is_chunked else self.window - 1)

    def hides(self, keys: Any, queries: Any, last_visible: Any = None) -> Any:
        """Returns where the keys at these positions come after the queries, or before their window.

        `last_visible` is the last position that each query sees, if that is not its own.
        """
        is_later = keys > (queries if last_visible is None else last_visible)
        return is_later if self.window is None else is_later | (keys < self.window_start(queries))


class StateSpec(Struct, frozen=True):
    """One float32 tensor that a recurrent layer keeps for each request, whatever its length."""

    layer: int
    kind: Literal["convolution", "scan"]
    shape: tuple[int, ...]  # the earlier inputs and their channels; or the heads, key_dim and value_dim

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES["float32"]

    @property
    def split_size(self) -> int:
        """The size of the axis that tensor parallelism splits: the channels, or the heads."""
        return self.shape[self.kind == "convolution"]

    def with_split_size(self, size: int) -> "StateSpec":
        shape = (self.shape[0], size) if self.kind == "convolution" else (size, *self.shape[1:])
        return replace(self, shape=shape)


class LinearSpec(Struct, frozen=True, kw_only=True):
    name: str
    outputs: int
    inputs: int
    in_layer: bool  # not the head, or a projection beside it
    is_absorbed: bool = False  # latent attention computes with its weight, which is therefore not quantized
    is_stored_quantized: bool = False  # by the checkpoint's config


# What one code of a quantized weight is. Integers of 2 bits are held as those of 4.
Element = Literal["int4", "int8", "fp4", "fp8"]
MXFP4_GROUP_SIZE = 32


class WeightFormat(Struct, frozen=True, kw_only=True):
    """How weights are quantized, as far as a config tells it."""

    element: Element
    group_size: int = 0  # the inputs that share a scale; 0 for all of them
    # How a layer's inputs are scaled, if the checkpoint asks for them in FP8.
    fp8_inputs: Literal["dynamic", "static"] | None = None

    @property
    def name(self) -> str:
        return "MXFP4" if self.element == "fp4" else self.element.upper()

    def bits_per_weight(self, group_bits: int) -> float:
        """Returns the size of a code with its share of the `group_bits` that each group has."""
        return int(self.element[-1]) + (group_bits / self.group_size if self.group_size else 0)


class LoRASpec(Struct, frozen=True):
    """The room that is reserved for serving and training LoRA adapters."""

    slots: int = 0
    rank: int = 0
    linears: frozenset[str] = frozenset()  # those that have slots
    training_tokens: int = 0
    shares_passes: bool = False
    remote_parameters: int = 0  # of a full adapter, those that match only other ranks' base weights


_SMALLEST_IMAGE_BUCKET = 128


class VisionSpec(Struct, frozen=True, kw_only=True):
    """The vision encoder's sizes. It encodes a tile at a time, or a whole image padded to a bucket."""

    parameters: int
    tile_pixels: int | None  # along a side; None if it takes whole images
    workspace_values: int  # for a tile, or for each token of a whole image
    max_tokens: int = 0  # of a whole image
    patches_per_token: int = 1
    has_grid_positions: bool = False  # M-RoPE: a token has a position in time, in height and in width
    deepstack_layers: int = 0  # the first text layers, to whose outputs further features are added
    unsplit_tokens: int = 0  # the most tokens of an image, if one step must hold them all

    def buckets(self, max_input_tokens: int) -> list[int]:
        """Returns the token counts to which a whole image is padded. Each is twice the one before."""
        sizes = [min(self.max_tokens, max_input_tokens)] if self.max_tokens else []
        while sizes and sizes[0] >= 2 * _SMALLEST_IMAGE_BUCKET:
            sizes.insert(0, -(-sizes[0] // 2))
        return sizes


class HeadSpec(Struct, frozen=True):
    """A draft that reads features of the target's hidden states: EAGLE-3, or multi-token prediction."""

    layers: tuple[int, ...]  # the target's, whose inputs make a feature; none for its final hidden state
    norms_output: bool  # the feature that it predicts is taken after its own final norm


class DraftSpec(Struct, frozen=True, kw_only=True):
    """The draft model of speculative decoding, or one rank's part of it."""

    name: str
    model: "ModelSpec"
    head: HeadSpec | None
    quantization: "Quantization"


# The second and third are the fallback runner's, on transformers' model classes and on optimum-habana's.
RunnerKind = Literal["paged", "dense", "optimum-habana", "pooling"]


class ModelSpec(Struct, frozen=True, kw_only=True):
    """The sizes of a model, or of one rank's part of it."""

    checkpoint_dtype: str
    max_positions: int | None
    vocab_size: int
    hidden_size: int
    widest_activation: int
    linear_parameters: int  # a head tied to the embedding counts here and below: it is packed apart
    other_parameters: int
    cache_groups: tuple[KVCacheSpec, ...]
    linears: tuple[LinearSpec, ...] = ()
    adapters: LoRASpec = LoRASpec()
    runner: RunnerKind = "paged"
    runner_reason: str = "its layers use transformers' attention interface"
    vision: VisionSpec | None = None
    # The longest context at which short requests get the model's own answers, if that may be the default.
    long_context: int | None = None
    rope_bytes_per_position: int = 0  # in the tables of cosines and sines, where a device needs those
    experts: int = 0  # in each layer of a mixture of experts, like the next
    experts_per_token: int = 0
    has_plain_experts: bool = True  # they have a usual gate and no bias, as Gaudi's fused operator needs
    has_clamped_experts: bool = False  # they have gpt-oss's clamped SwiGLU, as its MXFP4 operator needs
    norms_experts: bool = False  # a norm follows each expert, which can therefore not be sliced
    states: tuple[StateSpec, ...] = ()  # in the order in which the layers use them
    layers_without_attention: int = 0
    stored_format: WeightFormat | None = None  # if the checkpoint's weights are to stay quantized
    draft: DraftSpec | None = None

    def with_vision(
        self, vision: VisionSpec | None, bidirectional_layers: Container[int] = ()
    ) -> "ModelSpec":
        """Sets the vision encoder, and the layers in which an image's tokens all see each other."""
        lookahead = vision.unsplit_tokens if vision else 0
        groups = tuple(
            replace(
                group,
                lookahead=lookahead if any(each in bidirectional_layers for each in group.layers) else 0,
            )
            for group in self.cache_groups
        )
        return replace(self, vision=vision, cache_groups=groups)

    def with_adapters(self, adapters: LoRASpec) -> "ModelSpec":
        """Adds LoRA slots. An adapted up-projection differs by request, so attention cannot absorb it."""
        if not any(linear.is_absorbed and linear.name in adapters.linears for linear in self.linears):
            return replace(self, adapters=adapters)
        return replace(
            self,
            adapters=adapters,
            cache_groups=tuple(group.expanded() for group in self.cache_groups),
            linears=tuple(replace(linear, is_absorbed=False) for linear in self.linears),
        )

    @property
    def quantizable_linears(self) -> list[LinearSpec]:
        return [linear for linear in self.linears if not linear.is_absorbed]

    @property
    def uses_fallback(self) -> bool:
        return self.runner != "paged"

    @property
    def linears_by_name(self) -> dict[str, LinearSpec]:
        return {linear.name: linear for linear in self.linears}

    @property
    def adapted_linears(self) -> list[LinearSpec]:
        return [linear for linear in self.linears if linear.name in self.adapters.linears]

    @property
    def layers(self) -> int:
        return sum(len(group.layers) for group in self.cache_groups) + self.layers_without_attention

    @property
    def state_bytes(self) -> int:
        """The size of one request's recurrent state."""
        return sum(state.bytes for state in self.states)

    @property
    def feature_group(self) -> int:
        """The layer group that keeps its blocks the longest. A draft head's features follow those."""
        windows = [group.window or math.inf for group in self.cache_groups]
        return windows.index(max(windows))

    @property
    def shares_kv(self) -> bool:
        return any(group.kv_sources for group in self.cache_groups)

    @property
    def cached_values_per_token(self) -> int:
        return sum(
            len(group.cached_layers) * group.cached_heads * group.head_dim for group in self.cache_groups
        )

    @property
    def attention_flops_per_pair(self) -> int:
        """The FLOPs, over all layers, of one token attending to one other token."""
        return sum(
            4 * len(group.layers) * group.heads * group.expanded().head_dim for group in self.cache_groups
        )


class Quantization(Struct, frozen=True, kw_only=True):
    """Which linear layers are quantized on the device, and what that costs."""

    linears: frozenset[str] = frozenset()
    format: str = "FP8"
    method: str = ""
    # In the decoder layers, with the scales of groups; a head has 8. Each output may have a scale besides.
    bits_per_weight: float = 8
    # "fp8" also quantizes the inputs. "dequantized" makes a full-size copy of the weight in each step.
    product: Literal["fp8", "packed", "dequantized"] = "fp8"
    keeps_codes: bool = False  # the layers hold the checkpoint's own quantized values
    cache_dtype: str | None = None
    unchecked: tuple[str, ...] = ()  # what a plan without the card could not check


class Rates(Struct, frozen=True, kw_only=True):
    """A device's peak rates for each second, from which the cost model estimates times."""

    name: str
    flops: float  # of matrix products in 16 bits
    fp8_flops: float
    memory_bytes: float
    link_bytes: float  # from one rank to each other
    launch_seconds: float = 5e-6  # this is an assumption: no maker publishes it
    is_published: bool = False  # if not, the rates only rank buckets, and their times mean nothing


# Only the ratios between these rates matter. They are typical of a few x86 cores, and of a recent GPU or TPU.
PROCESSOR_RATES = Rates(name="a processor", flops=2e11, fp8_flops=2e11, memory_bytes=2e10, link_bytes=2e9)
ACCELERATOR_RATES = Rates(
    name="an accelerator", flops=6e14, fp8_flops=12e14, memory_bytes=3e12, link_bytes=6e10
)


class DeviceSpec(Struct, frozen=True, kw_only=True):
    """A device's precisions, memory and defaults, as it is set up for one model."""

    name: str
    execution: str
    execution_reason: str
    dtype: str  # of the KV cache and the stored weights, unless they are quantized
    linear_dtype: str  # wider than `dtype` where no kernel reads that
    activation_dtype: str
    attends_in_place: bool  # its cost then ignores the padded length of the block list
    available_bytes: int
    runtime_bytes: int  # held whatever the model: libraries, the compiler, the tokenizer
    default_block_size: int
    default_prefill_tokens: int
    default_cache_bytes: int | None  # None: all that is free
    choice_reason: str = ""
    computes_on_host: bool = False  # if so, a busy host processor shows that a step is progressing
    runs_any_shape: bool = False  # a stock model needs no compilation for a new shape
    cards: tuple[str, ...] = ()  # that the ranks take, in order, where that is known
    graph_kinds: tuple[str, ...] = ()  # the kinds of bucket that are captured in graphs
    prefill_keeps_scores: bool = False  # its attention holds the whole matrix of scores
    max_angle: int | None = None  # its cosine and sine may be wrong above this
    routes_experts: bool = False  # an operator runs each expert only on the tokens that chose it
    has_fp8_products: bool = False  # decode can multiply by an FP8 cache without converting it
    rates: Rates = ACCELERATOR_RATES
    quantization: Quantization = Quantization()
    pooling_bytes: int = 0  # that the pooling models beside this model take

    def with_cache(self, kv_cache_dtype: str | None) -> "DeviceSpec":
        return self.with_quantization(cache_dtype=CACHE_DTYPES.get(kv_cache_dtype or ""))

    def with_draft(self, target: ModelSpec) -> tuple[ModelSpec, "DeviceSpec"]:
        """Returns a model's draft, with the logits that it has as it runs, and the device as that sees it."""
        assert target.draft is not None
        model = replace(target.draft.model, vocab_size=target.vocab_size)
        return model, replace(self, quantization=target.draft.quantization)

    def with_quantization(self, **changes: Any) -> "DeviceSpec":
        return replace(self, quantization=replace(self.quantization, **changes))

    @property
    def cache_dtype(self) -> str:
        return self.quantization.cache_dtype or self.dtype

    @property
    def multiplies_fp8_cache(self) -> bool:
        """Whether decode rounds its queries and weights to the cache's FP8. E5M2 is too coarse for that."""
        return self.has_fp8_products and self.cache_dtype == "float8_e4m3fn"

    def linear_bytes(self, linear: LinearSpec) -> int:
        """Returns the size of a linear layer's weight on this device."""
        count, quantization = linear.outputs * linear.inputs, self.quantization
        if linear.name not in quantization.linears:
            return count * DTYPE_BYTES[self.linear_dtype]
        bits = quantization.bits_per_weight if linear.in_layer else 8
        return int(count * bits) // 8 + linear.outputs * DTYPE_BYTES["float32"]

    def weight_bytes(self, model: ModelSpec) -> int:
        quantized = [linear for linear in model.linears if linear.name in self.quantization.linears]
        plain = model.linear_parameters - sum(linear.outputs * linear.inputs for linear in quantized)
        return (
            sum(map(self.linear_bytes, quantized))
            + (plain + (model.vision.parameters if model.vision else 0)) * DTYPE_BYTES[self.linear_dtype]
            + model.other_parameters * DTYPE_BYTES[self.dtype]
        )
