"""Small seeded vision checkpoints, pictures to show them, and transformers' answers."""

import base64
import copy
import io
import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from references import GPT2, reference
from small_models import SIZES, seeded
from tgi_server.model.vision.processor import without_other_media

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]
_GEMMA_NAMES = ["image_token", "boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token"]
_GEMMA_TOKENS = ["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<audio>", "<boa>", "<eoa>"]
_MISTRAL_TOKENS = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)


def save_vision_model(folder, family):
    if family.needs_transformers_5 and transformers.__version__.startswith("4."):
        pytest.skip("its images need transformers 5")
    tokenizer, settings = copy.deepcopy(reference(GPT2).tokenizer), copy.deepcopy(family.config)
    is_qwen = family.model_type.startswith("qwen")
    tokens = _QWEN_TOKENS if is_qwen else _MISTRAL_TOKENS if family.model_type == "mistral3" else _TOKENS
    is_gemma = family.model_type.startswith("gemma")
    tokens = _GEMMA_TOKENS if is_gemma else tokens
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    tokenizer.pad_token = tokenizer.eos_token if is_gemma else None
    tokenizer.save_pretrained(folder)
    if is_gemma:
        stored = json.loads((path := Path(folder, "tokenizer_config.json")).read_text())
        path.write_text(json.dumps(stored | dict(zip(_GEMMA_NAMES, tokens, strict=True))))
    text = {**SIZES, "vocab_size": len(tokenizer), "max_position_embeddings": 512, "pad_token_id": 0}
    text |= settings.pop("text_config", {"model_type": "llama"})
    keys = ["image_token_index" if family.model_type in ("llava_next", "mistral3") else "image_token_id"]
    keys += ["vision_start_token_id", "vision_end_token_id", "video_token_id"] if is_qwen else []
    if is_gemma:
        keys = [
            f"{name}_index" if family.model_type == "gemma3" else f"{name}_id" for name in _GEMMA_NAMES[:3]
        ]
    ids = dict(zip(keys, tokenizer.convert_tokens_to_ids(tokens), strict=False))
    config = transformers.AutoConfig.for_model(family.model_type, text_config=text, **ids, **settings)
    seeded(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    kind, whole, images = _processor_settings(config)
    named = {"processor_class": f"{kind}Processor"}
    Path(folder, "processor_config.json").write_text(json.dumps(named | whole))
    Path(folder, "preprocessor_config.json").write_text(
        json.dumps(named | {"image_processor_type": f"{kind}ImageProcessor"} | images)
    )
    marker = (
        "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else tokens[family.model_type == "gemma3"]
    )
    Path(folder, "chat_template.jinja").write_text(_TEMPLATE.replace("<image>", marker))
    return str(folder)


def _processor_settings(config):
    """The processor's name, its own settings, and those of its part for images."""
    vision = config.vision_config
    if config.model_type.startswith("qwen"):
        images = {"patch_size": vision.patch_size, "size": {"shortest_edge": 256, "longest_edge": 20_000}}
        kind = "Qwen2_5_VL" if config.model_type == "qwen2_5_vl" else "Qwen3VL"
        return kind, {}, images | {"image_processor_type": "Qwen2VLImageProcessor"}
    if config.model_type == "gemma4":
        others = {"video_processor": {"video_processor_type": "Gemma4VideoProcessor"}}
        return "Gemma4", others, {"patch_size": vision.patch_size, "max_soft_tokens": 70}
    side = vision.image_size
    if config.model_type == "gemma3":
        return (
            "Gemma3",
            {"image_seq_length": config.mm_tokens_per_image},
            {"size": {"height": side, "width": side}},
        )
    if config.model_type == "mistral3":
        patch = {"patch_size": vision.patch_size}
        return "Pixtral", patch | {"spatial_merge_size": 2}, patch | {"size": {"longest_edge": side}}
    if config.model_type == "llava_next":
        whole = {
            "patch_size": 8,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        }
        images = {
            "size": {"shortest_edge": side},
            "crop_size": {"height": side, "width": side},
            "image_grid_pinpoints": config.image_grid_pinpoints,
        }
        return "LlavaNext", whole, images
    images = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    return "Idefics3", {"image_seq_len": 4}, images


def picture(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def _stock_processor(model_id, config):
    if config.model_type.startswith(("qwen", "gemma4")):
        return without_other_media(model_id, config)
    if config.model_type != "mistral3":
        return transformers.AutoProcessor.from_pretrained(model_id)
    # Its module takes one function from a module that imports torchvision, and the PIL one has it too.
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = import_module(
        f"{package}.image_processing_pil_pixtral"
    )
    try:
        stock = import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[f"{package}.image_processing_pixtral"]
    return stock.from_pretrained(model_id)


class VisionReference:
    def __init__(self, model_id):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model_id).float().eval()
        self.processor = _stock_processor(model_id, self.model.config)
        self.image_token = str(self.processor.image_token)
        is_framed = self.image_token == _QWEN_TOKENS[0]
        self.marker = f"<|vision_start|>{self.image_token}<|vision_end|>" if is_framed else self.image_token

    def greedy(self, text, images, count, add_special_tokens=True):
        """The prompt's ids, the answer's, and its log-probabilities."""
        inputs = self.processor(
            text=[text],
            images=[images] if images else None,
            return_tensors="pt",
            add_special_tokens=add_special_tokens,
        )
        self.model.model.rope_deltas = None  # Qwen would apply the last prompt's to a text without images
        with torch.no_grad():
            found = self.model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=count,
                output_logits=True,
                return_dict_in_generate=True,
            )
        prompt = inputs["input_ids"][0].tolist()
        return (
            prompt,
            found.sequences[0, len(prompt) :].tolist(),
            [row.log_softmax(-1).max().item() for row in found.logits],
        )

    def logprobs(self, ids, image):
        """Of each token but the first."""
        pixels = self.processor.image_processor([image], return_tensors="pt")
        with torch.no_grad():
            table = self.model(input_ids=torch.tensor([ids]), **pixels).logits[0].log_softmax(-1)
        return [table[index, token].item() for index, token in enumerate(ids[1:])]
