"""Tests of the CUDA device's logic, with fakes for CUDA graphs and streams."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from references import Reference
from small_models import open_engine, random_prompt, run, save_model, token_ids
from tgi_server.platforms.cuda.device import CudaDevice
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.messages import Request, Sampling


class FakeGraph(TorchDispatchMode):
    """A fake CUDA graph. It changes no existing tensor while it records, and replays on fixed addresses."""

    def __init__(self):
        super().__init__()
        self.program = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = args[0] if operator._schema.is_mutable else operator(*args, **kwargs)
        self.program.append((operator, args, kwargs, result))
        return result

    def replay(self):
        def write(static, computed):
            if torch.is_tensor(static) and static.data_ptr() != computed.data_ptr():
                static.copy_(computed)

        for operator, args, kwargs, result in self.program:
            tree_map(write, tree_leaves(result), tree_leaves(operator(*args, **kwargs)))


@pytest.fixture
def gpu(monkeypatch):
    fakes = {
        "is_available": lambda: True,
        "mem_get_info": lambda: (2**33, 2**33),
        "graph_pool_handle": lambda: None,
        "synchronize": lambda: None,
        "Stream": object,
        "stream": contextlib.nullcontext,
        "CUDAGraph": FakeGraph,
        "graph": lambda cuda_graph, pool, stream: cuda_graph,
    }
    monkeypatch.setattr(CudaDevice, "torch_device", torch.device("cpu"))

    def install():
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    return install


@pytest.mark.parametrize("warmup", ["full", "off"])
def test_graphs_give_the_tokens_of_transformers_and_of_the_cpu(tmp_path, gpu, warmup):
    folder = save_model(tmp_path)
    penalized = Sampling(temperature=1.0, top_p=0.9, frequency_penalty=2.0, seed=3)
    requests = [
        Request(
            id=n,
            prompt_ids=random_prompt(7 + 30 * n, n),
            max_new_tokens=12,
            ignore_eos=True,
            sampling=sampling,
        )
        for n, sampling in enumerate([penalized, Sampling()])
    ]
    on_cpu = [token_ids(outputs) for outputs in run(open_engine(folder, device="cpu"), *requests)]
    assert on_cpu[1] == Reference(folder).greedy_choices(requests[1].prompt_ids, on_cpu[1])

    gpu()
    engine = open_engine(
        folder, 2, device="cuda", execution=None, dtype="float32", warmup=warmup, max_batch_size=2
    )
    while not engine.warmup.done:
        engine.warmup.warm_next()
    assert [token_ids(outputs) for outputs in run(engine, *requests)] == on_cpu
    assert engine.plan.device.execution == "graphs"
    assert (engine.status().serving_compilations == 0) == (warmup == "full")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_is_a_clear_error():
    with pytest.raises(StartupError, match=r"--device cuda cannot work .* give --device cpu"):
        open_engine("m", device="cuda")
