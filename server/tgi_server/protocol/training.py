"""A fine-tuning job's settings, data and progress, and the folder in which they are stored."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.utils.atomic_files import append_lines, write_atomically

FORMAT_VERSION = 1

_Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class TrainingSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A job's hyperparameters. The first three default to the starting adapter's, or else to PEFT's."""

    lora_rank: _Count | None = None
    lora_alpha: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    target_modules: tuple[str, ...] | str | None = None
    lora_dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 3e-4
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Annotated[int, Meta(ge=0, le=10**9)] = 0
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.0
    max_grad_norm: Annotated[float, Meta(gt=0)] | None = None
    n_epochs: _Count = 3
    max_steps: _Count | None = None
    batch_size: _Count = 4
    gradient_accumulation_steps: _Count = 1
    checkpoint_steps: _Count = 50
    shuffle: bool = True
    truncate: bool = False

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    def steps_per_epoch(self, examples: int) -> int:
        return -(-examples // self.examples_per_step)

    def total_steps(self, examples: int) -> int:
        return self.max_steps or self.n_epochs * self.steps_per_epoch(examples)


class Example(Struct, frozen=True, array_like=True, gc=False):
    """One tokenized training example."""

    token_ids: tuple[int, ...]
    learned: tuple[tuple[int, int], ...]  # the (start, end) of each span of tokens that counts in the loss


class Task(Struct, frozen=True, kw_only=True):
    """All that the engine needs to run a job. It is written once."""

    format_version: int = FORMAT_VERSION
    settings: TrainingSettings
    seed: int
    examples: tuple[Example, ...]
    validation: tuple[Example, ...] = ()


class _StoredTask(Struct, kw_only=True):
    """A `Task` whose examples are converted one at a time, as one call for all would hold the GIL."""

    format_version: int = FORMAT_VERSION
    settings: TrainingSettings
    seed: int
    examples: list[msgspec.Raw]
    validation: list[msgspec.Raw] = []


class Progress(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An event of a job, as the engine reports it."""

    # "refused" means that the job began on another base model, with which it can still be resumed.
    kind: Literal["started", "step", "checkpoint", "succeeded", "failed", "refused"]
    step: int = 0
    trained_tokens: int = 0
    train_loss: float | None = None
    valid_loss: float | None = None
    learning_rate: float | None = None
    error: str | None = None


class OtherBaseModelError(ValidationError):
    """The job was created on a model other than the one that is loaded."""


class JobFolder:
    """The files of one job, which the front end and the engine share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.task = path / "task.msgpack"
        self.start = path / "start"  # the adapter to start from, if there is one
        self.result = path / "adapter"
        self.checkpoints = path / "checkpoints"
        self.base_model = path / "base_model.json"
        self.history = path / "history.jsonl"  # the progress of every step up to the last checkpoint
        self._rank_failures = path / "rank_failures.txt"  # one line for each since the last checkpoint

    def read_task(self) -> Task:
        stored = msgspec.msgpack.decode(self.task.read_bytes(), type=_StoredTask)
        decoder = msgspec.msgpack.Decoder(Example)
        return Task(
            format_version=stored.format_version,
            settings=stored.settings,
            seed=stored.seed,
            examples=tuple([decoder.decode(each) for each in stored.examples]),
            validation=tuple([decoder.decode(each) for each in stored.validation]),
        )

    def write_task(self, task: Task) -> None:
        stored = _StoredTask(
            settings=task.settings,
            seed=task.seed,
            examples=[msgspec.Raw(msgspec.msgpack.encode(each)) for each in task.examples],
            validation=[msgspec.Raw(msgspec.msgpack.encode(each)) for each in task.validation],
        )
        write_atomically(self.task, msgspec.msgpack.encode(stored), private=True)

    def read_base_model(self) -> ModelIdentity | None:
        """Returns the model that the job is trained on. Release 0.1.0 did not record it."""
        try:
            return msgspec.json.decode(self.base_model.read_bytes(), type=ModelIdentity)
        except FileNotFoundError:
            return None

    def write_base_model(self, identity: ModelIdentity) -> None:
        write_atomically(self.base_model, msgspec.json.encode(identity), private=True)

    def pin_base_model(self, identity: ModelIdentity) -> None:
        """Records the model that the job is trained on, or checks it against the record."""
        if (earlier := self.read_base_model()) is None:
            self.write_base_model(identity.for_training())
        elif changes := identity.for_training().changes_since(earlier):
            raise OtherBaseModelError(f"the base model is not the one that the job began on: {changes}")

    def add_rank_failure(self, error: Exception) -> None:
        """Records, if the disk allows, that the job has failed in a way that restarts all the ranks."""
        with contextlib.suppress(OSError):
            append_lines(self._rank_failures, [type(error).__name__.encode()])

    def rank_failures(self) -> int:
        return len(self._rank_failures.read_bytes().split()) if self._rank_failures.exists() else 0

    def clear_rank_failures(self) -> None:
        self._rank_failures.unlink(missing_ok=True)

    def add_history(self, steps: Iterable[Progress]) -> None:
        append_lines(self.history, map(msgspec.json.encode, steps))

    def read_history(self) -> list[Progress]:
        """Returns each step's progress once, though a step may have run again after a crash."""
        steps: dict[int, Progress] = {}
        with contextlib.suppress(FileNotFoundError):
            for line in self.history.read_bytes().splitlines():
                with contextlib.suppress(msgspec.DecodeError):
                    progress = msgspec.json.decode(line, type=Progress)
                    steps[progress.step] = progress
        return [steps[step] for step in sorted(steps)]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return sorted(map(int, filter(str.isdecimal, names)))

    def progress_at(self, step: int) -> Progress:
        return msgspec.json.decode((self.checkpoint(step) / "progress.json").read_bytes(), type=Progress)
