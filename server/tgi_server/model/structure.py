"""Learns a model's structure by running it without weights, instead of describing each family by hand."""

import logging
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
from tgi_patches.sparse_attention import exact_context, has_indexer
from tgi_server.config.config import Config
from tgi_server.layers.decoder import Streams
from tgi_server.layers.linear import linear_sizes
from tgi_server.layers.tensor_parallel import is_rms_norm
from tgi_server.model.attention_checks import ServedLengths, check_fallback, check_paged
from tgi_server.model.building import weightless_model
from tgi_server.model.expert_sample import ExpertSample
from tgi_server.model.known_faults import refuse_known_faults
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
from tgi_server.model.text_model import DTYPE_KEYS
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.planner.limits import requested_context
from tgi_server.planner.specs import DTYPE_BYTES, KVCacheSpec, LinearSpec, ModelSpec, RunnerKind
from tgi_server.protocol.errors import ConfigError, StartupError

if TYPE_CHECKING:
    from tgi_server.model.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# No device has a larger default for --max-batch-prefill-tokens. The model is inspected before the device is
# opened, so the actual default is not known.
_MAX_DEFAULT_PREFILL_TOKENS = 2048
# The earliest release of transformers that is known to have all the recurrent functions that we replace.
_RECURRENT_FUNCTIONS_RELEASE = Version("5.27")
# Layer types that explain a failed probe better than its exception does.
_RECURRENT = re.compile("mamba|linear_attention|conv|hybrid|recurrent")
_DOES_NOT_RUN = "it does not run as a causal model on static shapes"
_EXPERT = re.compile(r"\.experts\.(?:\D+\.)?(\d+)\b")
# The families whose key biases give attention scores in the thousands, which bfloat16 rounds by whole units.
_FLOAT32_SCORES = ("qwen2",)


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
    has_own_code: bool  # the model's code comes from its repository, and not from transformers
    reduced_widths: dict[str, set[int]]  # by block: the widths that it reduces between its linear layers
    attention_norms: dict[str, int]  # the width of each plain RMS norm inside an attention module
    mixers: dict[str, Mixer]  # those of the recurrent layers that can be split, by module name
    needs_token_ids: bool = False  # it has more embeddings than the first, so it takes no `inputs_embeds`
    streams: Streams | None = None
    draft: Any = None  # the `ModelStructure` of --draft-model

    @classmethod
    def without_decoder(cls, spec: ModelSpec, family: str) -> "ModelStructure":
        """Returns the structure of a pooling model, which runs whole and so has no parts to name."""
        return cls(spec, "", False, (), family, "", "", {}, {}, {}, False, {}, {}, {})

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
    try:
        try:
            structure = _inspect(model_config, config, "paged")
            if structure.needs_token_ids and checkpoint.tower and not checkpoint.tower.is_optional:
                raise UnsupportedError("its layers need token ids, which an image does not have")
            return structure
        except (PatchError, StartupError):
            raise
        except Exception as error:
            if isinstance(error, UnsupportedError) or _claims_attention_interface(model_config):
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
            causes = (
                KEEPS_STATE if reason.startswith((BYPASSES_ATTENTION_INTERFACE, _DOES_NOT_RUN)) else reason
            )
        if KEEPS_STATE in causes and Version(transformers.__version__) < _RECURRENT_FUNCTIONS_RELEASE:
            causes = (
                f"its recurrent layers are not recognized in transformers {transformers.__version__}. "
                f"Install transformers {_RECURRENT_FUNCTIONS_RELEASE} or later"
            )
        raise StartupError(f"{refusal}: {causes}. docs/models.md lists those that can.") from error


def checkpoint_dtype(*configs: Any) -> str:
    """Returns the first dtype that the configs name, or float32 if that is not of 16 or 32 bits."""
    dtype = next(filter(None, (vars(config).get(key) for config in configs for key in DTYPE_KEYS)), None)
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
    if re.search("meta tensor|nonzero|mat_a", text):  # "mat_a" is from the experts' grouped matmul
        return "its step branches on tensor values (as expert routing does), and no patch covers that"
    if isinstance(error, AttributeError) and isinstance(error.obj, transformers.Cache):
        return KEEPS_STATE
    return f"{_DOES_NOT_RUN} ({type(error).__name__}: {text})"


def _inspect(model_config: Any, config: Config, runner: RunnerKind) -> ModelStructure:
    refuse_known_faults(model_config, runner)
    sample = ExpertSample()
    model = weightless_model(model_config, config.model.trust_remote_code, runner, sample)
    if runner == "paged" and has_indexer(model):
        raise StartupError(
            f"This {model_config.model_type} model cannot be served: its sparse attention compresses or "
            "changes the keys that it selects. docs/models.md lists those that can."
        )
    built_config = model.config.get_text_config()
    layers_name = _find_layers(model)
    layers = model.get_submodule(layers_name)
    with torch.device("meta"), torch.no_grad(), autocast_on_meta():
        probe = PagedProbe(model, layers) if runner == "paged" else FallbackProbe(model, layers, runner)
        rope_bytes = table_bytes_per_position(model)

    probe.remove_hooks()
    # A layer that is never called keeps its plain parameters, which the stock code may read, as Mamba does.
    called = probe.called_linears
    sampled = {name: size for name, size in linear_sizes(model).items() if name in called}
    linears, groups = sample.all_values(sampled), sample.all_groups(probe.linear_groups(list(sampled)))
    other_parameters = {
        f"{module_name}.{name}": parameter.numel()
        for module_name, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if not (module_name in sampled and name == "weight")
    }
    shapes = {name: tuple(each.shape) for name, each in model.named_parameters(remove_duplicate=False)}
    names = {module: name for name, module in model.named_modules()}
    absorbed = {
        f"{names[module]}.{UP_PROJECTION}"
        for module, layer in zip(probe.attentions, probe.layer_specs, strict=False)
        if layer.latent
    }
    spec = ModelSpec(
        checkpoint_dtype=checkpoint_dtype(model_config, built_config),
        max_positions=_max_positions(model, config),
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
        has_clamped_experts=probe.has_clamped_experts,
        norms_experts=probe.norms_experts,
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
        has_own_code=not type(built_config).__module__.startswith("transformers."),
        reduced_widths=probe.reduced_widths,
        attention_norms={
            names[norm]: norm.get_parameter("weight").numel()
            for attention in probe.attentions
            for norm in attention.children()
            if is_rms_norm(norm)
        },
        mixers=find_mixers(layers, layers_name, probe.states),
        needs_token_ids=probe.needs_token_ids,
        streams=probe.streams,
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


def _max_positions(model: Any, config: Config) -> int | None:
    """Returns the most tokens of a request that the model can be served with, if there is a limit."""
    text = model.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if (exact := exact_context(model)) is None or (positions and positions <= exact):
        return positions
    if max(config.scheduler.max_total_tokens or 0, (config.scheduler.max_input_tokens or 0) + 1) > exact:
        raise ConfigError(
            f"This {text.model_type} model is served with at most {exact} tokens in a request. Beyond that, "
            "its sparse attention selects among them, which is not supported. Lower --max-total-tokens and "
            "--max-input-tokens, or remove them."
        )
    logger.warning(
        "Requests are limited to %d tokens, as sparse attention is not supported beyond that.", exact
    )
    return exact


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
    config = model.config.get_text_config()
    count = getattr(config, "decoder_layers", None) or config.num_hidden_layers
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return name
    raise UnsupportedError("it has no list of decoder layers")
