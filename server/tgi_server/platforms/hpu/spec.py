"""Describes a Gaudi card to the planner. This works without a card and without the Gaudi software."""

from typing import NamedTuple

from tgi_server.config.config import Config
from tgi_server.config.groups import Execution
from tgi_server.planner.specs import ACCELERATOR_RATES, DeviceSpec, ModelSpec, Rates


class Mode(NamedTuple):
    """An execution mode, why it was chosen, and the kinds of bucket that HPU graphs capture."""

    execution: Execution
    reason: str
    graph_kinds: tuple[str, ...] = ()

    @property
    def is_lazy(self) -> bool:
        return self.execution == "graphs"


def choose_mode(config: Config) -> Mode:
    """Follows --execution, or else tgi-gaudi's variables."""
    execution: Execution
    if config.platform.execution is not None:
        execution, reason = config.platform.execution, "as --execution asks"
    elif config.gaudi.pt_hpu_lazy_mode is not None:
        execution = "graphs" if config.gaudi.pt_hpu_lazy_mode else "compile"
        reason = f"as PT_HPU_LAZY_MODE={config.gaudi.pt_hpu_lazy_mode:d} asks"
    elif config.gaudi.enable_hpu_graph:
        execution, reason = "graphs", "as ENABLE_HPU_GRAPH=true asks"
    else:
        execution, reason = "compile", "the default on Gaudi"

    if execution != "graphs":
        unused = [name.upper() for name in ("enable_hpu_graph", "limit_hpu_graph") if config.settings()[name]]
        return Mode(execution, f"{reason}; {' and '.join(unused)} cannot apply" if unused else reason)
    if config.platform.execution is None and config.gaudi.enable_hpu_graph is False:
        return Mode(execution, f"{reason}; ENABLE_HPU_GRAPH=false leaves lazy mode with nothing captured")
    if config.gaudi.limit_hpu_graph:
        return Mode(execution, f"{reason}; LIMIT_HPU_GRAPH keeps prefill out", ("decode", "sample"))
    return Mode(execution, reason, ("prefill", "decode", "sample"))


# A card sold as 96 GiB has a memory pool of 94.62 GiB. On a real card, this reserve is for recipes.
_RUNTIME_BYTES = 3 * 2**29


# Intel's published peak rates. A card has three Ethernet links to each other card.
GAUDI_2 = Rates(
    name="Gaudi 2", flops=432e12, fp8_flops=865e12, memory_bytes=2.45e12, link_bytes=37.5e9, is_published=True
)
GAUDI_3 = Rates(
    name="Gaudi 3", flops=1835e12, fp8_flops=1835e12, memory_bytes=3.7e12, link_bytes=75e9, is_published=True
)
_GAUDI_2_BYTES = 96 * 2**30


def card_generation(card_name: str) -> str:
    """Returns the card's name without the letter that marks a variant."""
    return card_name.upper()[: len("GAUDI2")]


def card_rates(card_name: str | None, available_bytes: int) -> Rates:
    """Returns a card's rates. On paper it has no name, and more memory than a Gaudi 2's means a Gaudi 3."""
    if card_name is None:
        return GAUDI_3 if available_bytes > _GAUDI_2_BYTES else GAUDI_2
    return {"GAUDI2": GAUDI_2, "GAUDI3": GAUDI_3}.get(card_generation(card_name), ACCELERATOR_RATES)


def hpu_dtype(config: Config) -> str:
    return config.model.dtype or "bfloat16"


def uses_fused_attention(config: Config) -> bool:
    return config.gaudi.use_flash_attention is not False and not config.platform.disable_custom_kernels


def recomputes_attention(config: Config) -> bool:
    return config.gaudi.flash_attention_recompute is not False


def hpu_spec(
    config: Config, model: ModelSpec, available_bytes: int, card_name: str | None = None
) -> DeviceSpec:
    mode, dtype = choose_mode(config), hpu_dtype(config)
    return DeviceSpec(
        name="hpu",
        execution=mode.execution,
        execution_reason=mode.reason,
        dtype=dtype,
        linear_dtype=dtype,
        activation_dtype=dtype,
        attends_in_place=False,
        available_bytes=available_bytes,
        runtime_bytes=_RUNTIME_BYTES,
        default_block_size=128,  # smaller blocks work, but slowly
        default_prefill_tokens=2048,
        default_cache_bytes=None,
        graph_kinds=mode.graph_kinds,
        max_angle=8192,  # the published sources of the kernels return 0 above it
        prefill_keeps_scores=not (uses_fused_attention(config) and recomputes_attention(config)),
        routes_experts=model.has_plain_experts and not config.platform.disable_custom_kernels,
        has_fp8_products=not config.platform.disable_custom_kernels,
        rates=card_rates(card_name, available_bytes),
    )
