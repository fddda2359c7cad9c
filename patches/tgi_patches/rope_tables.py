"""Looks RoPE's cosines and sines up in tables that the stock rotary modules compute on the host."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.experts import DEEPSEEK
from tgi_patches.patch import Edits, Example, Patch, PatchContext
from tgi_patches.probe import functions_called

_TWO_TYPES = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}}
_AXES = 3  # of multimodal RoPE


class RopeTableError(Exception):
    """A rotary module is of a kind that cannot be replaced by a table."""


class _Table(nn.Module):
    """One output of a rotary module, in float32, with a row for each position."""

    rows: Tensor
    axes: Tensor | None  # with multimodal RoPE, [axes, 1, 1, channels]: 1 where a channel reads that axis

    def __init__(self, rows: Tensor, has_input_dtype: bool, axes: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("axes", axes, persistent=False)
        self._has_input_dtype = has_input_dtype  # some families rotate in float32 whatever the input is

    def forward(self, positions: Tensor, input_dtype: torch.dtype) -> Tensor:
        if positions.dim() == 3 and self.axes is None:
            positions = positions[0]  # such a model is served for text only, whose axes are equal
        found = self.rows.index_select(0, positions.flatten()).unflatten(0, positions.shape)
        if positions.dim() == 3 and self.axes is not None:
            found = (found * self.axes).sum(0)
        return found.to(input_dtype) if self._has_input_dtype else found


class _TableRotary(nn.Module):
    """Replaces the class of a stock rotary module."""

    def forward(self: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        outputs = tuple([table(position_ids, x.dtype) for table in self.tables[str(layer_type)]])
        return outputs if len(outputs) > 1 else outputs[0]


def table_bytes_per_position(model: nn.Module) -> int:
    """Returns the size of one row of all the tables that a model would get. It may be on the meta device."""
    try:
        tables = [_tabulate(rotary, 2) for rotary in _rotary_modules(model)]
    except RopeTableError:
        return 0  # that is reported at loading, and only if the tables are needed
    return sum(
        rows[0].nbytes for each in tables for name, rows in each.named_buffers() if name.endswith("rows")
    )


def _rotary_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that turn positions into angles at every call. Some others keep a table already."""
    return [
        module
        for module in model.modules()
        if any(name.endswith("inv_freq") for name in module._buffers)
        and "position_ids" in inspect.signature(module.forward).parameters
    ]


def _tabulate(rotary: Any, positions: int) -> nn.ModuleDict:
    """Returns a rotary module's tables, by layer type."""
    try:
        has_types = "layer_type" in inspect.signature(rotary.forward).parameters
        layer_types = list(rotary.rope_type) if has_types else [None]
        return nn.ModuleDict(
            {str(each): _tabulate_layer_type(rotary, positions, each) for each in layer_types}
        )
    except Exception as error:  # an unknown module can fail in any way
        cause = f"{type(error).__name__}: {error}"
        raise RopeTableError(f"none can be made from {type(rotary).__name__} ({cause})") from error


def _tabulate_layer_type(rotary: Any, positions: int, layer_type: str | None) -> nn.ModuleList:
    device, options = next(rotary.buffers()).device, {"layer_type": layer_type} if layer_type else {}

    def evaluate(count: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        hidden = torch.zeros((1, count, 1), dtype=dtype, device=device)
        outputs = rotary(hidden, position_ids=torch.arange(count, device=device)[None], **options)
        outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
        if any(each.shape[:-1] != (1, count) for each in outputs):
            raise ValueError("its output is not one vector for each position")
        return outputs

    outputs = evaluate(positions, torch.float32)
    axes: list[Tensor | None] = [None] * len(outputs)
    if len(getattr(rotary, "mrope_section", None) or ()) == _AXES:
        # Token n has NaN on axis n, which shows in the channels that read it.
        marked = torch.full((_AXES,), torch.nan, device=device).diag()[:, None]
        found = rotary(torch.zeros((1, _AXES, 1), device=device), position_ids=marked, **options)
        axes = [each.isnan().float().view(_AXES, 1, 1, -1) for each in found]
    triples = zip(outputs, evaluate(1, torch.bfloat16), axes, strict=True)
    return nn.ModuleList(
        _Table(wide[0], narrow.dtype == torch.bfloat16, mask) for wide, narrow, mask in triples
    )


def _apply(model: Any, rotary: Any, context: PatchContext, edits: Edits) -> None:
    edits.set(rotary, "tables", _tabulate(rotary, context.rope_table_positions))
    edits.set(rotary, "__class__", _TableRotary)


PATCH = Patch(
    targets=(),
    reason="the device's cosine and sine may be wrong for the angles of a long context",
    releases=">=4.55",
    remove_when="transformers looks the angles up in a table",
    find=lambda model, context: _rotary_modules(model) if context.rope_table_positions else [],
    apply=_apply,
    examples=(Example("llama", _YARN), Example("gemma3_text", _TWO_TYPES), Example("deepseek_v3", DEEPSEEK)),
    is_needed=lambda model: functions_called(model)["cos"] > 0,
)
