"""Tests fine-tuning on several tensor-parallel ranks, each of which is a thread."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from peft_reference import adapted, factors, save_adapter
from small_models import greedy, run, save_model, token_ids
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.executor import RanksOutOfSyncError
from tgi_server.layers import collectives
from tgi_server.model.parallel.planning import plan_ranks
from tgi_server.protocol.rpc import encode, signature
from tgi_server.training.learner import TrainableAdapter
from tgi_server.worker.worker import Worker
from training_runs import (
    EXAMPLES,
    assert_matches_peft,
    check_training_under_traffic,
    losses,
    validation_loss,
    work,
    write_job,
)

SETTINGS = {
    "adapter_dir": ".",
    "fine_tuning": True,
    "max_training_tokens": 128,
    "execution": "eager",
    "warmup": "off",
    "max_total_tokens": 128,
    "max_batch_prefill_tokens": 40,
    "max_batch_total_tokens": 256,
}
LLAMA_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]

_thread = threading.local()


class ThreadCollectives(collectives.OrderedCollectives):
    def __init__(self, size):
        self.tensor_size, self._values, self._barrier = size, [None] * size, threading.Barrier(size)

    @property
    def tensor_rank(self):
        return getattr(_thread, "rank", 0)

    def stack(self, values):
        self._values[self.tensor_rank] = values
        self._barrier.wait(60)
        stacked = torch.stack(self._values)
        self._barrier.wait(60)
        return stacked


class ThreadWorker:
    """Takes the place of a `RemoteWorker`. Its calls are encoded, so that no tensor can be shared."""

    compilations = cpu_fallbacks = 0

    def __init__(self, worker):
        worker.load_model()
        self._worker = worker
        self.pool = ThreadPoolExecutor(1, "rank", setattr, (_thread, "rank", worker.rank_info.rank))

    def call(self, method, *arguments):
        return self.pool.submit(method, self._worker, *signature(method).decode_arguments(encode(arguments)))


@pytest.fixture
def open_ranks(monkeypatch):
    """Returns a function that opens an engine on a number of ranks."""
    lock, threads = threading.RLock(), []

    def with_thread_generator(function):
        def call(*args, **kwargs):
            with lock:
                torch.set_rng_state(getattr(_thread, "generator", torch.get_rng_state()))
                result = function(*args, **kwargs)
                _thread.generator = torch.get_rng_state()
            return result

        return call

    # As processes, the ranks would not share torch's random generator.
    monkeypatch.setattr(torch, "manual_seed", with_thread_generator(torch.manual_seed))
    monkeypatch.setattr(torch.nn.functional, "dropout", with_thread_generator(torch.nn.functional.dropout))

    def open_engine(model, ranks, splits_experts=False, **settings):
        config = Config.from_settings(model_id=model, **SETTINGS | settings)
        whole, workers = create_engine_config(config), []
        for rank_info in ParallelLayout(tensor=ranks, splits_experts=splits_experts).rank_infos(0):
            plan = plan_ranks(config, whole.structure, whole.device.spec, rank_info)
            workers.append(Worker(whole._replace(plan=plan), rank_info))
        monkeypatch.setattr(collectives, "_joined", ThreadCollectives(ranks), raising=False)
        threads.extend(others := [ThreadWorker(worker) for worker in workers[1:]])
        group = SimpleNamespace(accept_workers=lambda: others)
        return create_engine(workers[0].engine_config, workers[0], group)

    yield open_engine
    for each in threads:
        each.pool.shutdown()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), attention_bias=True)


@pytest.mark.parametrize(
    ("family", "ranks", "sizes", "targets"),
    [
        pytest.param("llama", 2, {"mlp_bias": True, "intermediate_size": 101}, LLAMA_LAYERS, id="uneven"),
        pytest.param("llama", 4, {}, LLAMA_LAYERS, id="replicated KV heads"),
        pytest.param("phi3", 4, {"pad_token_id": 0}, "all-linear", id="fused layers"),
        pytest.param("olmo2", 2, {}, "all-linear", id="norms over all heads"),
        pytest.param("gpt2", 2, {}, "all-linear", id="Conv1D", marks=pytest.mark.release),
        pytest.param("mixtral", 2, {"num_local_experts": 4}, ["q_proj", "v_proj"], id="experts"),
    ],
)
def test_losses_weights_and_validation_match_peft(open_ranks, tmp_path, family, ranks, sizes, targets):
    model = save_model(tmp_path / "model", family, **sizes)
    start = save_adapter(model, tmp_path / "start", target_modules=targets)
    folder, task = write_job(tmp_path / "job", start, EXAMPLES[:1], max_steps=6, max_grad_norm=0.3)
    progress = work(engine := open_ranks(model, ranks), folder)
    assert_matches_peft(model, folder, task, losses(progress), max_grad_norm=0.3)
    expected = validation_loss(model, folder.result, EXAMPLES[0])
    assert progress[-1].valid_loss == pytest.approx(expected, abs=1e-4)
    # AdamW's update hides a gradient that is wrong by a constant factor, and its moments do not.
    alone, _ = write_job(tmp_path / "alone", start, max_steps=1)
    split, _ = write_job(tmp_path / "split", start, max_steps=1)
    work(engine, split)
    work(open_ranks(model, 1), alone)
    torch.testing.assert_close(moments(split, 1), moments(alone, 1), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("targets", [("q_proj", "v_proj"), ("w1", "w2")], ids=["attention", "experts"])
def test_whole_experts_train_as_sliced_ones_do(open_ranks, tmp_path, targets):
    model, found = save_model(tmp_path / "model", "mixtral", num_local_experts=4), []
    for splits_experts in (False, True):
        folder, _ = write_job(tmp_path / str(splits_experts), target_modules=targets, max_steps=2)
        work(open_ranks(model, 2, splits_experts), folder)
        found.append(moments(folder, 2))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)


def moments(folder, step):
    return safetensors.torch.load_file(folder.checkpoint(step) / "optimizer.safetensors")["moments"]


@pytest.mark.parametrize("shares", [pytest.param(False, marks=pytest.mark.release), True])
def test_training_and_requests_do_not_affect_each_other(open_ranks, llama, tmp_path, monkeypatch, shares):
    start = save_adapter(llama, tmp_path / "start")
    settings = {"training_shares_passes": shares, "lora_adapters": (start,), "training_defer_seconds": 0.03}
    engine = open_ranks(llama, 2, **settings)
    check_training_under_traffic(
        engine, llama, *write_job(tmp_path / "job", start, max_steps=12), monkeypatch
    )


def test_a_job_with_dropout_resumes_on_another_number_of_ranks(open_ranks, llama, tmp_path):
    settings = {"lora_dropout": 0.3, "target_modules": tuple(LLAMA_LAYERS), "learning_rate": 0.003}
    whole, moved = (
        write_job(tmp_path / name, **settings, max_steps=9, checkpoint_steps=3)[0]
        for name in ("whole", "moved")
    )
    expected = losses(work(open_ranks(llama, 1), whole))
    for ranks, first in ((2, 0), (4, 3), (1, 6)):
        progress = work(open_ranks(llama, ranks), moved, until=first + 4)
        assert losses(progress)[:3] == pytest.approx(expected[first : first + 3], abs=1e-4)
        while not moved.checkpoint(first + 3).exists():
            time.sleep(0.01)
    torch.testing.assert_close(
        *(factors(adapted(llama, each.result).model) for each in (moved, whole)), atol=2e-4, rtol=0
    )


def test_every_rank_plans_memory_for_the_whole_adapter(llama):
    def training_bytes(ranks, max_lora_rank):
        config = Config.from_settings(model_id=llama, max_lora_rank=max_lora_rank, **SETTINGS)
        whole, rank_info = create_engine_config(config), ParallelLayout(tensor=ranks).rank_infos(0)[-1]
        return plan_ranks(config, whole.structure, whole.device.spec, rank_info).memory.training

    assert training_bytes(4, 16) - training_bytes(4, 8) == training_bytes(1, 16) - training_bytes(1, 8) > 0
    assert training_bytes(4, 16) < training_bytes(1, 16)


def test_a_failure_of_the_first_ranks_own_work_ends_only_the_job(open_ranks, llama, tmp_path):
    engine = open_ranks(llama, 2)
    [expected] = run(engine, greedy(0, 12, 3))
    failing, good = (write_job(tmp_path / name, max_steps=1)[0] for name in ("failing", "good"))
    failing.history.mkdir()
    assert "training failed with IsADirectoryError" in work(engine, failing)[-1].error
    assert token_ids(run(engine, greedy(0, 12, 3))[0]) == token_ids(expected)
    assert work(engine, good)[-1].kind == "succeeded"


def test_a_failure_among_the_ranks_restarts_them_and_the_third_ends_the_job(
    open_ranks, llama, tmp_path, monkeypatch
):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(TrainableAdapter, "optimizer_step", fail)
    folder, _ = write_job(tmp_path / "job")
    for _ in range(3):
        with pytest.raises(RanksOutOfSyncError, match="Fine-tuning failed on this rank"):
            work(open_ranks(llama, 2), folder)
    assert "failed 3 times since its last checkpoint" in work(open_ranks(llama, 2), folder)[-1].error
