"""Runs fine-tuning jobs on an engine that the test steps itself, and compares them with PEFT."""

import itertools
import random
import shutil

import pytest
import torch
from msgspec import msgpack

from peft_reference import adapted, error_of_change, train
from small_models import random_prompt, run
from tgi_server.protocol.messages import Request
from tgi_server.protocol.training import Example, JobFolder, Task, TrainingSettings
from tgi_server.training.batches import step_examples
from tgi_server.training.passes import TrainingPass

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
    """Returns an example's token ids, and its labels as transformers takes them."""
    is_learned = [
        any(start <= at < end for start, end in example.learned) for at in range(len(example.token_ids))
    ]
    return example.token_ids, [
        each if counts else -100 for each, counts in zip(example.token_ids, is_learned, strict=True)
    ]


def batches_of(task):
    return [list(map(labelled, step_examples(task, step))) for step in range(task.settings.max_steps)]


def work(engine, folder, between=lambda: None, until=None):
    """Runs a job to its end or to step `until`, and returns its progress. `between` precedes each unit."""
    training, progress = engine.training, []
    while not any(each.kind in ("succeeded", "failed") or each.step == until for each in progress[-3:]):
        progress += training.train(str(folder.path), lambda function: function())
        between()
        if not training.run_unit():
            engine.step()
    return progress


def losses(progress):
    return [each.train_loss for each in progress if each.kind == "step"]


def assert_matches_peft(model, folder, task, own_losses, **options):
    expected, before, after = train(model, folder.start, batches_of(task), **options)
    assert own_losses == pytest.approx(expected, abs=1e-4)
    assert error_of_change(model, folder.result, before, after) < 0.01


def validation_loss(model, adapter, example):
    """Returns PEFT's loss on one example."""
    token_ids, labels = (torch.tensor([each]) for each in labelled(example))
    return adapted(model, adapter).model(input_ids=token_ids, labels=labels).loss.item()


def check_training_under_traffic(engine, model, folder, task, monkeypatch):
    """Runs a job among requests, with and without an adapter, and checks that neither affects the other."""
    requests = [
        Request(id=0, prompt_ids=random_prompt(12, 0), max_new_tokens=3, ignore_eos=True, adapter=version)
        for version in ("", *engine.info.adapters.values())
    ]
    alone = [output.token for request in requests for output in run(engine, request)[0]]
    tokens, shared_passes, arrivals, chance = [], [], itertools.cycle(requests), random.Random(0)
    step, forward_with = engine.step, TrainingPass.forward_with

    def recording_step():
        tokens.extend(output.token for output in step().outputs)

    def counting_forward_with(*arguments):
        shared_passes.append(1)
        return forward_with(*arguments)

    def maybe_add_request():
        if not engine.has_work and chance.random() <= 0.2:
            engine.add(next(arrivals))

    monkeypatch.setattr(engine, "step", recording_step)
    monkeypatch.setattr(TrainingPass, "forward_with", counting_forward_with)
    assert_matches_peft(model, folder, task, losses(work(engine, folder, maybe_add_request)))
    expected = list(itertools.islice(itertools.cycle(alone), len(tokens)))
    shares_passes = engine.config.training.training_shares_passes
    assert len(tokens) > 6
    assert bool(shared_passes) == shares_passes
    assert [token.id for token in tokens] == [token.id for token in expected]
    assert shares_passes or tokens == expected  # to the bit
