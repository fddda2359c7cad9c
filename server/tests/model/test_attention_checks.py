"""A model gives transformers' tokens or is refused, whatever it does with masks and positions."""

import json
import random
from pathlib import Path

import pytest
import transformers
from packaging.version import Version
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import families
from shrinking import save_shrunk, shrink
from small_models import SIZES, VOCABULARY, greedy, open_engine, run, token_ids
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.errors import StartupError

pytestmark = pytest.mark.parity

IS_4 = transformers.__version__.startswith("4.")
PUBLISHED = sorted((Path(__file__).parents[4] / "shared" / "models").glob("*/config.json"))
PLAIN = {"dtype": "float32", "disable_custom_kernels": True, "disable_grammar_support": True}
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


def plan(folder, described, **settings):
    """From the config alone, as `plan` and a start both make it."""
    Path(folder, "config.json").write_text(json.dumps(described))
    config = Config.from_settings(model_id=str(folder), **{"max_total_tokens": 128} | PLAIN | settings)
    return create_engine_config(config, plan_only=True).plan


def serve_and_compare(folder, described, lengths=(5, 18, 70), **settings):
    """Returns the runner that served it."""
    stock = save_shrunk(folder, described)
    engine = open_engine(str(folder), **PLAIN | settings)
    # No token is repeated: a model that keeps its highest scores would break the ties by the row's width.
    prompts = [tuple(random.Random(length).sample(range(3, VOCABULARY), length)) for length in lengths]
    requests = [greedy(number, 0, 4, score_prompt=True, prompt_ids=ids) for number, ids in enumerate(prompts)]
    for request, outputs in zip(requests, run(engine, *requests), strict=True):
        scores = [each.logprob for each in (*outputs[0].prompt_scores, *(output.token for output in outputs))]
        assert scores == pytest.approx(stock.logprobs([*request.prompt_ids, *token_ids(outputs)]), abs=2e-3)
    return engine.plan.model.runner


@needs_llama_4
def test_chunked_attention_is_served_by_the_fallback_runner(tmp_path):
    assert serve_and_compare(tmp_path, LLAMA_4 | {"attention_chunk_size": 16}, (5, 40)) == "dense"


@needs_llama_4
def test_a_chunked_model_keeps_the_paged_runner_within_one_chunk(tmp_path):
    described = LLAMA_4 | {"attention_chunk_size": 48, "floor_scale": 49}
    assert serve_and_compare(tmp_path, described, (5, 45), max_total_tokens=49) == "paged"


@pytest.mark.parametrize(
    "settings",
    [
        {"max_total_tokens": 50},
        {"max_total_tokens": 40, "fine_tuning": True, "adapter_dir": ".", "max_training_tokens": 49},
    ],
)
@needs_llama_4
def test_one_token_beyond_a_chunk_is_not_left_to_the_paged_runner(tmp_path, settings):
    with pytest.raises(StartupError, match="attention_chunk_size 48"):
        plan(tmp_path, LLAMA_4 | {"attention_chunk_size": 48}, speculate=1, **settings)


@needs_llama_4
def test_an_attention_temperature_is_refused_with_limits_that_work(tmp_path):
    described = LLAMA_4 | {"floor_scale": 32}
    with pytest.raises(StartupError, match=r"floor_scale 32; a --max-total-tokens of at most 32"):
        plan(tmp_path, described)
    limits = {"max_total_tokens": 32, "max_batch_prefill_tokens": 31}
    assert serve_and_compare(tmp_path, described, (20, 28), **limits) == "paged"


@needs_llama_4
def test_a_step_longer_than_any_request_does_not_raise_the_temperature(tmp_path):
    serve_and_compare(tmp_path, LLAMA_4 | {"floor_scale": 32}, (20, 28), max_total_tokens=32)


def test_gpt2s_scale_for_each_layer_is_applied(tmp_path):
    described = shrink(transformers.GPT2Config(scale_attn_by_inverse_layer_idx=True).to_dict())
    assert serve_and_compare(tmp_path, described, (18,)) == ("dense" if IS_4 else "paged")


def test_a_window_that_the_mask_does_not_have_is_not_applied(tmp_path):
    assert serve_and_compare(tmp_path, SIZES | {"model_type": "llama", "sliding_window": 9}) == "paged"


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        ({"model_type": "roberta", "is_decoder": True}, "positions that do not come from position_ids"),
        pytest.param(
            {"model_type": "gemma3_text", "head_dim": 16, "use_bidirectional_attention": True},
            "attend to later tokens",
            marks=pytest.mark.skipif(IS_4, reason="needs transformers 5"),
        ),
    ],
)
def test_what_neither_runner_reproduces_is_refused(tmp_path, described, cause):
    with pytest.raises(StartupError, match=cause):
        plan(tmp_path, SIZES | described)


def test_an_unknown_argument_of_the_attention_is_not_dropped(tmp_path, monkeypatch):
    attention = transformers.models.llama.modeling_llama.LlamaAttention
    stock = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *args, **kwargs: stock(*args, **kwargs, dilation=2))
    model = plan(tmp_path, SIZES | {"model_type": "llama"}).model
    assert (model.runner, "dilation" in model.runner_reason) == ("dense", True)


def sweep(folder, described):
    """Some families pass the probe only in bfloat16, which their published configs name."""
    try:
        small = shrink(transformers.AutoConfig.for_model(**described).to_dict()) | {"dtype": "bfloat16"}
        transformers.AutoConfig.for_model(**small)
    except Exception as error:
        pytest.skip(f"transformers has no small config of it: {error}")
    try:
        plan(folder, small, max_batch_prefill_tokens=40)
        serve_and_compare(folder, small)
    except StartupError:
        documented = {
            each.model_type for each in families.FAMILIES if not (IS_4 and each.needs_transformers_5)
        }
        if small["model_type"] in documented:
            raise


@pytest.mark.release
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_causal_family_equals_transformers_or_is_refused(tmp_path, family):
    sweep(tmp_path, {"model_type": family, "is_decoder": True, "is_encoder_decoder": False})


@pytest.mark.release
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.parent.name)
def test_every_published_config_equals_transformers_or_is_refused(tmp_path, path):
    sweep(tmp_path, json.loads(path.read_text()))
