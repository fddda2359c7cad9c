"""Learns a model's structure by running it without weights, instead of describing each family by hand."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers
from msgspec.structs import replace
from packaging.version import Version
from torch import nn

from tgi_patches.rope_tables import table_bytes_per_position
from tgi_patches.series import PatchError
from tgi_server.config.config import Config
from tgi_server.layers.linear import is_linear, linear_sizes
from tgi_server.model.attention_checks import ServedLengths, check_fallback, check_paged
from tgi_server.model.building import weightless_model
from tgi_server.model.expert_sample import ExpertSample
from tgi_server.model.latent_attention import UP_PROJECTION
from tgi_server.model.mixers import Mixer, find_mixers
from tgi_server.model.probes import (
    BYPASSES_ATTENTION_INTERFACE,
    KEEPS_STATE,
    FallbackProbe,
    PagedProbe,
    UnsupportedError,
)
from tgi_server.model.task_check import refuse_non_generator
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.planner.limits import requested_context
from tgi_server.planner.specs import DTYPE_BYTES, KVCacheSpec, LinearSpec, ModelSpec, RunnerKind
from tgi_server.protocol.errors import StartupError

if TYPE_CHECKING:
    from tgi_server.model.checkpoint import Checkpoint

# No device has a larger default for --max-batch-prefill-tokens. The model is inspected before the device is
# opened, so the actual default is not known.
_MAX_DEFAULT_PREFILL_TOKENS = 2048
# Layer types that explain a failed probe better than its exception does.
_RECURRENT = re.compile("mamba|linear_attention|conv|hybrid|recurrent")
_EXPERT = re.compile(r"\.experts\.(?:\D+\.)?(\d+)\b")
# The families whose key biases give attention scores in the thousands, which bfloat16 rounds by whole units.
_FLOAT32_SCORES = ("qwen2",)
_LLAMA_4_FIXED = Version("4.56.1")


class ModelStructure(NamedTuple):
    """What `inspect_model` learned: the planner's `spec`, and the names of the model's parts."""

    spec: ModelSpec
    layers_name: str  # the list of decoder layers
    layers_return_tuples: bool
    # Every linear layer's name. The layers of one group read the same input, in this order.
    linear_groups: tuple[tuple[str, ...], ...]
    family: str  # the config's model_type
    embedding_name: str  # the token embedding
    lm_head_name: str  # the LM head
    parameters: dict[str, tuple[int, ...]]  # shapes; a tied parameter is listed under each name
    attentions: dict[str, int]  # each attention module's layer index
    tensor_plan: dict[str, str]  # transformers' tensor-parallel plan
    mixers: dict[str, Mixer]  # those of the recurrent layers that can be split, by module name
    needs_token_ids: bool = False  # it has more embeddings than the first, so it takes no `inputs_embeds`

    def layer_of(self, name: str) -> int:
        """Returns the index of the decoder layer that has this module or parameter."""
        return int(name.removeprefix(f"{self.layers_name}.").partition(".")[0])

    def attention_of(self, module_name: str) -> KVCacheSpec | None:
        layer = self.attentions.get(module_name)
        return next((group for group in self.spec.cache_groups if layer in group.layers), None)


def inspect_model(
    checkpoint: "Checkpoint", config: Config, fallback: Callable[[str], RunnerKind] = lambda _: "dense"
) -> ModelStructure:
    """Probes the model for the paged runner, and then for the fallback runner. Refuses it if both fail.

    `fallback` takes the model type, prepares the fallback runner, and returns its kind.
    """
    refuse_non_generator(checkpoint.full_config, checkpoint.folder, config.model.model_id)
    model_config, reason = checkpoint.model_config, BYPASSES_ATTENTION_INTERFACE
    refusal = f"This {model_config.model_type} model cannot be served"
    if model_config.model_type.startswith("llama4") and Version(transformers.__version__) < _LLAMA_4_FIXED:
        raise StartupError(
            f"{refusal}: in transformers {transformers.__version__}, its experts weight each token by other "
            f"tokens' scores. Install transformers {_LLAMA_4_FIXED} or later."
        )
    try:
        try:
            structure = _inspect(model_config, config, "paged")
            if structure.needs_token_ids and checkpoint.tower and not checkpoint.tower.is_optional:
                raise UnsupportedError("its layers need token ids, which an image does not have")
            return structure
        except (PatchError, StartupError):
            raise
        except Exception as error:
            is_known_reason = isinstance(error, UnsupportedError)
            if is_known_reason or _claims_attention_interface(model_config):
                reason = _failure_reason(error)
        structure = _inspect(model_config, config, fallback(model_config.model_type))
        return structure._replace(spec=replace(structure.spec, runner_reason=f"the fallback, as {reason}"))
    except PatchError as error:
        raise StartupError(f"{refusal}: {error}.") from None
    except StartupError:
        raise
    except Exception as error:
        causes = "; and ".join(
            each
            for each in dict.fromkeys([reason, _failure_reason(error)])
            if each != BYPASSES_ATTENTION_INTERFACE
        )
        if _RECURRENT.search(str(getattr(model_config.get_text_config(), "layer_types", ""))):
            # The fallback runner serves no recurrent layer, so only the paged runner's reason counts.
            causes = reason if is_known_reason and reason != BYPASSES_ATTENTION_INTERFACE else KEEPS_STATE
        raise StartupError(f"{refusal}: {causes}. docs/models.md lists those that can.") from error


def checkpoint_dtype(config: Any) -> str:
    """Returns the config's dtype, or float32 if it names none of 16 or 32 bits."""
    dtype = vars(config).get("dtype") or vars(config).get("torch_dtype")
    name = str(dtype).removeprefix("torch.")
    return name if DTYPE_BYTES.get(name, 1) > 1 else "float32"


