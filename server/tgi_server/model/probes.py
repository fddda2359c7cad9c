"""Probes that run a weightless model as each runner would, and record its structure."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from tgi_patches.experts import FusedMoE
from tgi_patches.patch import CLAMPED_SWIGLU
from tgi_server.layers.attention.backend import BOUND, LayerWeights
from tgi_server.layers.decoder import Streams
from tgi_server.layers.linear import is_linear
from tgi_server.model.hf_fallback import call_model
from tgi_server.model.latent_attention import Expansion, latent_spec, may_be_latent
from tgi_server.model.recurrent_layers import recording_states
from tgi_server.planner.specs import KVCacheSpec, RunnerKind, StateSpec

BYPASSES_ATTENTION_INTERFACE = "its layers bypass transformers' attention interface"
KEEPS_STATE = "it keeps a recurrent state other than that of a gated delta net, Mamba or a convolution"
_TOKENS, _UNUSED_HEAD_DIM = 3, 16
# Arguments of the attention function. The window and causality are taken from the mask, as in transformers.
_SUPPORTED_OPTIONS = frozenset({"softcap", "sliding_window", "is_causal"})
_IGNORED_OPTIONS = frozenset(
    {
        "position_ids",
        "cache_position",
        "use_cache",
        "return_dict",
        "output_attentions",
        "output_hidden_states",
    }
)
_REDUCTIONS = frozenset(
    {"mean", "sum", "std", "var", "amax", "max", "topk", "softmax"}
    | {"norm", "linalg_vector_norm", "normalize", "layer_norm", "rms_norm"}
)
_UNSUPPORTED_FEATURES = {
    "sinks": "attention sinks",
    "position_bias": "a bias on its scores",
}


class UnsupportedError(Exception):
    """A runner cannot serve the model. The message is a clause that gives the reason."""


class Probe:
    """Records a model's sizes, each layer's attention, and the input of each linear layer."""

    layers_return_tuples = False
    needs_token_ids = False
    has_plain_experts = True
    has_clamped_experts = False
    norms_experts = False
    streams: Streams | None = None

    def __init__(self, model: Any) -> None:
        self.hidden_size = self.vocab_size = self.experts_per_token = 0
        self.attentions: list[nn.Module] = []
        self.layer_specs: list[KVCacheSpec] = []  # one for each attention, with `layers` left empty
        self.attention_layers: list[int] = []  # the layer of each attention
        self.states: list[StateSpec] = []
        self.reduced_widths: dict[str, set[int]] = {}
        self._kv_sources: dict[int, int] = {}  # by attention, the earlier one whose keys and values it takes
        self._hooks: list[RemovableHandle] = []
        self._linear_inputs: list[tuple[str, Tensor]] = []
        for name, module in model.named_modules():
            if is_linear(module):
                hook = module.register_forward_pre_hook(
                    lambda _, args, name=name: self._linear_inputs.append((name, args[0]))
                )
                self._hooks.append(hook)
            elif isinstance(module, FusedMoE):
                self._hooks.append(module.register_forward_pre_hook(self._before_experts, with_kwargs=True))

    def _before_experts(self, experts: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        expert_ids = args[1] if len(args) > 1 else kwargs["top_k_index"]
        self.experts_per_token = max(self.experts_per_token, expert_ids.shape[-1])
        has_bias = any(name.endswith(".bias") for name, _ in next(iter(experts)).named_parameters())
        gate = experts.settings.gate
        self.has_clamped_experts = gate is not None and gate.name == CLAMPED_SWIGLU
        self.has_plain_experts &= gate is not None and not (has_bias or self.has_clamped_experts)
        self.norms_experts |= experts.settings.output_norm is not None

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def set_windows(self, windows: Sequence[tuple[int | None, bool]]) -> None:
        """Takes the size of each layer's window, and whether it is a chunk."""
        self.layer_specs = [
            replace(spec, window=size, is_chunked=is_chunked)
            for spec, (size, is_chunked) in zip(self.layer_specs, windows, strict=True)
        ]

    def cache_groups(self) -> tuple[KVCacheSpec, ...]:
        """Returns one spec for each group of layers whose attention is the same."""
        layers = defaultdict(list)
        for index, spec in zip(self.attention_layers, self.layer_specs, strict=True):
            layers[spec].append(index)
        if any(self.layer_specs[a] != self.layer_specs[b] for a, b in self._kv_sources.items()):
            raise UnsupportedError("its layers share keys and values, but differ in their attention")
        if not layers:  # the scheduler counts a request's tokens in blocks, even if no layer has any
            return (KVCacheSpec(layers=(), heads=1, kv_heads=1, head_dim=_UNUSED_HEAD_DIM),)
        sources = [(self.attention_layers[a], self.attention_layers[b]) for a, b in self._kv_sources.items()]
        return tuple(
            replace(
                spec,
                layers=tuple(indices),
                kv_sources=tuple(pair for pair in sources if pair[0] in indices),
            )
            for spec, indices in layers.items()
        )

    @property
    def called_linears(self) -> set[str]:
        return {name for name, _ in self._linear_inputs}

    def linear_groups(self, names: list[str]) -> tuple[tuple[str, ...], ...]:
        """Groups the linear layers that can be joined.

        Those are siblings that are each called once, with the same tensor. Any other is a group of its own.
        """
        calls = Counter(name for name, _ in self._linear_inputs)
        by_input: dict[object, list[str]] = defaultdict(list)
        for name, tensor in self._linear_inputs:
            if calls[name] == 1:
                by_input[id(tensor), name.rpartition(".")[0]].append(name)
        joined = {name for group in by_input.values() for name in group}
        return (*map(tuple, by_input.values()), *((name,) for name in names if name not in joined))


