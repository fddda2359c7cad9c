import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from small_models import VOCABULARY, save_model
from tgi_server.config.config import Config
from tgi_server.config.groups import SamplingConfig
from tgi_server.engine.step import Chunk, History
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.messages import Sampling
from tgi_server.worker.outputs import report_rows, scored_token
from tgi_server.worker.sampling.logits_processors import MAX_SMALL_TOP_K
from tgi_server.worker.sampling.rows import _gumbel_noise, noise_shape
from tgi_server.worker.sampling.sampler import Sampler, _draw
from tgi_server.worker.state import allocate_state

ROWS = 64
HISTORY = History(prompt_ids=(3, 3, 4, 9), generated_ids=(4, 5, 5, 5))

samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 7, MAX_SMALL_TOP_K, MAX_SMALL_TOP_K + 1, 2**31 - 1]),
    top_p=st.sampled_from([1.0, 0.01, 0.5, 0.93]),
    min_p=st.sampled_from([0.0, 0.02, 0.4, 1.0]),
    typical_p=st.sampled_from([1.0, 0.2, 0.9]),
    repetition_penalty=st.sampled_from([1.0, 0.7, 1.8]),
    frequency_penalty=st.sampled_from([0.0, -1.0, 0.6]),
    presence_penalty=st.sampled_from([0.0, -0.5, 2.0]),
    seed=st.integers(0, 2**64 - 1),
    bias_ids=st.just((0, 5, VOCABULARY - 1)),
    biases=st.tuples(*[st.sampled_from([0.0, -100.0, 4.5])] * 3),
    watermark=st.booleans(),
) | st.builds(Sampling, temperature=st.sampled_from([0.0, 1.0]))
masks = st.none() | st.sets(st.integers(0, VOCABULARY - 1), min_size=1)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    *_, device, plan = create_engine_config(
        Config.from_settings(model_id=save_model(tmp_path_factory.mktemp("model")), max_batch_size=ROWS)
    )
    attention = device.make_attention(plan.limits)
    state = allocate_state(plan, attention, device)
    sampler = Sampler(
        state, device, SamplingConfig(max_top_n_tokens=VOCABULARY, watermark_gamma=0.25, watermark_delta=3.0)
    )

    def sample(logits, samplings, position=8, top=VOCABULARY, mask=None):
        """The mask is for the first row."""
        chunks = []
        for slot, sampling in enumerate(samplings):
            sampler.start_slot(slot, HISTORY)
            fields = {"token_ids": (5,), "block_tables": (), "sampling": sampling, "top_n_tokens": top}
            if mask and not slot:
                fields["token_mask"] = sum(1 << token for token in mask).to_bytes(
                    VOCABULARY // 8 + 1, "little"
                )
            chunks.append(Chunk(request_id=slot, slot=slot, start=position, **fields))
        sampler.load_rows([], chunks)
        rows = report_rows(
            sampler.sample(logits.expand(ROWS, -1), chunks).tolist(), ROWS, len(state.is_finite)
        )
        return [scored_token(row, top) for row in rows][: len(chunks)]

    return sample


def make_logits(seed):
    return 3 * torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(seed))


def stock_logprobs(logits, sampling, mask):
    ids = torch.tensor([HISTORY.prompt_ids + HISTORY.generated_ids])
    logits[0, list(sampling.bias_ids)] += torch.tensor(sampling.biases)
    if sampling.watermark:
        logits = transformers.WatermarkLogitsProcessor(VOCABULARY, "cpu", 0.25, 3.0)(ids, logits)
    logits = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(ids, logits.clone())
    for token in set(HISTORY.generated_ids):
        count = HISTORY.generated_ids.count(token)
        logits[0, token] -= sampling.frequency_penalty * count + sampling.presence_penalty
    if mask:
        logits[0, sorted(set(range(VOCABULARY)) - mask)] = -torch.inf
    if sampling.temperature:
        logits = transformers.TemperatureLogitsWarper(sampling.temperature)(ids, logits)
        if sampling.top_k:
            logits = transformers.TopKLogitsWarper(sampling.top_k)(ids, logits)
        if sampling.top_p < 1:
            logits = transformers.TopPLogitsWarper(sampling.top_p)(ids, logits)
        if sampling.min_p:
            logits = transformers.MinPLogitsWarper(sampling.min_p)(ids, logits)
        if sampling.typical_p < 1:
            logits = transformers.TypicalLogitsWarper(sampling.typical_p)(ids, logits)
    return logits[0].log_softmax(-1)


