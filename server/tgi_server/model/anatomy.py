"""Learns a model's structure by running it without weights, so that no family needs code of ours."""

import copy
import logging
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from tgi_patches.patch import Setting
from tgi_patches.series import PatchError, apply_series
from tgi_protocol.errors import StartupError
from tgi_server.model.attention import IMPLEMENTATION
from tgi_server.model.linear import is_linear, linear_size
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.plan.facts import DTYPE_BYTES, CacheGroup, LinearFacts, ModelFacts

_UNSUPPORTED_OPTIONS = {"softcap": "attention soft-capping", "s_aux": "attention sinks"}


class Anatomy(NamedTuple):
    facts: ModelFacts
    layers_name: str
    layers_return_tuples: bool
    # Every linear layer's name. Those of one group read the same input, in this order.
    linear_groups: tuple[tuple[str, ...], ...]
    family: str
    table_name: str  # of the token embedding
    head_name: str
    parameters: dict[str, tuple[int, ...]]  # a tied one is there under each of its names
    attentions: dict[str, int]  # each module that attends, with its layer
    tensor_plan: dict[str, str]  # transformers' own

    def attention_of(self, module_name: str) -> CacheGroup | None:
        layer = self.attentions.get(module_name)
        return next((group for group in self.facts.cache_groups if layer in group.layers), None)


class _UnsupportedError(Exception):
    pass


def build_model(model_config: Any, trust_remote_code: bool) -> Any:
    config = copy.deepcopy(model_config)
    # A config file can ask for outputs that a step has no use for.
    config.output_attentions = config.output_hidden_states = False
    # It can also name kernels, which transformers would fetch from the Hub and run.
    config._experts_implementation = None
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=IMPLEMENTATION, trust_remote_code=trust_remote_code
    )
    return model.eval().requires_grad_(False)


def weightless_model(model_config: Any, trust_remote_code: bool) -> Any:
    with torch.device("meta"):
        model = build_model(model_config, trust_remote_code)
    # The context is not known yet, and changes no shape. Loading patches again, and logs it.
    apply_series(model, Setting(context_tokens=1), log_level=logging.DEBUG)
    return model


def study(model_config: Any, trust_remote_code: bool) -> Anatomy:
    try:
        model = weightless_model(model_config, trust_remote_code)
        with torch.device("meta"), torch.no_grad():
            return _study(model, _checkpoint_dtype(model_config))
    except PatchError as error:
        raise StartupError(f"This {model_config.model_type} model cannot be served: {error}.") from None
    except Exception as error:
        cause = str(error) if isinstance(error, _UnsupportedError) else _describe(error)
        raise StartupError(
            f"This {model_config.model_type} model cannot be served: {cause}. "
            "Choose a model of the Llama or GPT-2 family."
        ) from error


def _describe(error: Exception) -> str:
    text = next(iter(str(error).splitlines()), "")[:200].rstrip(".")
    if "meta tensor" in text:
        return "its step branches on tensor values (as expert routing does), and no patch covers that"
    return f"it does not run as a causal model on static shapes ({type(error).__name__}: {text})"


def _study(model: Any, checkpoint_dtype: str) -> Anatomy:
    config = model.config
    if getattr(model, "_is_stateful", False):
        raise _UnsupportedError("it keeps a recurrent state")
    layers_name = _find_layers(model)
    probe = _Probe(model, layers_name)
    token_ids = torch.zeros((1, 3), dtype=torch.long)
    with autocast_on_meta():
        logits = model(input_ids=token_ids, position_ids=token_ids, use_cache=False, return_dict=True).logits

    linears = {name: linear_size(module) for name, module in model.named_modules() if is_linear(module)}
    groups = probe.linear_groups(list(linears))
    facts = ModelFacts(
        checkpoint_dtype=checkpoint_dtype,
        max_positions=getattr(config, "max_position_embeddings", None)
        or getattr(config, "max_seq_len", None),
        vocab_size=logits.shape[-1],
        hidden_size=probe.hidden_size,
        widest_activation=max(
            sum(linears[name][0] for name in group) for group in groups if group[0].startswith(layers_name)
        ),
        linear_parameters=sum(outputs * inputs for outputs, inputs in linears.values()),
        other_parameters=sum(
            parameter.numel()
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if not (is_linear(module) and name == "weight")
        ),
        cache_groups=probe.cache_groups(),
        linears=tuple(
            LinearFacts(name=name, outputs=outputs, inputs=inputs, in_layer=name.startswith(layers_name))
            for name, (outputs, inputs) in linears.items()
        ),
    )
    names = {module: name for name, module in model.named_modules()}
    return Anatomy(
        facts=facts,
        layers_name=layers_name,
        layers_return_tuples=probe.layers_return_tuples,
        linear_groups=groups,
        family=config.model_type,
        table_name=names[model.get_input_embeddings()],
        head_name=names[model.get_output_embeddings()],
        parameters={name: tuple(each.shape) for name, each in model.named_parameters(remove_duplicate=False)},
        attentions={names[module]: layer for layer, module in enumerate(probe.attentions)},
        tensor_plan=dict(getattr(config, "base_model_tp_plan", None) or {}),
    )


