"""The families whose images are served, by `model_type`."""

from tgi_server.model.vision.patch_towers import Gemma4, Mistral3, Qwen3VL, Qwen25VL
from tgi_server.model.vision.towers import Gemma3, Idefics3, LlavaNext, VisionTower

VISION_TOWERS: dict[str, type[VisionTower]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "llava_next": LlavaNext,
    "mistral3": Mistral3,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_5": Qwen3VL,
    "qwen3_5_moe": Qwen3VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "smolvlm": Idefics3,
}
