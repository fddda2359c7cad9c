"""Tests of graph capture and replay on the CPU."""

import logging

import pytest
import torch
from torch.nn import functional

from small_models import open_engine, random_prompt, run, save_model
from tgi_server.config.config import Config
from tgi_server.config.paths import compile_cache
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.layers.decoder import LayerInputs, Layers
from tgi_server.platforms.cpu import native, native_build
from tgi_server.platforms.cpu.graphs.layers import RecordedLayers
from tgi_server.platforms.cpu.graphs.program import NotRecordableError, TorchCall
from tgi_server.platforms.cpu.graphs.recorder import record
from tgi_server.platforms.cpu.graphs.replay import Replay
from tgi_server.platforms.cpu.graphs.values import TRACE_TOKENS
from tgi_server.platforms.cpu.linear import NativeLinear, grouped_linear
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.messages import Request, Sampling

WIDTH = 42  # not a multiple of any vector width
WEIGHT = torch.linspace(-2, 2, WIDTH)
LINEAR = NativeLinear(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / 6, WEIGHT)
ROUTER = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(1)) / 6
EXPERTS = [NativeLinear(LINEAR.unpack().roll(n, 0), WEIGHT.roll(n)) for n in range(len(ROUTER))]


@pytest.fixture(scope="module", autouse=True)
def kernels(three_threads):
    native.load(native_build.build(compile_cache(Config.from_settings(model_id="m"))))


def by_head(x):
    heads = x.unflatten(-1, (3, -1)).transpose(1, 2)
    rotated = torch.cat([-heads[..., 7:], heads[..., :7]], -1) * x[:, None, :, :14]
    return (rotated / heads.pow(2).mean(-1, keepdim=True).sqrt()).transpose(1, 2).flatten(2)


def in_place(x):
    y = x * 2
    y[..., 5:9] += x[..., :4]
    return y.mul_(x)


def filled(x):
    y = x.new_empty(*x.shape[:2], 2, 10)
    y[..., :6] = x[..., :12].unflatten(-1, (2, 6))
    y[..., 6:] = x[..., None, -4:]
    return y.flatten(2)


def experts(x, weights, expert_ids):
    hidden = grouped_linear(EXPERTS, x[0], expert_ids)
    outputs = grouped_linear(EXPERTS, functional.silu(hidden), expert_ids)
    return (outputs * weights[..., None]).sum(1)[None]


def sigmoid_router(x):
    scores = functional.linear(x[0], ROUTER).sigmoid()
    expert_ids = (scores + WEIGHT[:12] / 9).topk(3, sorted=False).indices
    weights = scores.gather(1, expert_ids)
    weights /= weights.sum(-1, keepdim=True)
    return weights, expert_ids


def grouped_router(x):
    scores = functional.linear(x[0], ROUTER).sigmoid()
    groups = scores.view(-1, 3, 4).topk(2).values.sum(-1)
    mask = torch.zeros_like(groups)
    mask.scatter_(1, groups.topk(2).indices, 1)
    return scores.masked_fill(~mask[..., None].expand(-1, 3, 4).reshape(-1, 12).bool(), -torch.inf).topk(3)


NATIVE = {
    "softmax router": lambda x: experts(x, *functional.linear(x[0], ROUTER, WEIGHT[:12]).softmax(-1).topk(3)),
    "sigmoid router": lambda x: experts(x, *sigmoid_router(x)),
    "one expert": lambda x: experts(x, *functional.linear(x[0], ROUTER).topk(1)),
    "softmax by head": lambda x: (30 * x).unflatten(-1, (3, -1)).transpose(1, 2).softmax(-1).sum(1),
    "clamped gate": lambda x: x[..., ::2].clamp(max=0.5) * x[..., 1::2].clamp(-1, 1) + x[..., :21].relu(),
    "rms norm": lambda x: WEIGHT * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "layer norm": lambda x: functional.layer_norm(x, [WIDTH], WEIGHT, 1 + WEIGHT),
    "activations": lambda x: functional.silu(50 * x) + functional.gelu(x, approximate="tanh") - x.tanh(),
    "interleaved": lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(2),
    "linear": lambda x: x + LINEAR(LINEAR(x).sigmoid()),
    "by head": by_head,
    "in place": in_place,
    "filled": filled,
}
IN_TORCH = {
    "grouped router": lambda x: experts(x, *grouped_router(x)),
    "smallest": lambda x: x.topk(2, largest=False).values,
    "gelu": lambda x: LINEAR(functional.gelu(x + 1)),
    "routing": lambda x: x * (x.softmax(-1).topk(2).indices == 3).any(-1, keepdim=True),
    "downcast": lambda x: x.bfloat16().float() + x,
}


def recorded(function):
    example = torch.randn(1, TRACE_TOKENS, WIDTH)
    return record(lambda: function(example), [example], [1])