def _find_layers(model: Any) -> str:
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return name
    raise _UnsupportedError("it has no list of decoder layers")


def _checkpoint_dtype(config: Any) -> str:
    dtype = vars(config).get("dtype") or vars(config).get("torch_dtype")
    name = str(dtype).removeprefix("torch.")
    return name if name in DTYPE_BYTES else "float32"


class _Probe:
    """Hooks that watch one forward pass."""

    def __init__(self, model: Any, layers_name: str) -> None:
        self.hidden_size = 0
        self.layers_return_tuples = False
        self.attentions: list[nn.Module] = []
        self._layer_count = len(model.get_submodule(layers_name))
        self._attention: list[tuple[int, int, int, int | None]] = []
        self._window: int | None = None
        self._last_output: Tensor | None = None
        self._linear_inputs: list[tuple[str, Tensor]] = []
        for layer in model.get_submodule(layers_name):
            layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
            layer.register_forward_hook(self._after_layer)
        for name, module in model.named_modules():
            if is_linear(module):
                module.register_forward_pre_hook(
                    lambda _, args, name=name: self._linear_inputs.append((name, args[0]))
                )
        self._config_window = None
        # Older releases give some families' window to the mask alone, and not to the attention function.
        if getattr(model.config, "layer_types", None) is None and getattr(
            model.config, "use_sliding_window", True
        ):
            self._config_window = getattr(model.config, "sliding_window", None)

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        if len(self._attention) != self._layer_count:
            raise _UnsupportedError("its layers bypass transformers' attention interface")
        layers = defaultdict(list)
        for index, kind in enumerate(self._attention):
            layers[kind].append(index)
        return tuple(
            CacheGroup(
                layers=tuple(indices), heads=heads, kv_heads=kv_heads, head_dim=head_dim, window=window
            )
            for (heads, kv_heads, head_dim, window), indices in layers.items()
        )

    def linear_groups(self, names: list[str]) -> tuple[tuple[str, ...], ...]:
        calls = [name for name, _ in self._linear_inputs]
        by_input: dict[object, list[str]] = defaultdict(list)
        for name, tensor in self._linear_inputs:
            if calls.count(name) == 1:
                by_input[id(tensor), name.rpartition(".")[0]].append(name)
        joined = {name for group in by_input.values() for name in group}
        return (*map(tuple, by_input.values()), *((name,) for name in names if name not in joined))

    def _before_layer(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        if self._last_output is not None and hidden is not self._last_output:
            raise _UnsupportedError("it computes between its layers")
        self.hidden_size = hidden.shape[-1]
        return args, kwargs | {"attend": self._attend, "inspect_options": self._inspect_options}

    def _after_layer(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.layers_return_tuples = isinstance(output, tuple)
        self._last_output = output[0] if self.layers_return_tuples else output

    def _inspect_options(self, module: nn.Module, options: dict[str, Any]) -> None:
        self.attentions.append(module)
        for name, feature in _UNSUPPORTED_OPTIONS.items():
            if options.get(name) is not None:
                raise _UnsupportedError(f"it uses {feature}")
        self._window = options.get("sliding_window", self._config_window)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if key.shape != value.shape:
            raise _UnsupportedError("its keys and values differ in size")
        self._attention.append((query.shape[1], key.shape[1], key.shape[2], self._window))
        return query
