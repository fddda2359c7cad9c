"""Prepares a rank's part of the draft, which then loads and runs like any other model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tgi_server.config.parallel import RankInfo
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.parallel.partition import RankPartition, draft_rank
from tgi_server.model.parts import ModelParts
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.planner import draft_plan


def draft_engine_config(target: EngineConfig) -> EngineConfig:
    checkpoint, structure = target.checkpoint.draft, target.structure.draft
    assert checkpoint is not None
    assert structure is not None
    device = target.device.for_draft(checkpoint.config, structure.spec)
    return EngineConfig(checkpoint.config, checkpoint, structure, device, draft_plan(target.plan))


class DraftPartition(RankPartition):
    """A rank's part of the draft, which takes and gives the target's token ids."""

    def __init__(self, draft: EngineConfig, rank_info: RankInfo, token_ids: Tensor | None) -> None:
        """`token_ids` are the target's ids for the draft's logits, if they differ."""
        super().__init__(draft.structure, draft_rank(draft.structure, rank_info))
        own_size, self._vocab_size = draft.structure.spec.vocab_size, draft.plan.model.vocab_size
        self._columns = None
        if token_ids is not None or own_size != self._vocab_size:
            token_ids = torch.arange(min(own_size, self._vocab_size)) if token_ids is None else token_ids
            columns = torch.full((self._vocab_size,), own_size, dtype=torch.int32)
            columns[token_ids] = torch.arange(len(token_ids), dtype=torch.int32)
            self._columns = columns.to(draft.device.torch_device)

    def take_apart(self, model: Any, structure: ModelStructure) -> ModelParts:
        parts, rows = (
            super().take_apart(model, structure),
            structure.parameters[f"{structure.embedding_name}.weight"][0],
        )
        if rows < self._vocab_size:
            parts.embedding.register_forward_pre_hook(lambda _, args: args[0].clamp(max=rows - 1))
        if self._columns is not None:
            head = model.get_submodule(structure.lm_head_name)
            model.set_submodule(structure.lm_head_name, _TargetLogits(head, self._columns))
        return parts


class _TargetLogits(nn.Module):
    """Orders a draft's logits by the target's ids, so that the same noise draws the same token from both."""

    columns: Tensor  # for each of those ids; the column after the last stands for a token that it lacks

    def __init__(self, head: nn.Module, columns: Tensor) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("columns", columns, persistent=False)

    @property
    def weight(self) -> Any:
        """Some stock models read their head's weight for its dtype."""
        return self.head.weight

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.pad(self.head(hidden), (0, 1), value=-torch.inf).index_select(-1, self.columns)