@settings(max_examples=150)
@given(st.integers(0, 10_000), samplings, masks)
def test_the_distribution_is_that_of_transformers_processors(sample, seed, sampling, mask):
    [token] = sample(make_logits(seed), [sampling], mask=mask)
    wanted = stock_logprobs(make_logits(seed), sampling, mask)
    kept = {index: value for index, value in enumerate(wanted.tolist()) if value > -torch.inf}
    assert dict(zip(token.top_ids, token.top_logprobs, strict=True)) == pytest.approx(kept, abs=1e-4)
    assert token.logprob == pytest.approx(kept[token.id], abs=1e-4)
    assert sampling.temperature or token.id == wanted.argmax()


@settings(max_examples=60)
@given(st.integers(0, 10_000), st.lists(samplings, min_size=2, max_size=5), masks)
def test_neighbours_change_nothing_to_the_bit(sample, seed, crowd, mask):
    logits = make_logits(seed)
    alone = sample(logits, crowd[:1], mask=mask) + [sample(logits, [sampling])[0] for sampling in crowd[1:]]
    assert sample(logits, crowd, mask=mask) == alone


def test_draws_follow_the_distribution_over_seeds_and_positions(sample):
    logits, positions = make_logits(1) / 2, 200
    crowd = [Sampling(temperature=1.0, seed=seed) for seed in range(ROWS)]
    drawn = [token.id for position in range(positions) for token in sample(logits, crowd, position, top=0)]
    expected = logits[0].softmax(-1) * len(drawn)
    chi_square = ((torch.tensor(drawn).bincount(minlength=VOCABULARY) - expected).square() / expected).sum()
    # With 300 degrees of freedom, the mean is 300 and the deviation about 25.
    assert 200 < chi_square < 400


@pytest.mark.parametrize("top_k", [3, MAX_SMALL_TOP_K, MAX_SMALL_TOP_K + 1])
@pytest.mark.parametrize(("top_p", "kept"), [(1.0, 250), (0.1, 250), (0.02, 2)])
def test_tokens_that_tie_with_the_last_are_kept_and_count_towards_top_p(sample, top_k, top_p, kept):
    logits = torch.tensor([[-1.0] * (VOCABULARY - 250) + [0.0] * 248 + [1.0, 1.1]])
    sampling = Sampling(temperature=1.0, top_k=top_k, top_p=top_p)
    [token] = sample(logits, [sampling])
    assert sorted(token.top_ids) == list(range(VOCABULARY - kept, VOCABULARY))
    assert top_p < 1 or stock_logprobs(logits, sampling, None).isfinite().sum() == kept


@pytest.mark.parametrize(
    ("fields", "sorts"),
    [
        ({"top_k": MAX_SMALL_TOP_K}, False),
        ({"top_k": 20, "top_p": 0.95}, False),
        ({"top_k": MAX_SMALL_TOP_K + 1}, True),
        ({"top_p": 0.95}, True),
    ],
)
def test_a_small_top_k_does_not_sort_the_vocabulary(sample, fields, sorts):
    operators = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    with Recorder():
        sample(make_logits(0), [Sampling(temperature=1.0, **fields)], top=0)
    # The CPU sorts with numpy, and reverses the result.
    assert bool(operators & {"sort", "flip"}) == sorts


@pytest.mark.parametrize(
    ("vocab_size", "shape"),
    [(1, (2, 1)), (301, (2, 18)), (65536, (2, 256)), (65537, (3, 41)), (262144, (3, 64))],
)
def test_only_a_large_vocabulary_is_drawn_in_three_levels(vocab_size, shape):
    assert noise_shape(vocab_size) == shape


def draw(logits, shape, seeds, position=0):
    noise = torch.from_numpy(_gumbel_noise(seeds, [position] * len(seeds), shape[0] * shape[1]))
    return _draw(logits.log_softmax(-1).expand(len(seeds), -1), noise.unflatten(1, shape))


@pytest.mark.parametrize("shape", [(3, 7), (4, 5)])
def test_draws_of_more_levels_follow_the_distribution(shape):
    logits = make_logits(3) / 3
    drawn = draw(logits, shape, range(20_000))
    expected = logits[0].softmax(-1) * len(drawn)
    assert 200 < ((drawn.bincount(minlength=VOCABULARY) - expected).square() / expected).sum() < 400


def test_a_draw_from_a_large_vocabulary_reaches_just_its_allowed_tokens():
    allowed, logits = [0, 50, 51, 2600, 2601, 65536, 128255], torch.full((1, 128256), -torch.inf)
    logits[0, allowed] = 0
    assert draw(logits, noise_shape(128256), range(64)).unique().tolist() == allowed


@pytest.mark.parametrize("extreme", [5e-324, 1e-12, 1e12, 1e308])
@pytest.mark.parametrize("field", ["temperature", "repetition_penalty", "top_p", "typical_p"])
def test_extreme_settings_give_a_token_and_a_finite_score(sample, field, extreme):
    [token] = sample(make_logits(2), [Sampling(**{"temperature": 1e-12, field: extreme})])
    assert token.id in token.top_ids
    assert -20 < token.logprob <= 0
