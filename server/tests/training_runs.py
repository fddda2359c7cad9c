"""A job on an engine that the test steps by hand, and PEFT's result for the same."""

import random
import shutil

from msgspec import msgpack

from small_models import random_prompt
from tgi_server.protocol.training import Example, JobFolder, Task, TrainingSettings
from tgi_server.training.batches import step_examples

_CHANCE = random.Random(0)
EXAMPLES = tuple(
    Example(
        random_prompt(length := _CHANCE.randint(6, 90), seed),
        ((length // 3, length // 2), (length - 2, length)),
    )
    for seed in range(14)
)


def write_job(path, start=None, validation=(), **settings):
    folder = JobFolder(path)
    path.mkdir()
    settings = TrainingSettings(**{"max_steps": 20, "checkpoint_steps": 6} | settings)
    task = Task(settings=settings, seed=1, examples=EXAMPLES, validation=validation)
    folder.task.write_bytes(msgpack.encode(task))
    if start:
        shutil.copytree(start, folder.start)
    return folder, task


def labelled(example):
    is_learned = [
        any(start <= at < end for start, end in example.learned) for at in range(len(example.token_ids))
    ]
    return example.token_ids, [
        each if counts else -100 for each, counts in zip(example.token_ids, is_learned, strict=True)
    ]


def batches_of(task):
    return [list(map(labelled, step_examples(task, step))) for step in range(task.settings.max_steps)]


def work(engine, folder, between=lambda: None, until=None):
    """The job's progress, up to its end or to the step `until`."""
    trainer, news = engine.trainer, []
    while not any(each.kind in ("succeeded", "failed") or each.step == until for each in news[-3:]):
        news += trainer.train(str(folder.path), lambda function: function())
        between()
        if not trainer.run_unit():
            engine.step()
    return news


def losses(news):
    return [each.train_loss for each in news if each.kind == "step"]
