"""The release table. A feature that needs a case of its own adds a line to CASES."""

from itertools import product
from typing import NamedTuple

from families import VISION_FAMILIES, Family
from model_configs import LLAMA_3_1_8B
from references import GPT2, SMOLLM


class Model(NamedTuple):
    name: str
    hub_id: str
    # For a card's model: the small checkpoint, in `save_model`'s terms, that the double serves in its place.
    small: dict | None = None
    vision: Family | None = None  # its request then has an image


class Precision(NamedTuple):
    name: str
    flags: tuple[str, ...]
    tolerance: float  # of a log-probability


class Stack(NamedTuple):
    name: str
    requirement: str | None  # installed over this environment's packages, in a scratch one


class Case(NamedTuple):
    stack: Stack
    model: Model
    device: str
    execution: str
    precision: Precision
    shards: int = 1

    def __str__(self):
        columns = self.stack.name, self.model.name, self.device, self.execution, self.precision.name
        return "-".join(columns) + f"-{self.shards}shards" * (self.shards > 1)


FLOAT32 = Precision("float32", ("--dtype", "float32"), 1e-3)
FLOAT16 = Precision("float16", ("--dtype", "float16"), 0.03)
BFLOAT16 = Precision("bfloat16", ("--dtype", "bfloat16"), 0.25)
INT8 = Precision("int8", ("--quantize", "int8"), 0.75)
FP8 = Precision("fp8", ("--quantize", "fp8", "--kv-cache-dtype", "fp8_e4m3fn"), 0.75)

INSTALLED = Stack("installed", None)
OLDER = Stack("transformers4.55", "transformers==4.55.*"), Stack("transformers4.57", "transformers==4.57.*")
IMAGE_TORCH = Stack("torch2.11", "torch==2.11.*")

CPU_MODELS = Model("smollm", SMOLLM), Model("gpt2", GPT2)
CPU_MODES = "eager", "compile", "graphs"
_LLAMA_3 = {name: LLAMA_3_1_8B[name] for name in ("rope_theta", "rope_scaling", "max_position_embeddings")}
CARD_MODELS = (
    Model("llama2", "meta-llama/Llama-2-7b-chat-hf", {"num_key_value_heads": 4}),
    Model("llama3", "meta-llama/Llama-3.1-8B-Instruct", {"num_key_value_heads": 1, **_LLAMA_3}),
    Model("mistral", "mistralai/Mistral-7B-Instruct-v0.3", {"family": "mistral", "sliding_window": None}),
    Model(
        "mixtral",
        "mistralai/Mixtral-8x7B-Instruct-v0.1",
        {"family": "mixtral", "num_local_experts": 4, "head_dim": 16},
    ),
    Model("llava", "llava-hf/llava-v1.6-mistral-7b-hf", {}, VISION_FAMILIES[0]),
)
CARD_MODES = "compile", "graphs"


def pairwise_cases(stack, device, models, modes, precisions, shards=1):
    """Returns the fewest cases in which each model, mode and precision meets each value of the other two."""
    factors = {"model": models, "execution": modes, "precision": precisions}
    shortest = min(factors, key=lambda name: len(factors[name]))
    rotated = factors.pop(shortest)
    return [
        Case(
            stack=stack,
            device=device,
            shards=shards,
            **dict(zip(factors, (first, second), strict=True)),
            **{shortest: rotated[(row + column) % len(rotated)]},
        )
        for (row, first), (column, second) in product(*map(enumerate, factors.values()))
    ]


CASES = [
    *pairwise_cases(INSTALLED, "cpu", CPU_MODELS, CPU_MODES, [FLOAT32, BFLOAT16, INT8, FLOAT16]),
    *pairwise_cases(INSTALLED, "hpu", CARD_MODELS, CARD_MODES, [BFLOAT16, FP8]),
    *pairwise_cases(INSTALLED, "cpu", CPU_MODELS[1:], CPU_MODES, [BFLOAT16, INT8], shards=2),
    *pairwise_cases(INSTALLED, "hpu", CARD_MODELS[:2], CARD_MODES, [BFLOAT16, FP8], shards=2),
    *(
        case
        for stack in OLDER
        for case in pairwise_cases(stack, "cpu", CPU_MODELS, CPU_MODES, [FLOAT32, BFLOAT16, FLOAT16])
    ),
    *(Case(stack, CPU_MODELS[1], "cpu", "graphs", FLOAT32, shards=2) for stack in (*OLDER, IMAGE_TORCH)),
    *pairwise_cases(IMAGE_TORCH, "cpu", CPU_MODELS, CPU_MODES, [FLOAT32]),
    *pairwise_cases(IMAGE_TORCH, "hpu", CARD_MODELS[1:2], CARD_MODES, [BFLOAT16, FP8]),
]
