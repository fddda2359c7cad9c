"""Small seeded vision checkpoints, pictures to show them, and transformers' answers."""

import base64
import copy
import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers

from references import GPT2, reference
from small_models import SIZES, seeded

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)


def save_vision_model(folder, family):
    tokenizer, side = copy.deepcopy(reference(GPT2).tokenizer), family.config["vision_config"]["image_size"]
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]}
    )
    tokenizer.save_pretrained(folder)
    text = {
        "model_type": "llama",
        **SIZES,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 512,
        "pad_token_id": 0,
    }
    marker = {
        "image_token_index"
        if family.model_type == "llava_next"
        else "image_token_id": tokenizer.convert_tokens_to_ids("<image>")
    }
    config = transformers.AutoConfig.for_model(
        family.model_type, text_config=text, **marker, **copy.deepcopy(family.config)
    )
    seeded(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    if family.model_type == "llava_next":
        kind, whole = (
            "LlavaNext",
            {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        )
        images = {
            "size": {"shortest_edge": side},
            "crop_size": {"height": side, "width": side},
            "image_grid_pinpoints": config.image_grid_pinpoints,
        }
    else:
        kind, whole = "Idefics3", {"image_seq_len": 4}
        images = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    named = {"processor_class": f"{kind}Processor"}
    Path(folder, "processor_config.json").write_text(json.dumps(named | whole))
    Path(folder, "preprocessor_config.json").write_text(
        json.dumps(named | images | {"image_processor_type": f"{kind}ImageProcessor"})
    )
    Path(folder, "chat_template.jinja").write_text(_TEMPLATE)
    return str(folder)


def picture(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


class VisionReference:
    def __init__(self, model_id):
        self.processor = transformers.AutoProcessor.from_pretrained(model_id)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model_id).float().eval()

    def greedy(self, text, images, count, add_special_tokens=True):
        """The prompt's ids, the answer's, and its log-probabilities."""
        inputs = self.processor(
            text=[text],
            images=[images] if images else None,
            return_tensors="pt",
            add_special_tokens=add_special_tokens,
        )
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