class PagedProbe(Probe):
    """Runs the model through the paged runner's attention function."""

    def __init__(self, model: Any, layers: nn.ModuleList) -> None:
        super().__init__(model)
        self._options: dict[str, Any] = {}
        self._keys_and_values: list[tuple[Tensor, Tensor]] = []  # by layer
        self._expansions: dict[nn.Module, Expansion] = {}
        self._last_output: Tensor | None = None
        for layer in layers:
            self._hooks.append(layer.register_forward_pre_hook(self._before_layer, with_kwargs=True))
            self._hooks.append(layer.register_forward_hook(self._after_layer))
        token_ids, positions = (torch.zeros((1, _TOKENS), dtype=torch.long) for _ in range(2))
        expanding: list[Any] = list(filter(may_be_latent, layers.modules()))
        for module in expanding:
            vars(module)["expand_kv"] = partial(self._expand, module, module.expand_kv)
        BOUND.attend, BOUND.inspect = self._attend, self._inspect
        try:
            with (
                _Readers(token_ids) as readers,
                _Reductions(self._linear_inputs) as reductions,
                recording_states() as self._recorder,
            ):
                output = model(input_ids=token_ids, position_ids=positions, use_cache=False, return_dict=True)
        finally:
            BOUND.attend = BOUND.inspect = None
            for module in expanding:
                del vars(module)["expand_kv"]
        self.vocab_size = output.logits.shape[-1]
        self.reduced_widths = reductions.widths_by_block()
        self.states = self._recorder.states
        if getattr(model, "_is_stateful", False) and not self.states:
            raise UnsupportedError(KEEPS_STATE)
        # Only in a hybrid may a layer have no attention.
        wanted = set(self.attention_layers) if self.states else range(len(layers))
        if self.attention_layers != sorted(wanted):
            raise UnsupportedError(BYPASSES_ATTENTION_INTERFACE)
        first_pass = len(self._linear_inputs)
        self.needs_token_ids = not _takes_embeddings(model, layers[0])
        # Anything but a lookup could combine neighbouring tokens, which may be of different requests.
        if self.needs_token_ids and readers.functions != {functional.embedding}:
            raise UnsupportedError("its layers compute with the token ids, besides their embeddings")
        with torch.device("cpu"):
            self.layer_specs = [self._with_latent(layer) for layer in range(len(self.attentions))]
        del self._linear_inputs[first_pass:]

    def _expand(self, module: nn.Module, stock: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = stock(*args, **kwargs)
        if len(args) == len(outputs) == 2 and not kwargs:
            self._expansions[module] = Expansion(*args, *outputs)
        return outputs

    def _with_latent(self, layer: int) -> KVCacheSpec:
        """Returns a layer's spec, with a latent if its attention is given just the expansion of one."""
        spec, module = self.layer_specs[layer], self.attentions[layer]
        call, (key, value) = self._expansions.get(module), self._keys_and_values[layer]
        if call is None or key is not call.key or value is not call.value or spec.kv_heads != spec.heads:
            return spec
        if (latent := latent_spec(module, call)) is None:
            return spec
        return replace(spec, kv_heads=1, head_dim=latent.rank + call.rope.shape[-1], latent=latent)

    def _before_layer(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs["hidden_states"]
        if self._last_output is not None and not _is_same(hidden, self._last_output):
            raise UnsupportedError("it computes between its layers")
        if hidden.dim() > 3:
            axis = 2 if hidden.shape[:2] == (1, _TOKENS) else 0
            self.streams = Streams(axis, hidden.shape[axis])
        self.hidden_size = hidden.numel() // _TOKENS

    def _after_layer(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._recorder.layer += 1
        self.layers_return_tuples = isinstance(output, tuple)
        self._last_output = output[0] if self.layers_return_tuples else output

    def _inspect(self, module: nn.Module, key: Tensor, value: Tensor, options: dict[str, Any]) -> None:
        for layer, (earlier_key, earlier_value) in enumerate(self._keys_and_values):
            if _is_same(key, earlier_key) and _is_same(value, earlier_value):
                self._kv_sources.setdefault(len(self.attentions), layer)
        self._keys_and_values.append((key, value))
        self.attentions.append(module)
        self.attention_layers.append(self._recorder.layer)
        self._options = options
        for name in sorted(options.keys() - _SUPPORTED_OPTIONS - _IGNORED_OPTIONS):
            if (option := options[name]) is not None and (isinstance(option, Tensor) or option):
                raise UnsupportedError(
                    f"its attention takes {_UNSUPPORTED_FEATURES.get(name, 'an argument')} ({name})"
                )

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, weights: LayerWeights
    ) -> Tensor:
        if key.shape != value.shape:
            raise UnsupportedError("its values are wider than its keys")
        if weights.sinks is not None and weights.sinks.shape != query.shape[1:2]:
            raise UnsupportedError("its attention sinks are not one score for each head")
        spec = KVCacheSpec(
            layers=(),
            heads=query.shape[1],
            kv_heads=key.shape[1],
            head_dim=key.shape[2],
            softcap=self._options.get("softcap"),
            has_sinks=weights.sinks is not None,
            has_alibi=weights.alibi_slopes is not None,
        )
        # In transformers 4, GPT-2 applies these options in its own attention function, and passes no scale.
        module = self.attentions[-1]
        if math.isclose(scale, query.shape[2] ** -0.5) and _has_custom_scale(module):
            raise UnsupportedError("its attention scales its scores by itself (scale_attn_*)")
        self.layer_specs.append(spec)
        return query


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Returns whether two tensors are the same view of the same data."""
    views = [
        (id(each if each._base is None else each._base), each.shape, each.stride(), each.storage_offset())
        for each in (first, second)
    ]
    return views[0] == views[1]


class _Readers(TorchFunctionMode):
    """Records the functions that compute a tensor from the given one."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.functions: set[Any] = set()
        self._tensor = tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_read = any(leaf is self._tensor for leaf in tree_leaves((args, kwargs)))
        if is_read and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self.functions.add(function)
        return result


class _Reductions(TorchFunctionMode):
    """Records where values are combined along their last axis, which ranks could then not divide."""

    def __init__(self, linear_calls: list[tuple[str, Tensor]]) -> None:
        super().__init__()
        self._calls = linear_calls
        self._found: set[tuple[int, int]] = set()  # the linear calls so far, and the width

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _REDUCTIONS and args and args[0].dim():
            self._found.add((len(self._calls), args[0].shape[-1]))
        return function(*args, **kwargs or {})

    def widths_by_block(self) -> dict[str, set[int]]:
        """Returns the widths that each module reduces between two of its own linear layers."""
        blocks, widths = [name.rpartition(".")[0] for name, _ in self._calls], defaultdict(set)
        for calls, width in self._found:
            if 0 < calls < len(blocks) and blocks[calls - 1] == blocks[calls]:
                widths[blocks[calls]].add(width)
        return dict(widths)


class _FirstLayerReachedError(Exception):
    pass


def _takes_embeddings(model: Any, first_layer: nn.Module) -> bool:
    """Returns whether the model accepts `inputs_embeds`, which images and pipeline stages need."""

    def stop(*_: Any) -> None:
        raise _FirstLayerReachedError

    token_ids = torch.zeros((1, _TOKENS), dtype=torch.long)
    embeddings = model.get_input_embeddings()(token_ids)
    with first_layer.register_forward_pre_hook(stop, prepend=True):
        try:
            model(inputs_embeds=embeddings, position_ids=token_ids, use_cache=False)
        except _FirstLayerReachedError:
            pass
        except Exception:
            return False
    return True


def _has_custom_scale(attention: Any) -> bool:
    by_layer = getattr(attention, "scale_attn_by_inverse_layer_idx", False) and attention.layer_idx > 0
    return by_layer or not getattr(attention, "scale_attn_weights", True)


class FallbackProbe(Probe):
    """Runs a prefill and a decode step on the stock cache, as the fallback runner does."""

    def __init__(self, model: Any, layers: nn.ModuleList, runner: RunnerKind) -> None:
        super().__init__(model)
        if getattr(model, "_is_stateful", False):
            raise UnsupportedError(KEEPS_STATE)
        head_tensors: list[Tensor] = []
        head = model.get_output_embeddings()
        self._hooks.append(
            head.register_forward_hook(lambda _, args, output: head_tensors.extend([args[0], output]))
        )
        token_ids = torch.zeros((1, _TOKENS + 1), dtype=torch.long)
        prompt, last = token_ids.split(_TOKENS, 1)
        logits, cached = call_model(model, runner, prompt, prompt, prompt, None)
        if logits.shape != head_tensors[1].shape or (
            logits is not head_tensors[1] and logits.dtype == head_tensors[1].dtype
        ):
            raise UnsupportedError("it changes its logits after the head")
        self.hidden_size, self.vocab_size = head_tensors[0].shape[-1], logits.shape[-1]
        if len(cached) != len(layers) or any(keys.shape != values.shape for keys, values in cached):
            raise UnsupportedError("its cache is not one of keys and values for each layer")
        self.attention_layers = list(range(len(layers)))
        for keys, _ in cached:
            _, kv_heads, _, head_dim = keys.shape
            heads = model.config.get_text_config().num_attention_heads
            self.layer_specs.append(KVCacheSpec(layers=(), heads=heads, kv_heads=kv_heads, head_dim=head_dim))
        first_pass = len(self._linear_inputs)
        call_model(model, runner, last, last, token_ids, cached)
        del self._linear_inputs[first_pass:]
