"""Probes a patch on small random models on the CPU: is it still needed, and does it preserve the logits?"""

import copy
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import eager_mask

from tgi_patches.patch import Edits, Example, FusedOperators, Patch, PatchContext

PLAIN_ATTENTION = "tgi_patches_plain"  # stands in for paged attention
_TOLERANCE = 1e-4
_BFLOAT16_TOLERANCE = 3e-2
_SIZES: dict[str, Any] = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class ProbeResult(NamedTuple):
    """The result of probing a patch."""

    is_needed: bool
    failure: str | None  # why the patched model does not match the original, if it does not

    def __str__(self) -> str:
        if not self.is_needed:
            return "not needed with this release"
        return self.failure or "still needed, and equal to the original"


def probe(patch: Patch, family: str | None = None) -> ProbeResult:
    """Probes a patch on its examples. With `family`, it uses only that family's, if there are any."""
    examples = [each for each in patch.examples if each.family == family] or patch.examples
    # Logging is disabled, because users would take messages about an example to be about their model.
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        outcomes = [_probe_example(patch, example) for example in examples]
    finally:
        logging.disable(previous_level)
    needed = [outcome for outcome in outcomes if outcome.is_needed]
    return ProbeResult(bool(needed), next(filter(None, (outcome.failure for outcome in outcomes)), None))


def functions_called(model: Any) -> Counter[str]:
    """Counts the torch functions that one forward pass calls, for use in a patch's `is_needed`."""
    calls: Counter[str] = Counter()

    class CallCounter(TorchFunctionMode):
        def __torch_function__(
            self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            calls[getattr(function, "__name__", "")] += 1
            return function(*args, **(kwargs or {}))

    with CallCounter():
        _logits(model, 4)
    return calls


def computes(stock: Callable[..., Any], replacement: Callable[..., Any], *args: Tensor) -> bool:
    """Returns whether a stock function gives the replacement's dtypes and values, but for rounding."""
    tolerance = _TOLERANCE if all(each.dtype == torch.float32 for each in args) else _BFLOAT16_TOLERANCE
    wanted = replacement(*args)
    try:
        found = stock(*args)
        pairs = [(found, wanted)] if isinstance(wanted, Tensor) else zip(found, wanted, strict=True)
        return all(
            (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, tolerance, tolerance)
            for a, b in pairs
        )
    except Exception:  # a function that computes something else can also fail in any way
        return False


def _probe_example(patch: Patch, example: Example) -> ProbeResult:
    edits, context = Edits(), PatchContext(example.context_tokens, _PLAIN_OPERATORS, example.context_tokens)
    is_needed = True
    try:
        # Use two models, because running one can change it: stock RoPE keeps its last call's frequencies.
        stock, model = _build(example), _build(example)
        expected = _logits(stock, example.context_tokens)
        is_needed = patch.is_needed(stock)
        for module in patch.find(model, context):
            patch.apply(model, module, context, edits)
        error = (_logits(model, example.context_tokens) - expected).abs().max().item()
        if not error <= _TOLERANCE:
            return ProbeResult(is_needed, f"it changes {example.family}'s logits by {error:.2g}")
        return ProbeResult(
            is_needed, f"it has no effect on {example.family}" if patch.is_needed(model) else None
        )
    except Exception as error:  # an unknown release can fail in any way
        cause = str(error).partition("\n")[0]
        return ProbeResult(is_needed, f"it fails on {example.family} ({type(error).__name__}: {cause})")
    finally:
        edits.undo()


def _build(example: Example) -> Any:
    config = transformers.AutoConfig.for_model(example.family, **_SIZES | copy.deepcopy(dict(example.config)))
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=example.attention)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    return model


def _logits(model: Any, length: int) -> Tensor:
    return model(torch.arange(2 * length).view(2, length) % _SIZES["vocab_size"], use_cache=False).logits


def plain_rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.nn.functional.rms_norm(hidden.float(), weight.shape, weight.float(), epsilon).to(
        hidden.dtype
    )


def plain_rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = heads.shape[-1] // 2
    return heads * cos + heads.roll(half, -1) * sin * heads.new_tensor([-1.0] * half + [1.0] * half)


def _plain_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    alibi_slopes: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attends under an additive mask, or causally if there is none."""
    if mask is None:
        distances = torch.arange(key.shape[2])[:, None] - torch.arange(key.shape[2])
        mask = torch.where(distances < 0, -torch.inf, 0)
        mask = mask if alibi_slopes is None else mask - alibi_slopes[:, None, None] * distances
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2), None


transformers.AttentionInterface.register(PLAIN_ATTENTION, _plain_attention)
transformers.AttentionMaskInterface.register(PLAIN_ATTENTION, eager_mask)
_PLAIN_OPERATORS = FusedOperators(plain_rms_norm, plain_rotate)
