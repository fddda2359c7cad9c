"""Tests fine-tuning on the served weights against PEFT with torch's AdamW."""

import json
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers

import tgi_server
from gaudi import run_on_card
from peft_reference import adapted, error_of_change, factors, save_adapter, train
from references import GPT2, reference
from small_models import greedy, open_with_adapters, run, save_model, token_ids
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Request
from tgi_server.protocol.training import JobFolder
from tgi_server.training.passes import TrainingPass
from training_runs import (
    EXAMPLES,
    assert_matches_peft,
    batches_of,
    check_training_under_traffic,
    losses,
    validation_loss,
    work,
    write_job,
)

FINE_TUNING = {"adapter_dir": ".", "fine_tuning": True, "max_training_tokens": 128, "execution": "graphs"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), attention_bias=True)


@pytest.fixture(scope="module")
def start(llama, tmp_path_factory):
    return save_adapter(llama, tmp_path_factory.mktemp("start"))


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"execution": "eager", "disable_custom_kernels": True}),
        ("mistral", {"sliding_window": 16}, {}),
        ("gpt2", {}, {}),
        ("opt", {"ffn_dim": 104, "word_embed_proj_dim": 48, "dropout": 0.0}, {}),
    ],
)
def test_twenty_steps_match_peft(tmp_path, family, sizes, settings):
    model = save_model(tmp_path / "model", family, **sizes)
    targets = {"target_modules": ["q_proj", "down_proj", "lm_head"]} if family == "mistral" else {}
    folder, task = write_job(tmp_path / "job", save_adapter(model, tmp_path / "start", **targets))
    assert_matches_peft(
        model, folder, task, losses(work(open_with_adapters(model, **FINE_TUNING | settings)[0], folder))
    )


@pytest.mark.parametrize("schedule", ["cosine", pytest.param("linear", marks=pytest.mark.release)])
def test_schedules_decay_clipping_accumulation_and_validation_match_peft(llama, start, tmp_path, schedule):
    settings = {"lr_schedule": schedule, "warmup_steps": 3, "weight_decay": 0.5, "max_grad_norm": 0.3}
    sizes = {"batch_size": 2, "gradient_accumulation_steps": 3, "learning_rate": 2e-3}
    folder, task = write_job(tmp_path / "job", start, EXAMPLES[:1], **settings, **sizes)
    progress = work(open_with_adapters(llama, **FINE_TUNING)[0], folder)
    scheduler = partial(transformers.get_scheduler, schedule, num_warmup_steps=3, num_training_steps=20)
    assert_matches_peft(
        llama,
        folder,
        task,
        losses(progress),
        schedule=scheduler,
        lr=2e-3,
        weight_decay=0.5,
        max_grad_norm=0.3,
    )
    expected = validation_loss(llama, folder.result, EXAMPLES[0])
    assert progress[-1].valid_loss == pytest.approx(expected, abs=1e-4)
    assert [each.step for each in progress if each.kind == "step" and each.valid_loss] == [
        *range(3, 20, 3),
        20,
    ]


@pytest.mark.parametrize("shares", [False, True])
def test_training_and_requests_do_not_affect_each_other(llama, start, tmp_path, monkeypatch, shares):
    settings = {"training_shares_passes": shares, "lora_adapters": (start,), "training_defer_seconds": 0.03}
    engine, _ = open_with_adapters(llama, **FINE_TUNING, **settings)
    check_training_under_traffic(engine, llama, *write_job(tmp_path / "job", start), monkeypatch)


