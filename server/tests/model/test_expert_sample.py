"""A model's structure is the same whether one expert of each layer is inspected, or all are."""

import pytest
import transformers

from model_configs import config_folder
from small_models import SIZES
from tgi_patches.experts import EXAMPLES
from tgi_server.config.config import Config
from tgi_server.model.building import weightless_model
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.expert_sample import ExpertSample
from tgi_server.model.structure import inspect_model

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.family)
def test_one_expert_stands_for_all(tmp_path, monkeypatch, example):
    if IS_TRANSFORMERS_4 and example.family not in ("mixtral", "qwen3_moe"):
        pytest.skip("needs transformers 5")
    config_json = SIZES | {"model_type": example.family, "num_key_value_heads": 4, "num_attention_heads": 4}
    config_json |= {key: value for key, value in example.config.items() if key != "num_key_value_heads"}
    checkpoint = Checkpoint(config := Config.from_settings(model_id=config_folder(tmp_path, config_json)))
    names = dict(weightless_model(checkpoint.model_config, False, sample=ExpertSample()).named_parameters())
    assert {name.partition(".experts.")[2][:2] for name in names} == {"", "0."}

    sampled = inspect_model(checkpoint, config)
    monkeypatch.setattr(ExpertSample, "take", lambda *_: None)
    whole = inspect_model(checkpoint, config)
    assert sampled == whole
    assert (whole.spec.experts, whole.spec.experts_per_token) == (4, 2)
    assert whole.spec.has_plain_experts == (example.family != "gpt_oss")
    assert list(sampled.parameters) == list(whole.parameters)
    assert any(".experts.3." in name for name in whole.parameters)