def _claims_attention_interface(model_config: Any) -> bool:
    """Returns whether the class claims to use the attention interface. This is only used to word an error."""
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model_config), None)
    return getattr(model_class, "_supports_attention_backend", True)


def _failure_reason(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    text = next(iter(str(error).splitlines()), "")[:200].rstrip(".")
    if "meta tensor" in text or "mat_a" in text:  # "mat_a" is from the experts' grouped matmul
        return "its step branches on tensor values (as expert routing does), and no patch covers that"
    return f"it does not run as a causal model on static shapes ({type(error).__name__}: {text})"


def _inspect(model_config: Any, config: Config, runner: RunnerKind) -> ModelStructure:
    sample = ExpertSample()
    model = weightless_model(model_config, config.model.trust_remote_code, runner, sample)
    built_config = model.config
    layers_name = _find_layers(model)
    layers = model.get_submodule(layers_name)
    with torch.device("meta"), torch.no_grad(), autocast_on_meta():
        probe = PagedProbe(model, layers) if runner == "paged" else FallbackProbe(model, layers, runner)
        rope_bytes = table_bytes_per_position(model)

    probe.remove_hooks()
    sampled = linear_sizes(model)
    linears, groups = sample.all_values(sampled), sample.all_groups(probe.linear_groups(list(sampled)))
    other_parameters = {
        f"{module_name}.{name}": parameter.numel()
        for module_name, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if not (is_linear(module) and name == "weight")
    }
    shapes = {name: tuple(each.shape) for name, each in model.named_parameters(remove_duplicate=False)}
    names = {module: name for name, module in model.named_modules()}
    absorbed = {
        f"{names[module]}.{UP_PROJECTION}"
        for module, layer in zip(probe.attentions, probe.layer_specs, strict=False)
        if layer.latent
    }
    spec = ModelSpec(
        checkpoint_dtype=checkpoint_dtype(model_config),
        max_positions=getattr(built_config, "max_position_embeddings", None)
        or getattr(built_config, "max_seq_len", None),
        vocab_size=probe.vocab_size,
        hidden_size=probe.hidden_size,
        widest_activation=max(
            sum(linears[name][0] for name in group) for group in groups if group[0].startswith(layers_name)
        ),
        linear_parameters=sum(outputs * inputs for outputs, inputs in linears.values()),
        other_parameters=sum(sample.all_values(other_parameters).values()),
        cache_groups=probe.cache_groups(),
        linears=tuple(
            LinearSpec(
                name=name,
                outputs=outputs,
                inputs=inputs,
                in_layer=name.startswith(layers_name),
                is_absorbed=name in absorbed,
            )
            for name, (outputs, inputs) in linears.items()
        ),
        runner=runner,
        rope_bytes_per_position=rope_bytes,
        experts=len({match[1] for name in linears if (match := _EXPERT.search(name))}),
        experts_per_token=probe.experts_per_token,
        has_plain_experts=probe.has_plain_experts,
        states=tuple(probe.states),
        layers_without_attention=len(layers) - len(probe.attention_layers),
    )
    structure = ModelStructure(
        spec=spec,
        layers_name=layers_name,
        layers_return_tuples=probe.layers_return_tuples,
        linear_groups=groups,
        family=built_config.model_type,
        embedding_name=names[model.get_input_embeddings()],
        lm_head_name=names[model.get_output_embeddings()],
        parameters=sample.all_values(shapes),
        attentions=dict(zip(map(names.__getitem__, probe.attentions), probe.attention_layers, strict=False)),
        tensor_plan=dict(getattr(built_config, "base_model_tp_plan", None) or {}),
        mixers=find_mixers(layers, layers_name, probe.states),
        needs_token_ids=probe.needs_token_ids,
    )
    # The checks come last, because they modify the model.
    lengths = _served_lengths(config, spec)
    with torch.no_grad(), autocast_on_meta():
        if runner == "paged":
            windows, sequence = check_paged(model, spec.max_positions, lengths)
            probe.set_windows(windows)
            spec = replace(spec, long_context=_long_context(built_config, spec.max_positions, sequence))
        elif runner == "dense":
            check_fallback(model, probe.layer_specs, lengths)
    needs_float32 = built_config.model_type.startswith(_FLOAT32_SCORES)
    cache_groups = tuple(replace(group, float32_scores=needs_float32) for group in probe.cache_groups())
    return structure._replace(spec=replace(spec, cache_groups=cache_groups))


def _long_context(model_config: Any, positions: int | None, checked_sequence: int) -> int | None:
    """Returns the longest context that the paged runner serves without changing a short request's answer.

    A server gives LongRoPE's long frequencies to every request or to none. Dynamic RoPE changes nothing
    within the model's positions.
    """
    if positions is None:
        return None
    return min(positions, long_rope_length(model_config) or positions, checked_sequence + 1)


def long_rope_length(model_config: Any) -> int | None:
    """Returns the length beyond which LongRoPE has other frequencies, or None for any other model."""
    rope = getattr(model_config, "rope_parameters", None) or getattr(model_config, "rope_scaling", None) or {}
    if "long_factor" not in rope:
        return None
    key = "original_max_position_embeddings"
    return int(getattr(model_config, key, None) or rope.get(key) or model_config.max_position_embeddings)


def _served_lengths(config: Config, model: ModelSpec) -> ServedLengths:
    """Returns the lengths that a runner must serve. The long default is only what the paged runner can."""
    sequence = requested_context(config, model) - 1  # a request's last token is never fed back
    step = max(
        config.scheduler.max_batch_prefill_tokens or _MAX_DEFAULT_PREFILL_TOKENS,
        config.scheduler.max_batch_size or 0,
    )
    if not config.training.fine_tuning:
        return ServedLengths(sequence, step)
    max_training = config.training.max_training_tokens
    training = min(max_training, model.max_positions or max_training)
    return ServedLengths(max(sequence, training), step + training)


def _find_layers(model: Any) -> str:
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return name
    raise UnsupportedError("it has no list of decoder layers")
