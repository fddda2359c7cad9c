"""Fine-tunes a model from Python, on one rank and with no server."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tgi_server.config.config import Config, group_settings
from tgi_server.engine.step import DISK_POLL_SECONDS
from tgi_server.executor.create_engine import engine_info
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.frontend.data_files.training_data import ExampleReader
from tgi_server.frontend.validation import Validator
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.protocol.training import JobFolder, OtherBaseModelError, Progress, Task, TrainingSettings
from tgi_server.utils.atomic_files import make_folder, write_atomically

_LAUNCH_SETTINGS = (
    "revision",
    "trust_remote_code",
    "device",
    "dtype",
    "quantize",
    "compile_cache",
    "max_training_tokens",
)


def fine_tune(
    model: str,
    training_file: str | Path,
    output: str | Path,
    *,
    validation_file: str | Path | None = None,
    seed: int = 0,
    on_step: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> Path:
    """Trains a LoRA adapter, and returns its PEFT folder, which is `output`/adapter.

    `settings` are a job's hyperparameters, and those of the launcher's settings that affect training. After
    a crash, the same call resumes from the last checkpoint in `output`.
    """
    launch = {name: settings.pop(name) for name in _LAUNCH_SETTINGS if name in settings}
    folder = JobFolder(Path(output).expanduser())
    try:
        training = msgspec.convert(settings, TrainingSettings)
        sizes = {
            "max_loras": 1,
            "max_lora_rank": training.lora_rank,
            "max_batch_size": 1,
            "max_batch_total_tokens": 16,
        }
        fixed = {"model_id": str(model), "adapter_dir": str(folder.path), "fine_tuning": True}
        config = msgspec.convert(group_settings(launch | sizes | fixed), Config)
    except msgspec.ValidationError as error:
        raise ValidationError(f"The settings cannot be used: {error}") from None
    contents = [
        None if path is None else Path(path).expanduser().read_bytes()
        for path in (training_file, validation_file)
    ]

    engine_config = create_engine_config(config)
    # These import torch, which must load after the device has been prepared.
    from tgi_server.model.identity import identify_model
    from tgi_server.training.job import Job
    from tgi_server.worker.worker import Worker

    info = engine_info(engine_config)
    limit = engine_config.plan.model.adapters.training_tokens
    reader = ExampleReader(
        Validator.for_engine(info, config), info.tokenizer.eos_ids, limit, training.truncate
    )
    examples, validation = (
        () if content is None else reader.read(content, field)
        for content, field in zip(contents, ("training_file", "validation_file"), strict=True)
    )
    task = Task(settings=training, seed=seed, examples=examples, validation=validation)
    _prepare_folder(folder, task, config.model.model_id, identify_model(engine_config))

    def report(progress: Progress) -> None:
        if on_step is not None and progress.kind == "step":
            on_step(progress)

    worker = Worker(engine_config)
    worker.load_model()
    for unit in Job(folder, config.model.model_id, worker.trainer, worker.train, report).units():
        if unit.kind == "wait":
            time.sleep(DISK_POLL_SECONDS)
    return folder.result


def _prepare_folder(folder: JobFolder, task: Task, model: str, identity: ModelIdentity) -> None:
    """Writes the job, or checks that the folder's checkpoints are of this same job."""
    model_file = folder.path / "model.txt"
    if not folder.checkpoint_steps():
        make_folder(folder.path)
        write_atomically(model_file, model.encode(), private=True)
        folder.write_task(task)
        folder.write_base_model(identity.for_training())
        folder.history.unlink(missing_ok=True)
        return
    if (folder.read_task(), model_file.read_text()) != (task, model):
        raise ValidationError(f"{folder.path} holds a job with other data or settings: name another `output`")
    try:
        folder.pin_base_model(identity)
    except OtherBaseModelError as error:
        raise ValidationError(
            f"{folder.path} cannot be resumed, as {error}. Use that model, or name another `output`"
        ) from None
