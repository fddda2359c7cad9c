"""The fused norm and RoPE replace the stock code in just the families that compute the same."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from families import BY_NAME, FAMILIES
from gaudi import run_on_card
from small_models import (
    SIZES,
    check_batch_matches_transformers,
    open_engine,
    random_prompt,
    save_family,
    seeded,
)
from tgi_patches import fused_rms_norm
from tgi_patches.patch import FusedOperators, PatchContext
from tgi_patches.probe import _PLAIN_OPERATORS, plain_rms_norm, plain_rotate
from tgi_patches.series import apply_series

CONFIGS = {each.name: (each.model_type, each.config) for each in FAMILIES}
CONFIGS |= {
    "Cohere": ("cohere", {"use_qk_norm": True}),
    "GLM-4": ("glm4", {"head_dim": 16, "pad_token_id": 0}),
    "OLMo 2": ("olmo2", {}),
    "Nemotron": ("nemotron", {}),
    "Phi-4 mini": ("phi3", {"pad_token_id": 0, "partial_rotary_factor": 0.75}),
}
# These are the calls of the fused norm and of the fused rotation in two layers. Others make neither.
CALLS = {
    **dict.fromkeys(("Llama 2", "Llama 3", "Mistral", "Qwen 2", "Gemma", "Phi-3", "Phi-4 mini"), (5, 4)),
    **dict.fromkeys(("Mixtral", "Qwen 2 MoE"), (5, 4)),
    **dict.fromkeys(("Qwen 3", "Qwen 3 MoE", "Gemma 2", "OLMo 2"), (9, 4)),
    **dict.fromkeys(("GPT-NeoX", "Falcon", "Falcon 40B", "StarCoder 2", "Nemotron"), (0, 4)),
    **dict.fromkeys(("Qwen 3.5", "LFM2"), (7, 2)),
    **dict.fromkeys(("Llama 4", "gpt-oss"), (5, 0)),
    "Nemotron-H": (4, 0),
    "Granite SWA": (5, 4),
    "Gemma 4": (13, 4),
    "Gemma 4 E": (28, 6),
    "GLM-4.7-Flash": (9, 0),
    "Gemma 3": (13, 4),
    "DeepSeek 2": (7, 0),
    "DeepSeek 3": (9, 0),
    "GLM-4": (9, 0),
    "Jamba": (8, 0),
    "Kimi Linear": (6, 0),
    "DeepSeek 3.2": (9, 4),
}


def build(name):
    if name in BY_NAME and BY_NAME[name].needs_transformers_5 and transformers.__version__.startswith("4."):
        pytest.skip(f"{name} needs transformers 5")
    family, overrides = CONFIGS[name]
    config = transformers.AutoConfig.for_model(family, **SIZES | copy.deepcopy(overrides))
    return seeded(transformers.AutoModelForCausalLM.from_config(config)).eval().requires_grad_(False)


@contextlib.contextmanager
def fused(model):
    """Yields the counts of the operators' calls."""
    calls = Counter()

    def counted(operator):
        return lambda *args: calls.update([operator]) or operator(*args)

    operators = FusedOperators(counted(plain_rms_norm), counted(plain_rotate))
    edits = apply_series(model, PatchContext(64, operators))
    try:
        yield calls
    finally:
        edits.undo()


@pytest.mark.parity
@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_keeps_its_logits_and_is_fused_where_it_matches(name):
    model, batch = build(name), torch.tensor([random_prompt(9, seed) for seed in range(2)])
    wanted = model(batch).logits
    with fused(model) as calls:
        torch.testing.assert_close(model(batch).logits, wanted, rtol=1e-4, atol=1e-4)
    assert (calls[plain_rms_norm], calls[plain_rotate]) == CALLS.get(name, (0, 0))


@pytest.mark.parity
def test_a_family_that_rotates_one_tensor_at_a_time_is_fused():
    modeling = pytest.importorskip("transformers.models.gemma3n.modeling_gemma3n")
    generator = torch.Generator().manual_seed(0)
    heads, angles = torch.randn(2, 4, 4, 8, generator=generator), torch.randn(2, 1, 4, 8, generator=generator)
    wanted = [modeling.apply_rotary_pos_emb(heads, *angles, unsqueeze_dim=axis) for axis in (1, 2)]
    with fused(modeling.Gemma3nTextScaledWordEmbedding(2, 2, 0)) as calls:
        found = [modeling.apply_rotary_pos_emb(heads, *angles, unsqueeze_dim=axis) for axis in (1, 2)]
    torch.testing.assert_close(found, wanted)
    assert calls[plain_rotate] == 2