@pytest.mark.parametrize("name", NATIVE | IN_TORCH)
@torch.inference_mode()
def test_a_replay_equals_torch_on_any_number_of_tokens(name):
    function = (NATIVE | IN_TORCH)[name]
    program = recorded(function)
    assert any(isinstance(node, TorchCall) for node in program.nodes) == (name in IN_TORCH)
    replay = Replay(program, 50)
    for tokens in (50, 1, 7):
        inputs = torch.randn(1, tokens, WIDTH, generator=torch.Generator().manual_seed(tokens))
        torch.testing.assert_close(replay.run({0: inputs}, tokens), function(inputs)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["softmax router", "sigmoid router", "grouped router", "clamped gate"])
@torch.inference_mode()
def test_a_nan_stays_in_its_row_of_a_mixture_of_experts(name):
    replay, inputs = Replay(recorded((NATIVE | IN_TORCH)[name]), 9), torch.randn(1, 9, WIDTH)
    expected = replay.run({0: inputs}, 9).clone()
    inputs[0, 4, 40] = torch.nan
    outputs = replay.run({0: inputs}, 9)
    assert outputs.isnan().any(1).tolist() == [row == 4 for row in range(9)]
    assert torch.equal(outputs[:4], expected[:4])
    assert torch.equal(outputs[5:], expected[5:])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x + x[:, :1],
        lambda x: x + x.new_empty(x.shape),
        lambda x: x + x.sum(1, keepdim=True),
        lambda x: x.mT.softmax(-1).mT,
        lambda x: (x[0].T @ torch.ones(TRACE_TOKENS, TRACE_TOKENS)).T,
        lambda x: x + torch.cat([x[:, 1:], x[:, :1]], 1),
        lambda x: x * torch.arange(x.shape[1])[:, None],
        lambda x: x * x.max().item(),
        lambda x: torch.zeros(x.shape).copy_(x),
    ],
)
@torch.inference_mode()
def test_a_function_that_cannot_be_replayed_correctly_is_rejected(function):
    with pytest.raises(NotRecordableError):
        recorded(function)


@torch.inference_mode()
def test_an_unrecordable_model_runs_eagerly_unless_graphs_were_requested(caplog):
    def example(tokens):
        return LayerInputs(torch.ones(1, tokens, 2), [], {}, {})

    layers = Layers(lambda layer_inputs: layer_inputs.hidden * layer_inputs.hidden.sum(), example, 8)
    assert RecordedLayers(layers, may_fall_back=True)(example(5)).unique().item() == 10
    assert "Falling back to eager execution" in caplog.text
    with pytest.raises(ConfigError, match="use compile or eager"):
        RecordedLayers(layers, may_fall_back=False)(example(5))


def test_the_plan_reserves_memory_for_torch_compile_only_in_its_mode(tmp_path):
    folder = save_model(tmp_path, "llama")
    configs = (
        Config.from_settings(model_id=folder, execution=each) for each in ("graphs", "eager", "compile")
    )
    graphs, eager, compiled = (create_engine_config(each).plan.memory.runtime for each in configs)
    assert graphs == eager == compiled - 100 * 2**20


def scores(outputs):
    return [output.token for output in outputs]


@pytest.mark.parametrize(
    ("family", "overrides", "precision"),
    [
        ("llama", {}, {"dtype": "float32"}),
        ("llama", {}, {"dtype": "bfloat16", "quantize": "int8"}),
        ("mistral", {"sliding_window": 21}, {"dtype": "float16"}),
        ("gpt2", {}, {"dtype": "float32"}),
    ],
)
def test_logits_are_bitwise_invariant_to_batching_chunking_and_preemption(
    tmp_path, caplog, family, overrides, precision
):
    caplog.set_level(logging.INFO)
    folder, lengths = save_model(tmp_path, family, **overrides), [98, 1, 15, 17, 41, 66, 33]
    fields = {"max_new_tokens": 25, "ignore_eos": True, "top_n_tokens": 301}
    requests = [
        Request(id=n, prompt_ids=random_prompt(length, n), sampling=Sampling(temperature=n % 2), **fields)
        for n, length in enumerate(lengths)
    ]
    settings = {"execution": "graphs", "max_top_n_tokens": 301, **precision}
    large_cache = open_engine(folder, max_batch_prefill_tokens=128, **settings)
    alone = [scores(*run(large_cache, request)) for request in requests]
    assert len(alone[0][0].top_logprobs) == 301

    assert list(map(scores, run(large_cache, *requests))) == alone
    assert large_cache.status().prefix_hit_tokens > 0
    tokens = 128 if "sliding_window" in overrides else 176  # a window gives blocks back
    small_cache = open_engine(
        folder, 2, max_batch_prefill_tokens=13, max_batch_total_tokens=tokens, **settings
    )
    assert list(map(scores, run(small_cache, *requests))) == alone
    assert small_cache.status().preemptions > 0
    assert "run in torch" not in caplog.text
