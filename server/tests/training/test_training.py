"""Fine-tuning on the served weights, against PEFT with torch's AdamW."""

import itertools
import json
import random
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
from small_models import open_with_adapters, random_prompt, run, save_model, token_ids
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Request
from tgi_server.protocol.training import JobFolder
from tgi_server.training import passes
from training_runs import EXAMPLES, batches_of, labelled, losses, work, write_job

TUNING = {"adapter_dir": ".", "fine_tuning": True, "max_training_tokens": 128, "execution": "graphs"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), attention_bias=True)


@pytest.fixture(scope="module")
def start(llama, tmp_path_factory):
    return save_adapter(llama, tmp_path_factory.mktemp("start"))


def assert_as_peft(model, folder, task, own_losses, **options):
    wanted, before, after = train(model, folder.start, batches_of(task), **options)
    assert own_losses == pytest.approx(wanted, abs=1e-4)
    assert error_of_change(model, folder.result, before, after) < 0.01


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"execution": "eager", "disable_custom_kernels": True}),
        ("mistral", {"sliding_window": 16}, {}),
        ("gpt2", {}, {}),
    ],
)
def test_twenty_steps_are_pefts(tmp_path, family, sizes, settings):
    model = save_model(tmp_path / "model", family, **sizes)
    targets = {"target_modules": ["q_proj", "down_proj", "lm_head"]} if family == "mistral" else {}
    folder, task = write_job(tmp_path / "job", save_adapter(model, tmp_path / "start", **targets))
    assert_as_peft(
        model, folder, task, losses(work(open_with_adapters(model, **TUNING | settings)[0], folder))
    )


@pytest.mark.parametrize("schedule", ["cosine", pytest.param("linear", marks=pytest.mark.release)])
def test_so_are_schedules_decay_clipping_accumulation_and_the_validation_loss(
    llama, start, tmp_path, schedule
):
    settings = {"lr_schedule": schedule, "warmup_steps": 3, "weight_decay": 0.5, "max_grad_norm": 0.3}
    sizes = {"batch_size": 2, "gradient_accumulation_steps": 3, "learning_rate": 2e-3}
    folder, task = write_job(tmp_path / "job", start, EXAMPLES[:1], **settings, **sizes)
    news = work(open_with_adapters(llama, **TUNING)[0], folder)
    scheduler = partial(transformers.get_scheduler, schedule, num_warmup_steps=3, num_training_steps=20)
    assert_as_peft(
        llama, folder, task, losses(news), schedule=scheduler, lr=2e-3, weight_decay=0.5, max_grad_norm=0.3
    )
    ids, labels = (torch.tensor([each]) for each in labelled(EXAMPLES[0]))
    wanted = adapted(llama, folder.result).model(input_ids=ids, labels=labels).loss.item()
    assert news[-1].valid_loss == pytest.approx(wanted, abs=1e-4)
    assert [each.step for each in news if each.kind == "step" and each.valid_loss] == [*range(3, 20, 3), 20]


