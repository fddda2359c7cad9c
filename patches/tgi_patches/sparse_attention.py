"""Removes the indexers of sparse attention, as in DeepSeek V3.2, for contexts within their budget.

An indexer selects the earlier tokens that each token attends to, up to a budget. While the context is no
longer than that, it selects them all, and the attention is the ordinary causal one.
"""

import inspect
import sys
from typing import Any

from torch import nn

from tgi_patches.experts import DEEPSEEK
from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target, is_paged
from tgi_patches.probe import PLAIN_ATTENTION, functions_called

_BUILD_MASK = "build_attention_mask_from_topk"
_BUDGETS = ("index_topk", "token_budget")


class SelectAll(nn.Module):
    """Takes an indexer's place. Its selection is None, which stands for every earlier token."""

    _keys_to_ignore_on_load_unexpected = (r"\.indexer\.",)

    def __init__(self, budget: int) -> None:
        super().__init__()
        self.budget = budget

    def forward(self, **_: Any) -> None:
        return None


def exact_context(model: nn.Module) -> int | None:
    """Returns the longest context in which the patched model is exact, or None if it has no indexer."""
    return min((each.budget for each in model.modules() if isinstance(each, SelectAll)), default=None)


def has_indexer(model: nn.Module) -> bool:
    """Returns whether the model still selects tokens, in a way that this patch does not know."""
    return any(not isinstance(getattr(each, "indexer", None), SelectAll | None) for each in model.modules())


def _budget(indexer: Any) -> int | None:
    """Returns None for an indexer that does more than select, or that leaves out an incomplete group."""
    is_plain = "hidden_states" in inspect.signature(indexer.forward).parameters
    if not is_plain or not getattr(indexer, "index_kpool_always_select_tail", True):
        return None
    return next((getattr(indexer, name) for name in _BUDGETS if hasattr(indexer, name)), None)


def _mask_of_selection(build_mask: Any, *args: Any, topk_indices: Any, **kwargs: Any) -> Any:
    return None if topk_indices is None else build_mask(*args, topk_indices=topk_indices, **kwargs)


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    attentions = [each for each in model.modules() if hasattr(each, "indexer")]
    is_known = all(
        hasattr(sys.modules[type(each).__module__], _BUILD_MASK)
        and (each.indexer is None or _budget(each.indexer))
        for each in attentions
    )
    return [model] if is_known and any(each.indexer for each in attentions) and is_paged(model) else []


def _apply(model: Any, _: Any, context: PatchContext, edits: Edits) -> None:
    attentions = [each for each in model.modules() if hasattr(each, "indexer")]
    budget = min(_budget(each.indexer) or 0 for each in attentions if each.indexer)
    for attention in attentions:
        # A layer without an indexer either takes an earlier layer's selection, or is not sparse.
        if attention.indexer or "prev_topk_indices" in inspect.signature(attention.forward).parameters:
            edits.intercept(sys.modules[type(attention).__module__], _BUILD_MASK, _mask_of_selection)
            edits.set(attention, "indexer", SelectAll(budget))


PATCH = Patch(
    targets=(
        Target("transformers.masking_utils", _BUILD_MASK),
        Target.of("deepseek_v32", "select_indexer_tokens"),
        Target.of("qwen4", "select_compression_indices"),
    ),
    reason="paged attention keeps no keys for an indexer, which selects all of a short context anyway",
    releases=">=5.0.0.dev0",
    remove_when="paged attention applies an indexer's selection",
    find=_find,
    apply=_apply,
    examples=tuple(
        Example(family, DEEPSEEK | {"index_topk": 12, "index_head_dim": 16}, attention=PLAIN_ATTENTION)
        for family in ("deepseek_v32", "glm_moe_dsa")
    ),
    is_needed=lambda model: functions_called(model)["searchsorted"] > 0,
)
