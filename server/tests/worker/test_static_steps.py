"""A step's operators depend on its bucket alone, and are all ones that a Gaudi card runs."""

import functools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from families import FAMILIES
from gaudi import run_on_card
from gaudi_operators import objection
from small_models import VOCABULARY, open_engine, save_family
from tgi_server.config.config import Config
from tgi_server.engine.step import PLACEHOLDER, Chunk, History, Step
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.protocol.messages import Request, Sampling
from tgi_server.worker.worker import Worker

LIMITS = {
    "device": "hpu",
    "execution": "eager",
    "block_size": 16,
    "max_total_tokens": 96,
    "max_batch_prefill_tokens": 40,
    "max_batch_total_tokens": 200,
    "max_batch_size": 3,
}
PAGED = {family.name: family for family in FAMILIES if family.runner == "paged"}
QUICK = ("Llama 3", "GPT-2", "Gemma 2", "Mixtral")


def open_runner(folder, plan_only=False, **settings):
    engine_config = create_engine_config(
        Config.from_settings(model_id=folder, **LIMITS | settings), plan_only=plan_only
    )
    worker = Worker(engine_config)
    worker.load_model()
    return worker.runner, engine_config.plan


def random_step(plan, bucket, sample_rows, chance):
    """Random requests, lengths, blocks and settings. Some row uses each stage of the sampler."""
    rows = chance.randint(1, min(sample_rows, bucket.tokens, bucket.blocks or 1))
    pool = chance.sample(range(plan.limits.num_kv_blocks), plan.limits.num_kv_blocks)
    chunks = []
    for row in range(rows):
        count = 1 if bucket.kind == "decode" else chance.randint(1, bucket.tokens // rows)
        start = chance.randint(0, max(min(bucket.blocks // rows, 3) * 16 - 1, 0))
        sampling = Sampling(
            temperature=chance.uniform(0.5, 2),
            top_k=chance.randint(1, 50),
            top_p=chance.random(),
            typical_p=chance.random(),
            frequency_penalty=chance.uniform(0.1, 2),
            seed=chance.getrandbits(64),
            bias_ids=(chance.randrange(VOCABULARY),),
            biases=(chance.random(),),
        )
        chunk = Chunk(
            request_id=row,
            slot=row,
            start=start,
            token_ids=tuple(chance.choice([PLACEHOLDER, chance.randrange(VOCABULARY)]) for _ in range(count)),
            block_tables=(tuple(pool.pop() for _ in range(-(-(start + count) // 16))),)
            * len(plan.model.cache_groups),
            sampling=chance.choice([sampling, Sampling()]) if row else sampling,
            top_n_tokens=chance.randint(0 if row else 1, 5),
            score_ids=() if row else (chance.randrange(VOCABULARY),),
            score_start=start + 1,
            history=None if row else History((1, 2), (chance.randrange(VOCABULARY),)),
            token_mask=None if row else chance.randbytes(VOCABULARY // 8),
        )
        chunks.append(chunk)
    return Step(bucket=bucket, chunks=tuple(chunks), sample_rows=sample_rows, score_rows=sample_rows)


def step_pairs(plan):
    chance, sample = random.Random(0), plan.buckets.sample
    for index, bucket in enumerate(plan.buckets.prefill + plan.buckets.decode):
        yield [random_step(plan, bucket, sample[index % len(sample)].tokens, chance) for _ in range(2)]


def trace_every_bucket(cases):
    from habana_frameworks.torch import _runtime

    found = {"differing": [], "objections": set(), "operators": set(), "buckets": 0}
    trace = []

    def observe(operator, args, kwargs, result):
        trace.append((str(operator), _runtime.signature(args), _runtime.signature(kwargs)))
        found["objections"] |= {objection(operator, args, kwargs)} - {None}

    for folder, settings in cases:
        runner, plan = open_runner(folder, **settings)
        _runtime.observers.append(observe)
        for steps in step_pairs(plan):
            traces = []
            for step in steps:
                runner._format.pack(step)  # which moves blocks, in a region of its own
                trace.clear()
                runner.submit(step)
                traces.append(list(trace))
            found["buckets"] += steps[0] != steps[1]
            found["differing"] += [str(step.bucket)] * (traces[0] != traces[1])
            found["operators"] |= {name for name, *_ in trace}
        _runtime.observers.remove(observe)
    return found | {name: sorted(found[name]) for name in ("objections", "operators")}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp("model"), PAGED[name]))


def test_two_workloads_give_one_trace_of_operators_that_the_card_has(folders):
    # The unfused case comes first, as the patches last for the process.
    cases = [
        *((folders(name), {"disable_custom_kernels": True}) for name in ("Llama 3", "Mixtral")),
        *((folders(name), {}) for name in QUICK),
        (folders("Llama 3"), {"kv_cache_dtype": "int8"}),
    ]
    found = run_on_card(trace_every_bucket, cases, variables={"PT_HPU_LAZY_MODE": "0"})
    assert (found["differing"], found["objections"]) == ([], [])
    assert found["buckets"] >= 5 * len(cases)
    traced = {name.split(".")[1] for name in found["operators"]}
    assert traced >= {
        "fused_sdpa",
        "fused_rms_norm",
        "fused_rope",
        "mixture_of_experts",
        "index_reduce",
        "sort",
        "topk",
        "scatter_add",
        "bitwise_right_shift",
    }


@pytest.mark.release
@pytest.mark.parametrize("half", [0, 1])
def test_so_do_all_the_other_paged_families(folders, half):
    cases = [(folders(name), {}) for name in list(PAGED)[half::2] if name not in QUICK]
    found = run_on_card(trace_every_bucket, cases, variables={"PT_HPU_LAZY_MODE": "0"})
    assert (found["differing"], found["objections"]) == ([], [])
    assert found["buckets"] >= 5 * len(cases)


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [
            leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.dim()
        ]
        is_upload = operator.overloadpacket.__name__ in ("to", "_to_copy", "lift_fresh")
        assert is_upload or all(tensor.is_meta for tensor in tensors), operator
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.release] * (name not in QUICK)) for name in PAGED]
)
def test_a_step_reads_nothing_back_and_leaves_no_tensor_on_the_host(folders, family):
    """The double's tensors are on the CPU, where neither mistake shows. Tensors without data show both."""
    runner, plan = open_runner(folders(family), plan_only=True, device_memory=2**35)
    step_kinds = {steps[0].bucket.kind: steps[0] for steps in step_pairs(plan)}
    with autocast_on_meta(), OneDevice():
        assert all(runner.submit(step).report.is_meta for step in step_kinds.values())


@pytest.mark.parametrize(
    ("operator", "args", "cause"),
    [
        (torch.ops.aten._local_scalar_dense.default, (), "reads on the host"),
        (torch.ops.aten.nonzero.default, (), "data-dependent"),
        (torch.ops.aten.histc.default, (), "not registered"),
        (torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, (), "not registered"),
        (torch.ops.aten.index_reduce.default, (None, 0, None, None, "prod"), "only as amax"),
        (torch.ops.aten.scatter_add.default, (torch.zeros(1, dtype=torch.long),), "no integers"),
    ],
)
def test_the_operator_check_objects(operator, args, cause):
    assert cause in objection(operator, args, {})


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(temperature=0.7, typical_p=0.9, frequency_penalty=1)]
)
def test_an_ordinary_step_makes_one_transfer_each_way(folders, monkeypatch, sampling):
    engine, transfers = open_engine(folders("Llama 3"), 2, disable_custom_kernels=True), []
    for owner, name in (torch, "from_numpy"), (torch.Tensor, "tolist"):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda given, f=stock: transfers.append(f.__name__) or f(given))
    for number in range(3):
        engine.add(
            Request(id=number, prompt_ids=(5, 6, 7), max_new_tokens=9, sampling=sampling, ignore_eos=True)
        )
    engine.step()
    transfers.clear()
    assert [engine.step().step.kind for _ in range(4)] == ["decode"] * 4
    assert transfers == ["from_numpy", "tolist"] * 4
