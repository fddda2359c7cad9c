"""A job from its last checkpoint to its end, as one run of pieces."""

import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from tgi_server.model.lora.peft_format import LoRAAdapter, read_lora
from tgi_server.planner.buckets import training_lengths
from tgi_server.planner.specs import ModelSpec
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import GenerationError, ValidationError
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.protocol.training import FORMAT_VERSION, Example, JobFolder, Progress, Task
from tgi_server.training import checkpoints
from tgi_server.training.batches import learned_tokens, pack, step_examples
from tgi_server.training.checkpoints import Checkpoint
from tgi_server.training.learner import PEFT_DEFAULT, Learner, first_lora, learning_rate
from tgi_server.training.passes import Pass, Rig, Unit

WAITING: Unit = ("waiting", 0)  # for the disk
DISK_SECONDS = 0.002  # between two looks at it


class OtherBaseModelError(ValidationError):
    """The job was created on a model other than the one that is loaded."""


def pin_base_model(folder: JobFolder, identity: ModelIdentity) -> None:
    """Records the model that a job is trained on, or checks it against the record."""
    if (earlier := folder.read_base_model()) is None:
        folder.write_base_model(identity.for_training())
    elif changes := identity.for_training().changes_since(earlier):
        raise OtherBaseModelError(f"the base model is not the one that the job began on: {changes}")


def first_adapter(folder: JobFolder, task: Task, model: ModelSpec, base: str) -> LoRAAdapter:
    """It also checks the job against the plan, and needs no device."""
    linears, settings, room = model.linears_by_name, task.settings, model.adapters
    if task.format_version > FORMAT_VERSION:
        raise ValidationError("the job is from a later release: upgrade tgi-hpu")
    if (
        longest := max(len(each.token_ids) for each in (*task.examples, *task.validation))
    ) > room.training_tokens:
        raise ValidationError(f"an example has {longest} tokens: raise --max-training-tokens")
    if (settings.lora_rank or 0) > room.rank:
        raise ValidationError(
            f"`lora_rank` must be at most {room.rank} (--max-lora-rank). Given: {settings.lora_rank}"
        )
    if not folder.start.is_dir():
        return first_lora(
            replace(settings, lora_rank=settings.lora_rank or min(PEFT_DEFAULT, room.rank)),
            task.seed,
            linears,
            base,
        )
    for name in ("lora_rank", "lora_alpha", "target_modules"):
        if getattr(settings, name) is not None:
            raise ValidationError(f"`{name}` is that of the adapter that the job starts from: leave it out")
    return read_lora(AdapterFiles.read(folder.start), linears)


class Job:
    def __init__(self, folder: JobFolder, rig: Rig, base: str, tell: Callable[[Progress], None]) -> None:
        """Reads the folder, and touches no device."""
        self.folder = folder
        self.current: Pass | None = None
        self._task = folder.read_task()
        self._rig = rig
        self._tell = tell
        self._lengths = training_lengths(rig.model, rig.device.spec)
        self._first = first_adapter(folder, self._task, rig.model, base)
        self._resumed = checkpoints.load_latest(folder, rig.model.linears_by_name)
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._unsaved_steps: list[Progress] = []

    def pieces(self) -> Generator[Unit, None, None]:
        task, settings, resumed = self._task, self._task.settings, self._resumed
        yield "start", 0
        config, layers, _ = resumed.lora if resumed else self._first
        learner = Learner(
            LoRAAdapter(config, dict(sorted(layers.items()))), settings, self._rig.device.torch_device
        )
        progress = resumed.progress if resumed else Progress(kind="started")
        if resumed:
            learner.moments.copy_(resumed.moments)
        self._tell(Progress(kind="started", step=progress.step, trained_tokens=progress.trained_tokens))
        total = settings.total_steps(len(task.examples))
        for step in range(progress.step + 1, total + 1):
            progress = yield from self._step(learner, step, total, progress.trained_tokens)
            ends_epoch = step == total or not step % settings.steps_an_epoch(len(task.examples))
            if ends_epoch and task.validation:
                progress = replace(
                    progress, valid_loss=(yield from self._passes(learner, task.validation, None))
                )
            self._tell(progress)
            self._unsaved_steps.append(progress)
            if step == total or not step % settings.checkpoint_steps:
                yield from self._save(
                    Checkpoint(learner.lora, learner.moments, replace(progress, kind="checkpoint"))
                )
        yield "save", 0
        lora = Checkpoint(learner.lora, learner.moments, progress).on_host().lora
        yield from self._written()
        self._writing = self._writer.submit(checkpoints.write_adapter, self.folder.result, lora)
        yield from self._written()
        self._tell(replace(progress, kind="succeeded"))

    def _step(self, learner: Learner, step: int, total: int, tokens: int) -> Generator[Unit, None, Progress]:
        examples, rate = (
            step_examples(self._task, step - 1),
            learning_rate(self._task.settings, step - 1, total),
        )
        loss = yield from self._passes(learner, examples, step)
        if not math.isfinite(loss):
            raise GenerationError(f"the loss became {loss} at step {step}: lower `learning_rate`")
        yield "update", 0
        learner.update(rate, step)
        tokens += sum(len(example.token_ids) for example in examples)
        return Progress(kind="step", step=step, trained_tokens=tokens, train_loss=loss, learning_rate=rate)

    def _passes(
        self, learner: Learner, examples: Sequence[Example], step: int | None
    ) -> Generator[Unit, None, float]:
        """The mean loss of all their learned tokens, however they are split."""
        loss, weight = 0.0, 1 / learned_tokens(examples)
        for number, batch in enumerate(pack(examples, self._lengths)):
            seed = None if step is None else hash((self._task.seed, step, number))
            self.current = Pass(self._rig, learner, batch, weight, seed)
            yield from self.current.pieces()
            loss, self.current = loss + self.current.loss, None
        return loss

    def _save(self, checkpoint: Checkpoint) -> Generator[Unit, None, None]:
        steps, self._unsaved_steps = self._unsaved_steps, []

        def write(copy: Checkpoint) -> None:
            # These steps are never done again, and a crash may keep the router from hearing of them.
            self.folder.add_history(steps)
            checkpoints.save(self.folder, copy)
            self._tell(copy.progress)

        yield from self._written()
        yield "save", 0
        self._writing = self._writer.submit(write, checkpoint.on_host())

    def _written(self) -> Generator[Unit, None, None]:
        while self._writing is not None and not self._writing.done():
            yield WAITING
        if self._writing is not None:
            self._writing.result()
