import logging
from collections import Counter

import pytest
import torch

from references import Reference
from small_models import random_prompt, save_model
from tgi_patches.patch import FusedOperators
from tgi_patches.series import apply_series, read_series

FAMILIES = sorted({target.family for patch in read_series().values() for target in patch.targets})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_series_takes_effect_changes_no_logit_and_can_be_undone(tmp_path, caplog, family):
    calls = Counter()

    def rms_norm(hidden, weight, epsilon):
        calls["norm"] += 1
        return torch.nn.functional.rms_norm(hidden, weight.shape, weight, epsilon)

    def rotate(heads, cos, sin):
        calls["rope"] += 1
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    model = Reference(save_model(tmp_path, family)).model
    batch = torch.tensor([random_prompt(9, seed) for seed in range(2)])
    stock = model(batch).logits
    with caplog.at_level(logging.INFO, "tgi_patches"):
        undo = apply_series(FusedOperators(rms_norm, rotate))
    try:
        torch.testing.assert_close(model(batch).logits, stock, rtol=1e-4, atol=1e-4)
    finally:
        undo()
    assert torch.equal(model(batch).logits, stock)
    assert calls == {"norm": 5, "rope": 4}
    logged = [message.split()[1] for message in caplog.messages if f" of {family}:" in message]
    assert logged == list(read_series())