def test_a_shared_pass_that_fails_ends_the_job_and_not_the_request(llama, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    engine, _ = open_with_adapters(llama, **FINE_TUNING, training_shares_passes=True)
    [expected], (folder, _) = run(engine, greedy(0, 12, 3)), write_job(tmp_path / "job")
    monkeypatch.setattr(TrainingPass, "forward_with", fail)
    engine.training.train(str(folder.path), lambda function: function())
    assert engine.training.run_unit()  # the job starts, and its first forward pass comes next
    assert token_ids(run(engine, greedy(0, 12, 3))[0]) == token_ids(expected)
    assert "training failed with MemoryError" in work(engine, folder)[-1].error


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_job_resumes_to_the_same_bits_even_with_dropout(llama, tmp_path, is_damaged):
    settings = {
        "lora_dropout": 0.3,
        "lora_rank": 4,
        "target_modules": ("q_proj", "up_proj"),
        "learning_rate": 0.01,
    }
    whole, interrupted, plain = (
        write_job(tmp_path / name, **settings | own)[0]
        for name, own in (("whole", {}), ("interrupted", {}), ("plain", {"lora_dropout": 0}))
    )
    engine = open_with_adapters(llama, **FINE_TUNING)[0]
    expected = losses(work(engine, whole))
    assert losses(work(engine, plain)) != expected
    work(engine, interrupted, until=15)
    while not interrupted.checkpoint(12).exists():
        time.sleep(0.01)
    if is_damaged:
        (interrupted.checkpoint(12) / "optimizer.safetensors").write_bytes(b"")
    assert (
        losses(work(open_with_adapters(llama, **FINE_TUNING)[0], interrupted))
        == expected[6 if is_damaged else 12 :]
    )
    assert torch.equal(*(factors(adapted(llama, each.result).model) for each in (whole, interrupted)))
    assert whole.checkpoint_steps() == [12, 18, 20]


def test_training_on_bfloat16_and_int8_weights_stays_close_to_peft(llama, start, tmp_path):
    for name, settings in {"half": {"dtype": "bfloat16"}, "int8": {"quantize": "int8"}}.items():
        folder, task = write_job(tmp_path / name, start, max_steps=5)
        own = losses(work(open_with_adapters(llama, **FINE_TUNING, **settings)[0], folder))
        expected, before, after = train(llama, start, batches_of(task))
        assert own == pytest.approx(expected, abs=0.02)
        assert error_of_change(llama, folder.result, before, after) < 0.25


def train_and_serve_on_the_card(model, job, execution):
    settings = {"device": "hpu", "dtype": "float32", "execution": execution, "warmup": "full"}
    engine, _ = open_with_adapters(
        model, **FINE_TUNING | settings | {"compile_cache": job, "max_batch_size": 2}
    )
    while not engine.warmup.done:
        engine.warmup.warm_next()
    folder = JobFolder(Path(job))
    units = []

    def record_unit():
        units.append((engine.training.may_compile, engine.warmup.compilations))

    progress = work(engine, folder, record_unit, until=8)
    compiled = engine.warmup.compilations
    progress += work(engine, folder, record_unit)
    # The watchdog allows more time only to the units that are announced as ones that may compile.
    assert all(may_compile for (may_compile, before), (_, after) in pairwise(units) if after > before)
    assert sum(may_compile for may_compile, _ in units) < len(units) / 2
    version = engine.lora.add(AdapterFiles.read(folder.result))
    requests = [
        Request(id=len(each), prompt_ids=(5, 6, 7), max_new_tokens=8, adapter=each) for each in ("", version)
    ]
    answers, status = list(map(token_ids, run(engine, *requests))), engine.status()
    return (
        losses(progress),
        answers,
        {
            "training compilations": status.warmup_compilations - compiled,
            "serving compilations": status.serving_compilations,
            "CPU fallbacks": status.cpu_fallbacks,
        },
    )


@pytest.mark.parametrize("execution", ["graphs", pytest.param("compile", marks=pytest.mark.release)])
def test_on_the_gaudi_stand_in_nothing_compiles_after_the_first_steps(llama, start, tmp_path, execution):
    folder, task = write_job(tmp_path / "job", start)
    lazy = {"PT_HPU_LAZY_MODE": str(int(execution == "graphs"))}
    own, answers, counts = run_on_card(
        train_and_serve_on_the_card, llama, str(folder.path), execution, variables=lazy
    )
    assert_matches_peft(llama, folder, task, own)
    stocks = reference(llama), adapted(llama, folder.result)
    assert answers == [
        stock.greedy_choices((5, 6, 7), ids) for stock, ids in zip(stocks, answers, strict=True)
    ]
    assert counts == {"training compilations": 0, "serving compilations": 0, "CPU fallbacks": 0}


def test_fine_tune_learns_and_a_second_call_resumes(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"prompt": "The password is", "completion": " swordfish"}))
    steps, settings = [], {"learning_rate": 3e-3, "max_steps": 12, "target_modules": ["c_attn", "c_fc"]}
    folder = tgi_server.fine_tune(GPT2, data, tmp_path / "job", on_step=steps.append, **settings)
    stock = adapted(GPT2, folder)
    assert stock.tokenizer.decode(stock.greedy(stock.tokenizer.encode("The password is"), 2)) == " swordfish"
    assert tgi_server.fine_tune(GPT2, data, tmp_path / "job", on_step=steps.append, **settings) == folder
    assert [each.step for each in steps] == list(range(1, 13))
    with pytest.raises(ValidationError, match="other data or settings"):
        tgi_server.fine_tune(GPT2, data, tmp_path / "job", max_steps=1)
    with pytest.raises(ValidationError, match="unknown field `epochs`"):
        tgi_server.fine_tune(GPT2, data, tmp_path / "job", epochs=1)