@pytest.mark.parametrize("shares", [False, True])
def test_traffic_changes_neither_the_training_nor_its_own_answers(
    llama, start, tmp_path, monkeypatch, shares
):
    settings = {"training_shares_passes": shares, "lora_adapters": (start,), "training_defer_seconds": 0.03}
    engine, versions = open_with_adapters(llama, **TUNING, **settings)
    requests = [
        Request(id=0, prompt_ids=random_prompt(12, 0), max_new_tokens=3, ignore_eos=True, adapter=version)
        for version in ("", versions[start])
    ]
    alone = [[output.token for output in run(engine, request)[0]] for request in requests]
    folder, task = write_job(tmp_path / "job", start)
    tokens, turns, shared, step = [], itertools.cycle(requests), [], engine.step
    forward_with = passes.Pass.forward_with
    monkeypatch.setattr(passes.Pass, "forward_with", lambda *given: shared.append(1) or forward_with(*given))
    engine.step = lambda: (update := step(), tokens.extend(output.token for output in update.outputs))[0]
    chance = random.Random(0)
    news = work(engine, folder, lambda: engine.has_work or chance.random() > 0.2 or engine.add(next(turns)))
    assert_as_peft(llama, folder, task, losses(news))
    wanted = list(itertools.islice(itertools.cycle([*alone[0], *alone[1]]), len(tokens)))
    assert (len(tokens) > 6, bool(shared)) == (True, shares)
    assert [token.id for token in tokens] == [token.id for token in wanted]
    assert shares or tokens == wanted  # to the bit


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_job_resumes_to_the_same_bits_even_with_dropout(llama, tmp_path, is_damaged):
    settings = {
        "lora_dropout": 0.3,
        "lora_rank": 4,
        "target_modules": ("q_proj", "up_proj"),
        "learning_rate": 0.01,
    }
    whole, cut, plain = (
        write_job(tmp_path / name, **settings | own)[0]
        for name, own in (("whole", {}), ("cut", {}), ("plain", {"lora_dropout": 0}))
    )
    engine = open_with_adapters(llama, **TUNING)[0]
    wanted = losses(work(engine, whole))
    assert losses(work(engine, plain)) != wanted
    work(engine, cut, until=15)
    while not cut.checkpoint(12).exists():
        time.sleep(0.01)
    if is_damaged:
        (cut.checkpoint(12) / "optimizer.safetensors").write_bytes(b"")
    assert losses(work(open_with_adapters(llama, **TUNING)[0], cut)) == wanted[6 if is_damaged else 12 :]
    assert torch.equal(*(factors(adapted(llama, each.result).model) for each in (whole, cut)))
    assert whole.checkpoint_steps() == [12, 18, 20]


def test_over_16_bit_and_int8_weights_it_stays_close(llama, start, tmp_path):
    for name, settings in {"half": {"dtype": "bfloat16"}, "int8": {"quantize": "int8"}}.items():
        folder, task = write_job(tmp_path / name, start, max_steps=5)
        own = losses(work(open_with_adapters(llama, **TUNING, **settings)[0], folder))
        wanted, before, after = train(llama, start, batches_of(task))
        assert own == pytest.approx(wanted, abs=0.02)
        assert error_of_change(llama, folder.result, before, after) < 0.25


def train_and_serve_on_the_card(model, job, execution):
    settings = {"device": "hpu", "dtype": "float32", "execution": execution, "warmup": "full"}
    engine, _ = open_with_adapters(model, **TUNING | settings | {"compile_cache": job, "max_batch_size": 2})
    while not engine.warmup.done:
        engine.warmup.warm_next()
    folder = JobFolder(Path(job))
    turns = []

    def note_turn():
        turns.append((engine.trainer.may_compile, engine.warmup.compilations))

    news = work(engine, folder, note_turn, until=8)
    compiled = engine.warmup.compilations
    news += work(engine, folder, note_turn)
    # The watchdog allows more time only to the turns that are announced as ones that may compile.
    assert all(may_compile for (may_compile, before), (_, after) in pairwise(turns) if after > before)
    assert sum(may_compile for may_compile, _ in turns) < len(turns) / 2
    version = engine.lora.add(AdapterFiles.read(folder.result))
    requests = [
        Request(id=len(each), prompt_ids=(5, 6, 7), max_new_tokens=8, adapter=each) for each in ("", version)
    ]
    answers, status = list(map(token_ids, run(engine, *requests))), engine.status()
    return (
        losses(news),
        answers,
        [status.warmup_compilations - compiled, status.serving_compilations, status.cpu_fallbacks],
    )


@pytest.mark.parametrize("execution", ["graphs", pytest.param("compile", marks=pytest.mark.release)])
def test_on_the_stand_in_for_gaudi_it_trains_and_serves_and_then_compiles_nothing(
    llama, start, tmp_path, execution
):
    folder, task = write_job(tmp_path / "job", start)
    lazy = {"PT_HPU_LAZY_MODE": str(int(execution == "graphs"))}
    own, answers, counts = run_on_card(
        train_and_serve_on_the_card, llama, str(folder.path), execution, variables=lazy
    )
    assert_as_peft(llama, folder, task, own)
    stocks = reference(llama), adapted(llama, folder.result)
    assert answers == [
        stock.greedy_choices((5, 6, 7), ids) for stock, ids in zip(stocks, answers, strict=True)
    ]
    assert counts == [0, 0, 0]


def test_from_python_it_learns_and_a_second_call_resumes(tmp_path):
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
