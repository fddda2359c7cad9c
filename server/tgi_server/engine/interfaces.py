"""The interfaces through which the engine, which holds no tensor, reaches the model."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tgi_server.engine.step import (
    BlockCopies,
    BlockIds,
    ChunkResult,
    ImagePart,
    PoolingResult,
    PoolingStep,
    Step,
    TrainingUnit,
)
from tgi_server.planner.buckets import Bucket
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.messages import ImageTokens
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.protocol.training import JobFolder, Progress


class EncoderBudget(Protocol):
    """Limits the vision encoder's work in a prefill step, which the step's token count does not show."""

    def start_step(self, *, has_streams: bool) -> None:
        """Begins the budget of a prefill step, which is smaller if streams are waiting for it."""

    def reserve(self, part: ImagePart) -> int:
        """Returns how many of the part's tokens fit in the step: none until its image is decoded."""


class Executor(Protocol):
    """Runs a replica's workers. Steps run, and are collected, in the order of their submission."""

    steps_in_flight: int  # more than one if the device computes while the host prepares the next step
    compiles_each_bucket: bool
    encoder_budget: EncoderBudget | None

    def submit(self, step: Step) -> Any:
        """Starts a step, and returns a handle for `collect`."""

    def sample(self, step: Step) -> None:
        """Starts the deferred sampling of the last step, which is given again with its masks filled in."""

    def collect(self, handle: Any) -> list[ChunkResult]:
        """Waits for a step, and returns one result for each of its chunks."""

    def pool(self, step: PoolingStep) -> PoolingResult:
        """Runs a pooling model's step on the first rank, and waits for it."""

    def warm_up(self, bucket: Bucket) -> None:
        """Runs a bucket on padding alone, which touches no request's state."""

    def compilations(self) -> int:
        """Returns how often the devices' compilers have run so far."""

    def cpu_fallbacks(self) -> int:
        """Returns how many operators the devices have handed back to the host so far."""

    def load_adapter(self, slot: int, files: AdapterFiles) -> None:
        """Copies a LoRA adapter into a slot on every rank."""

    def read_blocks(self, blocks: BlockIds) -> list[bytes]:
        """Copies KV blocks to the host, and returns each rank's part of them."""

    def write_blocks(self, blocks: BlockIds, parts: Sequence[bytes]) -> None:
        """Overwrites KV blocks with what `read_blocks` returned on a replica of the same layout."""

    def copy_blocks(self, copies: BlockCopies) -> None:
        """Copies between each rank's device and its host memory, after the steps submitted so far."""

    def set_job(self, job: Any) -> TrainingUnit | None:
        """Frees the current fine-tuning job, and returns the first unit of the given one, if there is one."""

    def run_training_unit(self) -> TrainingUnit | None:
        """Runs the current job's next unit, and returns the one after it, or None if the job has ended."""

    # The remaining methods touch no device, and may be called from any thread.

    def check_adapter(self, files: AdapterFiles) -> int:
        """Checks that a LoRA adapter suits the model, and returns its rank."""

    def read_image(self, data: bytes, tenant: str) -> ImageTokens:
        """Preprocesses an image file, and returns the token ids that stand for it."""

    def model_identity(self) -> ModelIdentity:
        """Returns digests of the model's files."""

    def check_job(self, folder: JobFolder) -> None:
        """Checks that a fine-tuning job fits this engine."""

    def open_job(self, folder: JobFolder, report: Callable[[Progress], None]) -> Any:
        """Reads a job's files, and returns a handle for `set_job`. Any thread may later call `report`."""
