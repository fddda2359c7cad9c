"""Fixes the frequencies of dynamic RoPE and LongRoPE to those of the served context length."""

import logging
from typing import Any

import torch
from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target

logger = logging.getLogger(__name__)

_DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
_LONG = {
    "original_max_position_embeddings": 16,
    "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
}


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    def depends_on_length(kind: object) -> bool:
        return any(word in str(kind) for word in ("dynamic", "longrope"))

    return [module for module in model.modules() if depends_on_length(getattr(module, "rope_type", ""))]


def _apply(model: Any, rotary: Any, context: PatchContext, edits: Edits) -> None:
    if not isinstance(rotary.rope_type, str):
        raise NotImplementedError("its layers use different RoPE types, and one depends on the length")
    # Dynamic RoPE has no effect within the model's trained length, which the server never exceeds.
    if rotary.rope_type == "longrope":
        compute = ROPE_INIT_FUNCTIONS["longrope"]
        short, served = (compute(rotary.config, "cpu", seq_len=n)[0] for n in (1, context.context_tokens))
        if not torch.equal(short, served):
            logger.warning(
                "--max-total-tokens is above the model's original_max_position_embeddings, so LongRoPE's "
                "long factors apply to every request. transformers uses the short ones up to that length."
            )
        edits.set(rotary, "inv_freq", served.to(rotary.inv_freq.device))
    edits.set(rotary, "rope_type", "default")


def _is_needed(model: Any) -> bool:
    """Returns whether a distant position in the same call changes the angles of a nearby one."""
    rotary, hidden = model.base_model.rotary_emb, torch.zeros(1)
    near, far = (rotary(hidden, torch.tensor([[3, other]]))[0][0, 0] for other in (4, 1000))
    return not torch.equal(near, far)


PATCH = Patch(
    targets=(Target("transformers.modeling_rope_utils", "dynamic_rope_update"),),
    reason="stock RoPE takes its frequencies from a call's last position, which may be another request's",
    releases=">=4.55",
    remove_when="a token's angles depend on its own position alone",
    find=_find,
    apply=_apply,
    examples=(Example("llama", _DYNAMIC, 64), Example("phi3", _LONG, 16), Example("phi3", _LONG, 17)),
    is_needed=_is_needed,
)
