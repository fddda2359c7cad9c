"""The flags that change what is loaded."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from references import Reference
from small_models import open_engine, random_prompt, run, save_model, token_ids
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.tokenizer import with_tokenizer_config
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.messages import Request, TokenizerFiles

pytestmark = pytest.mark.parity

PROMPT = random_prompt(30, 1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def answer(folder, **settings):
    request = Request(id=1, prompt_ids=PROMPT, max_new_tokens=12, ignore_eos=True)
    return token_ids(*run(open_engine(str(folder), **settings), request))


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_weights_give_the_same_answer(llama, tmp_path, is_zip):
    weights = load_file(Path(llama, "model.safetensors"))
    path = without_weights(llama, tmp_path) / "pytorch_model.bin"
    torch.save(weights, path, _use_new_zipfile_serialization=is_zip)
    assert answer(tmp_path) == answer(llama)


def test_a_pickle_that_holds_a_call_is_refused_and_not_run(llama, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": MakesFolder()}, without_weights(llama, tmp_path) / "pytorch_model.bin")
    with pytest.raises(StartupError, match="could run code: use safetensors"):
        answer(tmp_path)
    assert not (tmp_path / "made").exists()


def test_weights_come_from_the_override(llama, tmp_path):
    assert answer(without_weights(llama, tmp_path), weights_cache_override=llama) == answer(llama)
    with pytest.raises(StartupError, match=r"--weights-cache-override .* has no model\.safetensors"):
        answer(llama, weights_cache_override=str(tmp_path))


def test_linear_rope_scaling_is_that_of_transformers_and_stretches_the_context(llama, tmp_path):
    scaled = save_model(tmp_path / "scaled", rope_scaling={"rope_type": "linear", "factor": 4.0})
    tokens = answer(llama, rope_factor=4.0)
    assert tokens == Reference(scaled).greedy_choices(PROMPT, tokens) != answer(llama)
    assert (
        create_engine_config(
            Config.from_settings(model_id=llama, rope_factor=4.0)
        ).plan.limits.max_total_tokens
        == 1024
    )
    with pytest.raises(StartupError, match="gpt2 model has no RoPE"):
        create_engine_config(
            Config.from_settings(model_id=save_model(tmp_path / "gpt2", "gpt2"), rope_scaling="linear")
        )


def test_the_memory_fraction_lowers_what_the_plan_may_use(llama):
    config = Config.from_settings(model_id=llama, device_memory=8 * 2**30, cuda_memory_fraction=0.5)
    assert create_engine_config(config).plan.device.available_bytes == 4 * 2**30


@pytest.mark.parametrize("template", ["T", [{"name": "default", "template": "T"}]])
def test_another_tokenizer_config_gives_the_template_even_as_saved_on_windows(tmp_path, template):
    path, own = tmp_path / "other.json", TokenizerFiles(tokenizer_json="", chat_template="own")
    content = {"chat_template": template, "bos_token": {"content": "<s>"}}
    path.write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    files = with_tokenizer_config(own, str(path))
    assert (files.chat_template, files.special_tokens) == ("T", {"bos_token": "<s>"})
    for text, cause in (
        ("{", "not valid JSON"),
        ("[]", "not a JSON object"),
        ('{"chat_template": 5}', "must be text"),
    ):
        path.write_text(text)
        with pytest.raises(StartupError, match=cause):
            with_tokenizer_config(own, str(path))
