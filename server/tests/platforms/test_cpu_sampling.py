"""The CPU's greedy sampling kernel and its replayed head, against torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tgi_server.config.config import Config
from tgi_server.config.paths import compile_cache
from tgi_server.layers.decoder import Head
from tgi_server.platforms.cpu import native, native_build
from tgi_server.platforms.cpu.graphs.head import record_head
from tgi_server.platforms.cpu.linear import NativeLinear


@pytest.fixture(scope="module", autouse=True)
def kernels(three_threads):
    native.load(native_build.build(compile_cache(Config.from_settings(model_id="m"))))


@settings(max_examples=60)
@given(
    rows=st.integers(1, 5), size=st.integers(1, 40) | st.sampled_from([1025, 50257]), seed=st.integers(0, 99)
)
def test_the_kernel_matches_torch_and_gives_a_row_the_same_bits_alone(rows, size, seed):
    generator = torch.Generator().manual_seed(seed)
    wide = (4 * torch.randn(rows, size + 3, generator=generator)).round(decimals=seed % 3)  # so that some tie
    wide[:, 1:][torch.rand(rows, size + 2, generator=generator) < 0.3] = -torch.inf
    logits = wide[:, :size]
    logprobs, token_ids = native.choose_greedily(logits)
    assert token_ids.tolist() == logits.argmax(-1).tolist()
    torch.testing.assert_close(logprobs, logits.double().log_softmax(-1).float(), atol=1e-6, rtol=1e-6)
    assert torch.equal(native.choose_greedily(logits[-1:].clone())[0], logprobs[-1:])


@pytest.mark.parametrize("row", [[1, torch.nan, 2], [torch.nan] * 3, [-torch.inf] * 3, [0, torch.inf, 0]])
def test_a_row_without_a_distribution_gets_nan_and_a_valid_token(row):
    logprobs, token_ids = native.choose_greedily(torch.tensor([row, [0.0, 2.0, 1.0]]))
    assert logprobs.isnan().tolist() == [[True] * 3, [False] * 3]
    assert (token_ids[0].item() in range(3), token_ids[1].item()) == (True, 1)


def test_a_replayed_head_runs_none_of_the_models_python():
    layer, calls = NativeLinear(torch.randn(70, 16), None), []

    def run(hidden):
        calls.append(hidden)
        return 30 * (layer(hidden * hidden.pow(2).mean(-1, keepdim=True).rsqrt())[0] / 30).tanh()

    replayed, hidden = record_head(Head(run, 16, 8)), torch.randn(1, 5, 16)
    with torch.inference_mode():
        logits = replayed(hidden)
        assert len(calls) == 1
        torch.testing.assert_close(logits, run(hidden))


def test_a_head_that_mixes_rows_stays_in_torch():
    head = Head(lambda hidden: hidden[0] - hidden[0].mean(0), 16, 8)
    assert record_head(head) is head.run
