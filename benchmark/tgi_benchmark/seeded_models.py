"""Checkpoints with random weights, for the modes that need an architecture and no particular model."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from tgi_benchmark.results import Workload
from tgi_server.config.config import Config
from tgi_server.engine.core import EngineCore
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config


def save_model(config: transformers.PretrainedConfig, folder: Path, seed: int) -> int:
    """Writes a bfloat16 checkpoint of random weights, and returns the number of its parameters."""
    torch.manual_seed(seed)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.uniform_(-0.03, 0.03)
        else:
            weight.fill_(1)
    # With small embeddings, attention would make the tokens alike, so that all chose the same experts.
    model.get_input_embeddings().weight.normal_()
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(index): index for index in range(config.vocab_size)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return model.num_parameters()


def open_engine(folder: Path | str, workload: Workload, **settings: Any) -> EngineCore:
    tokens = (workload.input_tokens or 0) + workload.output_tokens
    config = Config.from_settings(
        model_id=str(folder),
        max_total_tokens=tokens,
        max_batch_size=workload.streams,
        warmup="off",
        **settings,
    )
    return create_engine(create_engine_config(config))
