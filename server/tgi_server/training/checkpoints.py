"""A checkpoint is a PEFT folder, with the optimizer's moments and the job's progress beside the adapter."""

import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec
import safetensors.torch
from torch import Tensor

from tgi_server.model.lora.peft_format import LoRAAdapter, read_lora
from tgi_server.planner.specs import LinearSpec
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.training import FORMAT_VERSION, JobFolder, Progress
from tgi_server.utils.atomic_files import write_folder

logger = logging.getLogger(__name__)

_MOMENTS_NAME = "optimizer.safetensors"
_KEPT_CHECKPOINTS = 3


class Checkpoint(NamedTuple):
    """A job's state on the host. It is the same on any number of ranks."""

    lora: LoRAAdapter
    moments: Tensor  # [2, parameters]: AdamW's, for each layer's A and then B, in the order of their names
    progress: Progress


def write_adapter(path: Path, lora: LoRAAdapter, extra_files: dict[str, bytes] | None = None) -> None:
    write_folder(path, lora.to_files().by_name() | (extra_files or {}), private=True)


def save(folder: JobFolder, checkpoint: Checkpoint) -> None:
    """Writes a checkpoint, and deletes all but the newest few."""
    moments = safetensors.torch.save({"moments": checkpoint.moments}, {"format_version": str(FORMAT_VERSION)})
    extra_files = {_MOMENTS_NAME: moments, "progress.json": msgspec.json.encode(checkpoint.progress)}
    write_adapter(folder.checkpoint(checkpoint.progress.step), checkpoint.lora, extra_files)
    for step in folder.checkpoint_steps()[:-_KEPT_CHECKPOINTS]:
        shutil.rmtree(folder.checkpoint(step), ignore_errors=True)


def load_latest(folder: JobFolder, linears: dict[str, LinearSpec]) -> Checkpoint | None:
    """Returns the newest checkpoint that is not damaged, if there is one."""
    for step in reversed(folder.checkpoint_steps()):
        path = folder.checkpoint(step)
        try:
            moments = safetensors.torch.load((path / _MOMENTS_NAME).read_bytes())["moments"]
            return Checkpoint(read_lora(AdapterFiles.read(path), linears), moments, folder.progress_at(step))
        except (OSError, ValidationError, safetensors.SafetensorError, msgspec.DecodeError) as error:
            logger.warning("%s is damaged (%s), so the job resumes from before it.", path, error)
    return None
