"""Quantizes a checkpoint with llm-compressor's GPTQ, which runs typical prompts through the stock model."""

import logging
import tempfile
from pathlib import Path

import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from torch import nn
from torch.utils.data import DataLoader

from tgi_server.frontend.data_files.prompts_file import Prompt
from tgi_server.model.files.repository import first_line, read_json
from tgi_server.model.saving import save_config_and_tokenizer
from tgi_server.model.text_model import is_multimodal
from tgi_server.protocol.errors import ConfigError, StartupError
from tgi_server.tools.calibration_prompts import tokenize_prompts
from tgi_server.tools.quantize.writing import Job

logger = logging.getLogger(__name__)

_MAX_TOKENS = 2048  # a longer prompt is cut into pieces
_DAMPENING = 0.01


def write_calibrated(
    job: Job, folder: Path, prompts: list[Prompt], dampening: float | None, act_order: bool
) -> int:
    """Writes the model, and returns the number of quantized layers. The whole model must fit in memory."""
    config, checkpoint = job.config, job.checkpoint
    if is_multimodal(checkpoint.full_config):
        raise ConfigError(
            "--prompts cannot be honoured: a multimodal model needs a recipe of its own. Remove it, or run "
            "llm-compressor yourself."
        )
    tokenizer, positions = (
        checkpoint.tokenizer(),
        getattr(checkpoint.model_config, "max_position_embeddings", 0),
    )
    chunks = tokenize_prompts(tokenizer, prompts, min(positions or _MAX_TOKENS, _MAX_TOKENS))
    logger.info("Calibrating on %d tokens.", sum(map(len, chunks)))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.weight_files().folder, dtype="auto", trust_remote_code=config.model.trust_remote_code
    )
    wanted = {linear.name for linear in job.linears}
    ignored = [
        name for name, each in model.named_modules() if isinstance(each, nn.Linear) and name not in wanted
    ]
    modifier = GPTQModifier(
        config_groups={"group_0": job.scheme},
        ignore=ignored,
        dampening_frac=dampening or _DAMPENING,
        actorder="weight" if act_order else None,
    )
    samples = [
        {"input_ids": torch.tensor(ids), "attention_mask": torch.ones(len(ids)).long()} for ids in chunks
    ]
    try:
        oneshot(model=model, processor=tokenizer, recipe=modifier, dataset=DataLoader(samples))  # type: ignore[arg-type]
    except Exception as error:
        logger.debug("llm-compressor failed.", exc_info=True)
        raise StartupError(
            f"llm-compressor failed ({type(error).__name__}: {first_line(error)}). Without --prompts, the "
            "weights are only rounded."
        ) from None
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model.save_pretrained(scratch, save_compressed=True)
        settings = {"quantization_config": read_json(Path(scratch, "config.json"))["quantization_config"]}
        for path in Path(scratch).glob("*.safetensors*"):
            path.rename(folder / path.name).chmod(folder.stat().st_mode & 0o666)
    save_config_and_tokenizer(folder, checkpoint, read_json(checkpoint.folder / "config.json") | settings)
    return sum(getattr(each, "quantization_scheme", None) is not None for each in model.modules())
