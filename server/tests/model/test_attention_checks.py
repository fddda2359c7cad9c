"""A model either matches transformers or is refused, whatever it does with masks and positions."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

from references import Reference
from small_models import SIZES, VOCABULARY, greedy, open_engine, run, save_model, token_ids
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.protocol.errors import StartupError

pytestmark = pytest.mark.parity

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
BASE_SETTINGS = {"dtype": "float32", "disable_custom_kernels": True, "disable_grammar_support": True}
needs_llama_4 = pytest.mark.skipif(
    Version(transformers.__version__) < Version("4.56.1"), reason="its experts mix tokens before that release"
)
LLAMA_4 = SIZES | {
    "model_type": "llama4_text",
    "head_dim": 16,
    "intermediate_size_mlp": 48,
    "num_local_experts": 2,
    "no_rope_layers": [1, 0],
    "pad_token_id": 0,
}


def plan(folder, config_json, **settings):
    """Returns the plan that `plan` and a launch both make from the config alone."""
    Path(folder, "config.json").write_text(json.dumps(config_json))
    config = Config.from_settings(
        model_id=str(folder), **{"max_total_tokens": 128} | BASE_SETTINGS | settings
    )
    return create_engine_config(config, plan_only=True).plan


def serve_and_compare(folder, config_json, lengths=(5, 18, 70), **settings):
    """Checks the engine's logprobs against transformers, and returns the runner that served the model."""
    overrides = dict(config_json)
    stock = Reference(
        save_model(folder, overrides.pop("model_type"), **overrides), attn_implementation="eager"
    )
    engine = open_engine(str(folder), **BASE_SETTINGS | settings)
    # No token is repeated, because a model with top-k attention would break the ties by the row's width.
    prompts = [tuple(random.Random(length).sample(range(3, VOCABULARY), length)) for length in lengths]
    requests = [greedy(number, 0, 4, score_prompt=True, prompt_ids=ids) for number, ids in enumerate(prompts)]
    for request, outputs in zip(requests, run(engine, *requests), strict=True):
        scores = [each.logprob for each in (*outputs[0].prompt_scores, *(output.token for output in outputs))]
        assert scores == pytest.approx(stock.logprobs([*request.prompt_ids, *token_ids(outputs)]), abs=2e-3)
    return engine.plan.model.runner


@needs_llama_4
@pytest.mark.parametrize("chunk", [2, 16, 255])  # the last one ends within the mask's rows that are read
def test_chunked_attention_is_read_from_the_mask(tmp_path, chunk):
    groups = plan(tmp_path, LLAMA_4 | {"attention_chunk_size": chunk}).model.cache_groups
    assert [(group.window, group.is_chunked) for group in groups] == [(chunk, True), (None, False)]


@needs_llama_4
@pytest.mark.skipif(not IS_TRANSFORMERS_4, reason="a patch covers it")
def test_an_attention_temperature_is_refused_with_limits_that_work(tmp_path):
    config_json = LLAMA_4 | {"floor_scale": 32}
    with pytest.raises(StartupError, match=r"floor_scale 32; a --max-total-tokens of at most 32"):
        plan(tmp_path, config_json)
    limits = {"max_total_tokens": 32, "max_batch_prefill_tokens": 31}
    assert serve_and_compare(tmp_path, config_json, (20, 28), **limits) == "paged"


@needs_llama_4
def test_a_step_longer_than_any_request_does_not_raise_the_temperature(tmp_path):
    serve_and_compare(tmp_path, LLAMA_4 | {"floor_scale": 32}, (20, 28), max_total_tokens=32)


def test_gpt2_per_layer_attention_scale_is_applied(tmp_path):
    config_json = {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}
    assert serve_and_compare(tmp_path, config_json, (18,)) == ("dense" if IS_TRANSFORMERS_4 else "paged")


def test_a_sliding_window_that_only_the_config_names_is_not_applied(tmp_path):
    assert serve_and_compare(tmp_path, SIZES | {"model_type": "llama", "sliding_window": 9}) == "paged"


@pytest.mark.parametrize(
    ("config_json", "cause"),
    [
        ({"model_type": "roberta", "is_decoder": True}, "positions that do not come from position_ids"),
        pytest.param(
            {"model_type": "gemma3_text", "head_dim": 16, "use_bidirectional_attention": True},
            "attend to later tokens",
            marks=pytest.mark.skipif(IS_TRANSFORMERS_4, reason="needs transformers 5"),
        ),
    ],
)
def test_what_neither_runner_reproduces_is_refused(tmp_path, config_json, cause):
    with pytest.raises(StartupError, match=cause):
        plan(tmp_path, SIZES | config_json)


def test_an_unknown_attention_argument_selects_the_fallback_runner(tmp_path, monkeypatch):
    attention = transformers.models.llama.modeling_llama.LlamaAttention
    stock = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *args, **kwargs: stock(*args, **kwargs, dilation=2))
    model = plan(tmp_path, SIZES | {"model_type": "llama"}).model
    assert model.runner == "dense"
    assert "dilation" in model.runner_reason


def test_autocast_accepts_the_meta_device_only_inside_the_block():
    stock = torch.autocast
    with autocast_on_meta():
        with torch.autocast(device_type="meta", enabled=False):
            assert torch.ones(2, device="meta").sum().is_meta
        assert not torch.is_autocast_enabled("meta")
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.is_autocast_enabled("cpu")
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
    assert torch.autocast is stock
    with pytest.raises(RuntimeError), torch.autocast("meta", enabled=False):
        pass
