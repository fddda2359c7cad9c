"""A checkpoint is a PEFT folder, with the optimizer's moments and the job's progress beside the adapter."""

import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec
import safetensors.torch
from torch import Tensor

from tgi_server.model.lora.peft_format import LoRAAdapter, LoRAWeights, read_lora
from tgi_server.planner.specs import LinearSpec
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.training import FORMAT_VERSION, JobFolder, Progress
from tgi_server.utils.atomic_files import write_folder

logger = logging.getLogger(__name__)

_MOMENTS_NAME = "optimizer.safetensors"
_KEPT = 3


class Checkpoint(NamedTuple):
    lora: LoRAAdapter
    moments: Tensor  # of the factors in the order of their layers' names
    progress: Progress

    def on_host(self) -> "Checkpoint":
        """A copy, which can be written while training goes on."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", copy=True)

        layers = {
            name: LoRAWeights(copy(lora_a), copy(lora_b), scale)
            for name, (lora_a, lora_b, scale) in self.lora.layers.items()
        }
        return Checkpoint(LoRAAdapter(self.lora.config, layers), copy(self.moments), self.progress)


def write_adapter(path: Path, lora: LoRAAdapter, others: dict[str, bytes] | None = None) -> None:
    write_folder(path, lora.to_files().by_name() | (others or {}), private=True)


def save(folder: JobFolder, checkpoint: Checkpoint) -> None:
    moments = safetensors.torch.save({"moments": checkpoint.moments}, {"format_version": str(FORMAT_VERSION)})
    others = {_MOMENTS_NAME: moments, "progress.json": msgspec.json.encode(checkpoint.progress)}
    write_adapter(folder.checkpoint(checkpoint.progress.step), checkpoint.lora, others)
    for step in folder.checkpoint_steps()[:-_KEPT]:
        shutil.rmtree(folder.checkpoint(step), ignore_errors=True)


def load_latest(folder: JobFolder, linears: dict[str, LinearSpec]) -> Checkpoint | None:
    for step in reversed(folder.checkpoint_steps()):
        path = folder.checkpoint(step)
        try:
            moments = safetensors.torch.load((path / _MOMENTS_NAME).read_bytes())["moments"]
            return Checkpoint(read_lora(AdapterFiles.read(path), linears), moments, folder.progress_at(step))
        except (OSError, ValidationError, safetensors.SafetensorError, msgspec.DecodeError) as error:
            logger.warning("%s is damaged (%s), so the job goes on from before it.", path, error)
    return None
