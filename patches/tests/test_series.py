import logging

import pytest
import torch

from references import Reference
from small_models import open_engine, random_prompt, run, save_model, token_ids
from tgi_patches.fingerprint import fingerprint, installed_release, is_recorded, read_records
from tgi_patches.patch import PatchContext
from tgi_patches.probe import _PLAIN_OPERATORS, ProbeResult, probe
from tgi_patches.series import apply_series, read_series
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.layers.tensor_parallel import RowParallel
from tgi_server.model.loading import load_weights
from tgi_server.model.parallel.partition import RankPartition
from tgi_server.protocol.messages import Request

SERIES = {name: patch for name, patch in read_series().items() if patch.covers(installed_release())}
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}


def long_rope(trained):
    factors = {"short_factor": [1.5] * 8, "long_factor": [6.0] * 8}
    return {
        "original_max_position_embeddings": trained,
        "rope_scaling": {"type": "longrope", **factors},
        "pad_token_id": 0,
    }


@pytest.mark.parametrize("name", SERIES)
def test_each_patch_is_needed_takes_effect_and_equals_the_original(name):
    assert probe(SERIES[name]) == ProbeResult(is_needed=True, failure=None)
    assert installed_release() not in read_records() or all(map(is_recorded, SERIES[name].targets))


@pytest.mark.parity
def test_the_series_applies_in_order_and_can_be_undone(tmp_path, caplog):
    model = Reference(save_model(tmp_path, "mixtral", num_local_experts=4, head_dim=16, **DYNAMIC)).model
    batch = torch.tensor([random_prompt(9, seed) for seed in range(2)])
    stock, layout = model(batch).logits, repr(model)
    with caplog.at_level(logging.INFO, "tgi_patches"):
        edits = apply_series(model, PatchContext(64, _PLAIN_OPERATORS, 64))
    try:
        torch.testing.assert_close(model(batch).logits, stock, rtol=1e-4, atol=1e-4)
        assert repr(model) != layout
    finally:
        edits.undo()
    assert torch.equal(model(batch).logits, stock)
    assert repr(model) == layout
    for_other_families = ("plain_linears", "real_rope", "attention_temperature", "llama4_experts")
    for_other_families += ("alibi_attention", "sparse_attention", "decoder_positions")
    applied = [name for name in SERIES if name not in for_other_families]
    assert all(SERIES[name].is_needed(model) for name in applied)
    assert [message.split()[1] for message in caplog.messages if message.startswith("Patch")] == applied


@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "overrides", "lengths"),
    [
        ("llama", DYNAMIC, (1, 41, 100)),
        ("phi3", long_rope(128), (1, 41, 100)),
        ("phi3", long_rope(32), (33, 41, 100)),
        ("mixtral", {"num_local_experts": 4}, (1, 17, 41)),
        ("qwen2_moe", QWEN | {"shared_expert_intermediate_size": 24}, (1, 17, 41)),
        ("qwen3_moe", QWEN | {"norm_topk_prob": True, "head_dim": 16}, (1, 17, 41)),
    ],
    ids=["dynamic", "short LongRoPE", "long LongRoPE", "mixtral", "qwen2_moe", "qwen3_moe"],
)
def test_a_batch_on_a_patched_model_equals_transformers(tmp_path, caplog, family, overrides, lengths):
    if family == "qwen2_moe" and "listed_experts" in SERIES:
        pytest.skip("needs transformers 5")
    folder = save_model(tmp_path, family, **overrides)
    requests = [
        Request(id=n, prompt_ids=random_prompt(length, n), max_new_tokens=12, ignore_eos=True)
        for n, length in enumerate(lengths)
    ]
    stock = Reference(folder)
    for request, outputs in zip(
        requests, run(open_engine(folder, execution="graphs"), *requests), strict=True
    ):
        answer = token_ids(outputs)
        assert answer == stock.greedy_choices(request.prompt_ids, answer)
        expected = stock.logprobs([*request.prompt_ids, *answer])[-len(answer) :]
        assert [output.token.logprob for output in outputs] == pytest.approx(expected, abs=1e-3)
    assert caplog.text.count("long factors apply to every request") == (lengths[0] == 33)


@pytest.mark.parity
def test_sharded_experts_are_summed_once_for_each_block(tmp_path):
    folder = save_model(tmp_path, "mixtral", num_local_experts=4)
    engine_config = create_engine_config(Config.from_settings(model_id=folder))
    partition = RankPartition(engine_config.structure, RankInfo(ParallelLayout(tensor=2)))
    layer = partition.take_apart(load_weights(engine_config, partition), engine_config.structure).layers[0]
    summed = [name for name, module in layer.named_modules() if isinstance(module, RowParallel)]
    assert [name.rpartition(".")[2] for name in summed] == ["o_proj", "experts"]


SOURCE = "def f(a, b=1):\n    return g(a) + b\n"


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        (
            '    def f(a: int,\n b = 1,) -> int:\n        """Doc."""\n# why\n        return (g( a )+b)\n',
            True,
        ),
        (SOURCE.replace("\n", "\r\n"), True),
        (SOURCE.replace("b=1", "b=1.0"), False),
        (SOURCE.replace("b=1", "b=None"), False),
        (SOURCE.replace("+", "-"), False),
        (f"@wrapped\n{SOURCE}", False),
    ],
)
def test_a_fingerprint_depends_on_the_code_and_not_its_layout(other, is_same):
    assert (fingerprint(other) == fingerprint(SOURCE)) == is_same


def test_a_fingerprint_is_the_same_on_every_python():
    assert fingerprint(SOURCE) == "26e926b2d45cef46"
