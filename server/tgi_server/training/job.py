"""Runs a fine-tuning job from its last checkpoint to its end. Only a replica's first rank has its files."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from tgi_server.engine.step import TrainingUnit
from tgi_server.model.lora.peft_format import LoRAAdapter, read_lora
from tgi_server.planner.specs import ModelSpec
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import GenerationError, ValidationError
from tgi_server.protocol.training import FORMAT_VERSION, Example, JobFolder, Progress, Task
from tgi_server.training import checkpoints
from tgi_server.training.batches import num_labels, split_examples, step_examples
from tgi_server.training.checkpoints import Checkpoint
from tgi_server.training.learner import PEFT_DEFAULT, first_lora, learning_rate
from tgi_server.training.trainer import (
    AllocateAdapter,
    BroadcastAdapter,
    OptimizerStep,
    Release,
    RunUnit,
    StartPass,
    Trainer,
    TrainingCommand,
)

# A failure on one of several ranks restarts the replica, which resumes the job. This ends such a loop.
_MAX_RANK_FAILURES = 3


def initial_adapter(folder: JobFolder, task: Task, model: ModelSpec, model_id: str) -> LoRAAdapter:
    """Checks a job against the model's limits, and returns the adapter that it starts from."""
    linears, settings, limits = model.linears_by_name, task.settings, model.adapters
    if task.format_version > FORMAT_VERSION:
        raise ValidationError("the job is from a later release: upgrade tgi-hpu")
    longest = max(len(each.token_ids) for each in (*task.examples, *task.validation))
    if longest > limits.training_tokens:
        raise ValidationError(f"an example has {longest} tokens: raise --max-training-tokens")
    if (settings.lora_rank or 0) > limits.rank:
        raise ValidationError(
            f"`lora_rank` must be at most {limits.rank} (--max-lora-rank). Given: {settings.lora_rank}"
        )
    if not folder.start.is_dir():
        settings = replace(settings, lora_rank=settings.lora_rank or min(PEFT_DEFAULT, limits.rank))
        return first_lora(settings, task.seed, linears, model_id)
    for name in ("lora_rank", "lora_alpha", "target_modules"):
        if getattr(settings, name) is not None:
            raise ValidationError(f"`{name}` is that of the adapter that the job starts from: leave it out")
    return read_lora(AdapterFiles.read(folder.start), linears)


class Job:
    """A job's training loop. It chooses the batches, commands the ranks, and writes the checkpoints."""

    def __init__(
        self,
        folder: JobFolder,
        model_id: str,
        trainer: Trainer,
        run_on_ranks: Callable[[TrainingCommand], None],
        report: Callable[[Progress], None],
    ) -> None:
        """Reads the folder, and touches no device. `trainer` is this rank's."""
        if folder.rank_failures() >= _MAX_RANK_FAILURES:
            raise GenerationError(
                f"training failed {_MAX_RANK_FAILURES} times since its last checkpoint, and each time the "
                "ranks had to restart; the server's log has the cause"
            )
        self.folder = folder
        self._task = folder.read_task()
        self._trainer = trainer
        self._run_on_ranks = run_on_ranks
        self._report = report
        self._initial = initial_adapter(folder, self._task, trainer.model.spec, model_id)
        self._resumed = checkpoints.load_latest(folder, trainer.model.spec.linears_by_name)
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._unsaved_steps: list[Progress] = []

    def units(self) -> Iterator[TrainingUnit]:
        """Runs the job. It yields each unit before running it, so that the engine may serve in between."""
        task, settings = self._task, self._task.settings
        yield TrainingUnit("start")
        progress = self._start()
        total = settings.total_steps(len(task.examples))
        for step in range(progress.step + 1, total + 1):
            progress = yield from self._step(step, total, progress.trained_tokens)
            ends_epoch = step == total or not step % settings.steps_per_epoch(len(task.examples))
            if ends_epoch and task.validation:
                progress = replace(progress, valid_loss=(yield from self._passes(task.validation, None)))
            self._report(progress)
            self._unsaved_steps.append(progress)
            if step == total or not step % settings.checkpoint_steps:
                yield from self._save(replace(progress, kind="checkpoint"))
        yield TrainingUnit("save")
        result = self._checkpoint(progress).lora
        self._run_on_ranks(Release())
        yield from self._wait_for_writer()
        self._writing = self._writer.submit(checkpoints.write_adapter, self.folder.result, result)
        yield from self._wait_for_writer()
        self._report(replace(progress, kind="succeeded"))

    def _start(self) -> Progress:
        """Puts the adapter on every rank, and returns the progress from which training continues."""
        lora, moments, progress = self._resumed or (self._initial, None, Progress(kind="started"))
        layers = {name: (len(each.lora_a), each.scale) for name, each in sorted(lora.layers.items())}
        self._run_on_ranks(AllocateAdapter(self._task.settings, layers))
        assert self._trainer.adapter is not None
        self._trainer.adapter.load(lora.layers, moments)
        self._run_on_ranks(BroadcastAdapter())
        self._report(Progress(kind="started", step=progress.step, trained_tokens=progress.trained_tokens))
        return progress

    def _step(self, step: int, total: int, tokens: int) -> Generator[TrainingUnit, None, Progress]:
        examples = step_examples(self._task, step - 1)
        rate = learning_rate(self._task.settings, step - 1, total)
        loss = yield from self._passes(examples, step)
        if not math.isfinite(loss):
            raise GenerationError(f"the loss became {loss} at step {step}: lower `learning_rate`")
        yield TrainingUnit("update")
        self._run_on_ranks(OptimizerStep(rate, step))
        tokens += sum(len(example.token_ids) for example in examples)
        return Progress(kind="step", step=step, trained_tokens=tokens, train_loss=loss, learning_rate=rate)

    def _passes(self, examples: Sequence[Example], step: int | None) -> Generator[TrainingUnit, None, float]:
        """Returns the mean loss over all the examples' labels. Without a step, it takes no gradients."""
        trainer, loss, loss_weight = self._trainer, 0.0, 1 / num_labels(examples)
        for index, group in enumerate(split_examples(examples, trainer.lengths[-1])):
            seed = None if step is None else hash((self._task.seed, step, index))
            self._run_on_ranks(StartPass(group, loss_weight, seed))
            current = trainer.current_pass
            assert current is not None
            while trainer.next_unit is not None:
                yield trainer.next_unit
                self._run_on_ranks(RunUnit())
            loss += current.loss
        return loss

    def _checkpoint(self, progress: Progress) -> Checkpoint:
        """Returns a copy of the state on the host, which can be written while training continues."""
        assert self._trainer.adapter is not None
        layers, moments = self._trainer.adapter.copy_to_host()
        config = (self._resumed.lora if self._resumed else self._initial).config
        config = config | {"lora_dropout": self._task.settings.lora_dropout}
        return Checkpoint(LoRAAdapter(config, layers), moments, progress)

    def _save(self, progress: Progress) -> Iterator[TrainingUnit]:
        steps, self._unsaved_steps = self._unsaved_steps, []

        def write(checkpoint: Checkpoint) -> None:
            # These steps never run again, and a crash may keep the front end from hearing of them.
            self.folder.add_history(steps)
            checkpoints.save(self.folder, checkpoint)
            self.folder.clear_rank_failures()
            self._report(progress)

        yield from self._wait_for_writer()
        yield TrainingUnit("save")
        self._writing = self._writer.submit(write, self._checkpoint(progress))

    def _wait_for_writer(self) -> Iterator[TrainingUnit]:
        while self._writing is not None and not self._writing.done():
            yield TrainingUnit("wait")
        if self._writing is not None:
            self._writing.result()
