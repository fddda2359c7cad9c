"""The families whose encoder takes a whole image, and which are served for text where images cannot be."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from families import VISION_FAMILIES
from tgi_patches.patch import PatchContext
from tgi_patches.series import apply_series
from tgi_server import LLM, RequestError, SamplingParams
from tgi_server.config.config import Config
from tgi_server.engine.sequence import Sequence
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.vision import attention
from tgi_server.worker.vision.encoder import VisionEncoder
from vision_models import VisionReference, data_url, picture, save_vision_model

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
LIMITS = {
    "dtype": "float32",
    "max_total_tokens": 400,
    "max_batch_size": 4,
    "warmup": "off",
    "execution": "eager",
}
FAMILIES = {family.model_type: family for family in VISION_FAMILIES}
CHAT = [{"role": "user", "content": [{"type": "image", "image": picture(40, 40)}]}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def save(model_type):
        if model_type not in folders:
            folders[model_type] = save_vision_model(tmp_path_factory.mktemp("vision"), FAMILIES[model_type])
        return folders[model_type]

    return save


@pytest.fixture
def cached(monkeypatch):
    """The tokens that each admitted request found in the prefix cache."""
    found, start = [], Sequence.start

    def watch(self, *arguments):
        start(self, *arguments)
        found.append(self.num_scheduled)

    monkeypatch.setattr(Sequence, "start", watch)
    return found


def check(result, stock, images):
    prompt, answer, logprobs = stock.greedy(result.prompt, images, 6, add_special_tokens=False)
    [output] = result.outputs
    assert (result.prompt_token_ids, output.token_ids) == (prompt, answer)
    assert [max(each.values()) for each in output.logprobs] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parity
@pytest.mark.parametrize("model_type", ["mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_a_large_image_equals_transformers_in_chunks_and_after_a_prefix_hit_inside_it(
    saved, model_type, cached, monkeypatch
):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 50)  # so that windows straddle blocks of queries
    stock, image = VisionReference(saved(model_type)), picture(150, 110)
    with LLM(saved(model_type), **LIMITS, max_batch_prefill_tokens=48) as llm:
        prompt = f"Look ![]({data_url(image)})"
        # The short prompt's last whole block ends among the image's tokens. A hybrid saves a state there.
        for text in (prompt + " and say what you see there, in a few words.", prompt, prompt):
            [result] = llm.generate(text, GREEDY)
            check(result, stock, [image])
        assert 48 < cached[-1] < len(result.prompt_token_ids) - 2


@pytest.mark.parity
@pytest.mark.parametrize("is_flat", [False, True], ids=["kernel", "flat"])
@pytest.mark.parametrize("model_type", ["gemma3", "gemma4"])
def test_an_image_whose_tokens_see_each_other_is_never_split(saved, model_type, is_flat, cached, monkeypatch):
    # Flat attention then has several tiles of queries, whose edges lie inside the images.
    monkeypatch.setattr("tgi_server.planner.attention_shapes.MAX_TILE_PAIRS", 2**14)
    stock, images = VisionReference(saved(model_type)), [picture(60, 40), picture(30, 50, 1)]
    first, second = (f"![]({data_url(image)})" for image in images)
    # A step of 72 tokens would end inside each image. Gemma 3's newlines merge with those of the text.
    prompt = f"{'One, two, ' * 11}\n{first}{'three, four, ' * 6}{second}"
    settings = {"max_batch_prefill_tokens": 72, "block_size": 16, "disable_custom_kernels": is_flat}
    with LLM(saved(model_type), **LIMITS, **settings) as llm:
        for text in (prompt + " Say what you see there, in a few words.", prompt):
            [result] = llm.generate(text, GREEDY)
            check(result, stock, images)
        hit_ends_at = result.prompt_token_ids[cached[-1] - 1 : cached[-1] + 1]
        assert hit_ends_at == [stock.model.config.image_token_id] * 2


def test_such_an_image_is_refused_if_no_step_holds_it(saved):
    with (
        LLM(saved("gemma3"), **LIMITS, max_batch_prefill_tokens=32) as llm,
        pytest.raises(RequestError, match=r"at most 32 tokens \(--max-batch-prefill-tokens\), and has 36"),
    ):
        llm.chat(CHAT, GREEDY)


def test_it_is_still_read_after_a_failed_step_has_halved_the_steps(saved, monkeypatch):
    failures, write = [RuntimeError("out of memory")], VisionEncoder.write_embeddings

    def fail_once(self, step):
        if failures and any(chunk.images for chunk in step.chunks):
            raise failures.pop()
        write(self, step)

    monkeypatch.setattr(VisionEncoder, "write_embeddings", fail_once)
    with LLM(saved("gemma3"), **LIMITS, max_batch_prefill_tokens=64) as llm:
        check(llm.chat(CHAT, GREEDY)[0], VisionReference(saved("gemma3")), [picture(40, 40)])
    assert not failures


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_the_tables_of_a_long_context_keep_the_three_axes_apart(saved, model_type):
    text_model = VisionReference(saved(model_type)).model.model.language_model
    hidden, positions = torch.zeros(1, 9, 1), torch.arange(27).view(3, 1, 9)
    wanted = text_model.rotary_emb(hidden, positions)
    apply_series(text_model, PatchContext(context_tokens=32, rope_table_positions=32))
    assert hasattr(text_model.rotary_emb, "tables")
    torch.testing.assert_close(text_model.rotary_emb(hidden, positions), wanted)


def test_the_plan_counts_the_encoder_and_its_largest_bucket(saved):
    def plan(**settings):
        config = Config.from_settings(
            model_id=saved("qwen3_vl"), **LIMITS | {"max_batch_size": 1}, **settings
        )
        return create_engine_config(config).plan

    full, capped, text = plan(), plan(max_image_tokens=100), plan(max_images=0)
    assert [each.model.vision.buckets(399) for each in (full, capped)] == [[156, 312], [100]]
    assert full.memory.workspace > capped.memory.workspace
    assert full.memory.weights == capped.memory.weights > text.memory.weights


def test_an_image_beyond_the_largest_bucket_is_refused(saved):
    with (
        LLM(saved("qwen3_vl"), **LIMITS, max_image_tokens=24) as llm,
        pytest.raises(RequestError, match=r"at most 24 tokens \(--max-image-tokens\), and has 25"),
    ):
        llm.chat(CHAT, GREEDY)


def without_processor(folder):
    for path in folder.glob("*processor_config.json"):
        path.unlink()


def with_broken_processor(folder):
    (folder / "preprocessor_config.json").write_text("{")


def with_other_patches(folder):
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"patch_size": 8}))


def without_encoder(folder):
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    safetensors.torch.save_file({name: each for name, each in tensors.items() if "visual" not in name}, path)


@pytest.mark.parametrize(
    ("damage", "settings", "cause"),
    [
        (without_processor, {}, "has no preprocessor_config.json"),
        (with_broken_processor, {}, "Cannot read the image processor"),
        (with_other_patches, {}, "disagree on the size of a patch"),
        (without_encoder, {}, "visual"),
        pytest.param(
            lambda _: None, {"pipeline_parallel_size": 4}, "first pipeline stage", marks=pytest.mark.release
        ),
    ],
)
def test_text_is_served_where_images_cannot_be(saved, tmp_path, damage, settings, cause):
    damage(folder := Path(shutil.copytree(saved("qwen3_vl"), tmp_path / "model")))
    with LLM(str(folder), **LIMITS, **settings) as llm:
        check(llm.generate("Monday, Tuesday,", GREEDY)[0], VisionReference(saved("qwen3_vl")), [])
        with pytest.raises(RequestError, match=f"served without images, as .*{cause}"):
            llm.chat(CHAT, GREEDY)