@pytest.mark.parity
def test_angles_in_float32_rotate_bfloat16_heads_as_the_stock_code_does():
    model, batch = build("OLMo 2").bfloat16(), torch.tensor([random_prompt(9, 0)])
    wanted = model(batch).logits
    with fused(model) as calls:
        torch.testing.assert_close(model(batch).logits, wanted)
    assert calls[plain_rotate] == 4


def test_one_plus_the_weight_is_not_rounded_to_bfloat16():
    model = build("Gemma").bfloat16()
    norm, hidden = (
        model.model.norm,
        torch.randn(1, 50, 64, generator=torch.Generator().manual_seed(0)).bfloat16(),
    )
    wanted, rounded = norm(hidden), plain_rms_norm(hidden, 1 + norm.weight, norm.eps)
    with fused(model) as calls:
        assert (norm(hidden) != wanted).float().mean() < 0.01 < 0.1 < (rounded != wanted).float().mean()
    assert calls[plain_rms_norm] == 1


@pytest.mark.release
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["Gemma", "Qwen 3", "GPT-NeoX"])
def test_fused_layers_compile_to_one_graph_that_they_share(name, dynamic):
    model, graphs = build(name), []
    hidden = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0))
    angles = model.base_model.rotary_emb(hidden, torch.arange(5)[None])

    def run_layer(layer):
        return layer.forward(hidden, attention_mask=None, position_embeddings=angles)

    torch.compiler.reset()
    compiled = torch.compile(
        run_layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=dynamic
    )
    wanted = list(map(run_layer, model.base_model.layers))
    edits = apply_series(model, PatchContext(8, _PLAIN_OPERATORS))
    try:
        torch.testing.assert_close(list(map(compiled, model.base_model.layers)), wanted, rtol=1e-4, atol=1e-4)
    finally:
        edits.undo()
    [graph] = graphs
    assert "roll" in graph.code  # only the stand-in for the fused rotation calls it


def normed(hidden, epsilon=1e-6):
    return (hidden.float() * (hidden.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(
        hidden.dtype
    )


@pytest.mark.parametrize(
    ("forward", "matches"),
    [
        (lambda self, x: self.weight * normed(x), True),
        (lambda self, x: self.weight * normed(x, 2e-6), False),
        (lambda self, x: self.weight * normed(x - x.mean(-1, keepdim=True)), False),
        (lambda self, x: self.weight * normed(x.clamp(-1000, 1000)), False),
        (lambda self, x: self.weight * normed(x.unflatten(-1, (2, -1))).flatten(-2), False),
        (lambda self, x: self.weight * normed(x).float(), False),
        (lambda self, x, gate=None: self.weight * normed(x if gate is None else x * gate), False),
    ],
    ids=["the same", "epsilon", "mean", "clamp", "groups", "dtype", "gate"],
)
def test_a_norm_that_differs_in_one_detail_is_left_alone(forward, matches):
    norm = type("Norm", (LlamaRMSNorm,), {"forward": forward})(64, 1e-6)
    assert fused_rms_norm.PATCH.find(norm, PatchContext(8, _PLAIN_OPERATORS)) == [norm] * matches


def serve_on_card(folder, execution):
    from habana_frameworks.torch import _runtime

    engine = open_engine(folder, device="hpu", execution=execution, dtype="float32", block_size=16)
    check_batch_matches_transformers(engine, folder)
    return _runtime.calls["FusedRMSNorm"], _runtime.calls["apply_rotary_pos_emb"]


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "execution"), [("Gemma 3", "compile"), ("Qwen 3", "graphs"), ("GPT-NeoX", "compile")]
)
def test_the_cards_operators_give_transformers_answers(tmp_path, name, execution):
    variables = {"PT_HPU_LAZY_MODE": str(int(execution == "graphs"))}
    calls = run_on_card(serve_on_card, save_family(tmp_path, BY_NAME[name]), execution, variables=variables)
    assert list(map(bool, calls)) == list(map(bool, CALLS[name]))
