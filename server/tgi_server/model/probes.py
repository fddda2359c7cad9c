"""Runs a model without weights, as one runner or the other would, and notes what it does."""

from collections import Counter, defaultdict
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from tgi_server.dense.calling import call_model
from tgi_server.model.attention import BOUND
from tgi_server.model.linear import is_linear
from tgi_server.plan.facts import CacheGroup, RunnerKind

BYPASSES = "its layers bypass transformers' attention interface"
_TOKENS = 3


class UnsupportedError(Exception):
    pass


class Probe:
    layers_return_tuples = False

    def __init__(self, model: Any) -> None:
        self.hidden_size = self.vocab_size = 0
        self.attentions: list[nn.Module] = []
        self._kinds: list[CacheGroup] = []  # by layer, and without their layers
        self._linear_inputs: list[tuple[str, Tensor]] = []
        for name, module in model.named_modules():
            if is_linear(module):
                module.register_forward_pre_hook(
                    lambda _, args, name=name: self._linear_inputs.append((name, args[0]))
                )

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        layers = defaultdict(list)
        for index, kind in enumerate(self._kinds):
            layers[kind].append(index)
        return tuple(replace(kind, layers=tuple(indices)) for kind, indices in layers.items())

    def linear_groups(self, names: list[str]) -> tuple[tuple[str, ...], ...]:
        calls = Counter(name for name, _ in self._linear_inputs)
        by_input: dict[object, list[str]] = defaultdict(list)
        for name, tensor in self._linear_inputs:
            if calls[name] == 1:
                by_input[id(tensor), name.rpartition(".")[0]].append(name)
        joined = {name for group in by_input.values() for name in group}
        return (*map(tuple, by_input.values()), *((name,) for name in names if name not in joined))


class PagedProbe(Probe):
    def __init__(self, model: Any, layers: nn.ModuleList) -> None:
        super().__init__(model)
        self._options: dict[str, Any] = {}
        self._last_output: Tensor | None = None
        for layer in layers:
            layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
            layer.register_forward_hook(self._after_layer)
        config, self._config_window = model.config, None
        # Older releases give some families' window to the mask alone, and not to the attention function.
        if getattr(config, "layer_types", None) is None and getattr(config, "use_sliding_window", True):
            self._config_window = getattr(config, "sliding_window", None)
        token_ids = torch.zeros((1, _TOKENS), dtype=torch.long)
        BOUND.attend, BOUND.inspect = self._attend, self._inspect
        try:
            output = model(input_ids=token_ids, position_ids=token_ids, use_cache=False, return_dict=True)
        finally:
            BOUND.attend = BOUND.inspect = None
        self.vocab_size = output.logits.shape[-1]
        if len(self._kinds) != len(layers):
            raise UnsupportedError(BYPASSES)

    def _before_layer(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs["hidden_states"]
        if self._last_output is not None and hidden is not self._last_output:
            raise UnsupportedError("it computes between its layers")
        self.hidden_size = hidden.shape[-1]

    def _after_layer(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.layers_return_tuples = isinstance(output, tuple)
        self._last_output = output[0] if self.layers_return_tuples else output

    def _inspect(self, module: nn.Module, options: dict[str, Any]) -> None:
        self.attentions.append(module)
        self._options = options
        if options.get("s_aux") is not None:
            raise UnsupportedError("it uses attention sinks")

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if key.shape != value.shape:
            raise UnsupportedError("its values are wider than its keys")
        kind = CacheGroup(
            layers=(),
            heads=query.shape[1],
            kv_heads=key.shape[1],
            head_dim=key.shape[2],
            window=self._options.get("sliding_window", self._config_window),
            softcap=self._options.get("softcap"),
        )
        self._kinds.append(kind)
        return query


class DenseProbe(Probe):
    def __init__(self, model: Any, layers: nn.ModuleList, runner: RunnerKind) -> None:
        super().__init__(model)
        seen: list[Tensor] = []
        head = model.get_output_embeddings()
        head.register_forward_hook(lambda _, args, output: seen.extend([args[0], output]))
        token_ids = torch.zeros((1, _TOKENS + 1), dtype=torch.long)
        prompt, last = token_ids.split(_TOKENS, 1)
        logits, cached = call_model(model, runner, prompt, prompt, prompt, None)
        if logits.shape != seen[1].shape or (logits is not seen[1] and logits.dtype == seen[1].dtype):
            raise UnsupportedError("it changes its logits after the head")
        self.hidden_size, self.vocab_size = seen[0].shape[-1], logits.shape[-1]
        if len(cached) != len(layers) or any(keys.shape != values.shape for keys, values in cached):
            raise UnsupportedError("its cache is not one of keys and values for each layer")
        for keys, _ in cached:
            _, kv_heads, _, head_dim = keys.shape
            heads = model.config.num_attention_heads
            self._kinds.append(CacheGroup(layers=(), heads=heads, kv_heads=kv_heads, head_dim=head_dim))
        first_pass = len(self._linear_inputs)
        call_model(model, runner, last, last, token_ids, cached)
        del self._linear_inputs[first_pass:]
