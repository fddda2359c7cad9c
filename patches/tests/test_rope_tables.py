"""On Gaudi, the cosines and sines of a long context come from tables that the host makes."""

import copy
import re

import pytest
import torch
import transformers
from msgspec.structs import replace
from torch.utils._pytree import tree_leaves

from families import BY_NAME, FAMILIES
from gaudi import run_on_card
from references import Reference
from small_models import SIZES, greedy, open_engine, run, save_model, token_ids
from tgi_patches.patch import Edits, PatchContext
from tgi_patches.probe import functions_called
from tgi_patches.rope_tables import PATCH
from tgi_patches.series import apply_series
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.loading import load_weights
from tgi_server.planner.memory import plan_memory
from tgi_server.protocol.errors import StartupError

CONTEXT = 8320
LONG = {"max_position_embeddings": CONTEXT}
# These have no RoPE, or keep a table of their own.
WITHOUT_ANGLES = ("gpt2", "opt", "bloom", "mpt", "gptj", "codegen", "nemotron_h", "jamba", "kimi_linear")
CASES = {
    each.name: (each.model_type, each.config) for each in FAMILIES if each.model_type not in WITHOUT_ANGLES
}
CASES |= {
    "float32 angles": ("olmo2", {}),
    "complex angles": ("llama4_text", {"moe_layers": [], "intermediate_size_mlp": 8, "head_dim": 16}),
}


def angles_of(model, positions):
    """Returns all that the model's rotary modules give its layers."""
    outputs = []
    for name, module in model.named_modules():
        if re.search(r"rotary_emb\w*(\.\d+)?$", name):
            module.register_forward_hook(lambda _, args, output: outputs.append(output))
    model(torch.ones_like(positions), position_ids=positions, use_cache=False)
    return tree_leaves(outputs)


@pytest.mark.parity
@pytest.mark.parametrize("name", CASES)
def test_the_tables_hold_the_stock_angles_to_the_bit(name):
    family, overrides = CASES[name]
    if name in BY_NAME and BY_NAME[name].needs_transformers_5 and transformers.__version__.startswith("4."):
        pytest.skip(f"{name} needs transformers 5")
    config = transformers.AutoConfig.for_model(family, **SIZES | LONG | copy.deepcopy(overrides))
    stock = transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16)
    model, positions = copy.deepcopy(stock), torch.tensor([[0, 5, 8193], [CONTEXT - 1, 8192, 1]])
    edits = (
        apply_series(stock, PatchContext(CONTEXT)),
        apply_series(model, PatchContext(CONTEXT, None, CONTEXT)),
    )
    try:
        wanted = angles_of(stock, positions)
        assert wanted
        torch.testing.assert_close(angles_of(model, positions), wanted, rtol=0, atol=0)
        assert not functions_called(model).keys() & {"cos", "sin", "polar"}
    finally:
        for each in reversed(edits):
            each.undo()


def test_multimodal_rope_gets_the_stock_angles_for_text():
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    rotary = modeling.Qwen3_5TextRotaryEmbedding(transformers.AutoConfig.for_model("qwen3_5_text"))
    inputs = torch.zeros(1), torch.tensor([[7, 0], [2, 9]]).expand(3, -1, -1)
    wanted = rotary(*inputs)
    PATCH.apply(None, rotary, PatchContext(10, None, 10), Edits())
    torch.testing.assert_close(rotary(*inputs), wanted)


def plan_for_card(folder, **settings):
    settings = {"device": "hpu", "device_memory": 2**35, "max_batch_size": 1} | settings
    return create_engine_config(Config.from_settings(model_id=folder, **settings), plan_only=True)


def table_bytes(engine_config):
    return sum(
        each.nbytes for name, each in load_weights(engine_config).named_buffers() if ".tables." in name
    )


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    family = BY_NAME["Gemma 3"]
    return save_model(tmp_path_factory.mktemp("model"), family.model_type, **family.config, **LONG)


@pytest.mark.parametrize(
    ("settings", "positions"),
    [
        ({"max_total_tokens": 8192}, 0),
        ({"max_total_tokens": 8193, "disable_custom_kernels": True}, 8193),
        ({"max_total_tokens": 64, "fine_tuning": True, "max_training_tokens": 8200}, 8200),
    ],
)
def test_a_card_gets_tables_beyond_8192_and_the_plan_counts_them(gemma, tmp_path, settings, positions):
    engine_config = plan_for_card(gemma, adapter_dir=str(tmp_path), **settings)
    plan = engine_config.plan
    without = plan_memory(plan.limits, plan.model, replace(plan.device, max_angle=None))
    # Each of two kinds of layer has a cosine and a sine for 16 channels.
    assert table_bytes(engine_config) == plan.memory.total - without.total == positions * 2 * 2 * 16 * 4


def test_a_rotary_module_that_fits_no_table_is_refused_by_name(gemma, monkeypatch):
    engine_config = plan_for_card(gemma, max_total_tokens=8193)
    rotary = transformers.models.gemma3.modeling_gemma3.Gemma3RotaryEmbedding
    monkeypatch.setattr(rotary, "forward", lambda self, x, position_ids, layer_type=None: torch.zeros(3))
    with pytest.raises(StartupError, match=r"Gemma3RotaryEmbedding.*--max-total-tokens .* within 8192"):
        load_weights(engine_config)


def answer_on_card(folder, has_tables, settings):
    from tgi_server.model import loading

    if not has_tables:
        loading.rope_table_positions = lambda *_: 0
    limits = {
        "max_total_tokens": CONTEXT,
        "max_batch_total_tokens": CONTEXT,
        "max_batch_prefill_tokens": 2048,
    }
    engine = open_engine(folder, device="hpu", dtype="float32", max_batch_size=1, **limits, **settings)
    [outputs] = run(engine, greedy(0, 8250, 4))
    return token_ids(outputs), [output.token.logprob for output in outputs]


@pytest.mark.release
@pytest.mark.parametrize(
    ("has_tables", "settings"),
    [
        (False, {"execution": "eager"}),
        (True, {"execution": "eager", "disable_custom_kernels": True}),
        (True, {"execution": "compile"}),
        (True, {"execution": "graphs"}),
    ],
    ids=["no tables", "unfused", "compile", "graphs"],
)
def test_an_answer_beyond_8192_equals_transformers_only_with_the_tables(gemma, has_tables, settings):
    variables = {"PT_HPU_LAZY_MODE": str(int(settings["execution"] == "graphs"))}
    answer, scores = run_on_card(answer_on_card, gemma, has_tables, settings, variables=variables)
    wanted = Reference(gemma).logprobs([*greedy(0, 8250).prompt_ids, *answer])[-len(answer) :]
    assert (scores == pytest.approx(wanted, abs=1e-3)) == has_tables
