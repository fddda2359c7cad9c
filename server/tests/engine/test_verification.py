"""Right and wrong draft tokens leave the tokens and their scores as plain decoding gives them."""

import functools
import random

import pytest
from msgspec.structs import replace

from families import BY_NAME
from small_models import open_engine, random_prompt, run, save_family, save_model, token_ids
from tgi_server.engine import structured_output
from tgi_server.frontend.options import Grammar
from tgi_server.frontend.structured_output.grammar import compile_grammar
from tgi_server.protocol.messages import Request, Sampling

# A strong bias leaves a few tokens to choose from, so that every penalty counts.
FEW = {"bias_ids": (64, 65, 66, 67), "biases": (30.0,) * 4}
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1.0, seed=7, top_k=20),
    Sampling(temperature=1.0, seed=8, watermark=True),
    Sampling(frequency_penalty=0.3, **FEW),
    Sampling(
        temperature=0.8, seed=9, repetition_penalty=1.1, presence_penalty=1, frequency_penalty=0.2, **FEW
    ),
]
PREFIX = random_prompt(50, 99)
REQUESTS = [
    Request(
        id=at,
        prompt_ids=PREFIX + random_prompt(3 + at, at),
        max_new_tokens=36,
        sampling=each,
        top_n_tokens=2,
        ignore_eos=True,
    )
    for at, each in enumerate(SAMPLINGS)
]
GUIDED = [
    replace(each, id=10 + each.id, grammar=compile_grammar(Grammar("regex", r"([a-f]{2}[0-9]){10}")))
    for each in (REQUESTS[0], REQUESTS[1], REQUESTS[4])
]


class MostlyRight:
    """Proposes the known answers, with a wrong token now and then."""

    is_catching_up = False

    def __init__(self, answers):
        self._answers, self._chance = answers, random.Random(0)

    def propose(self, drafts):
        for draft in drafts:
            for token_id in self._answers[draft.sequence.request.id][draft.sequence.num_generated :]:
                draft.add(token_id if self._chance.random() < 0.8 else self._chance.choice(FEW["bias_ids"]))

    def release(self, sequence):
        pass


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("model")
        if name == "window":
            return save_model(folder, "mistral", sliding_window=24)
        return save_family(folder, BY_NAME[name])

    return save


def plain_and_drafted(folder, requests, **settings):
    """Returns both runs' outputs, and the steps of the second."""
    engine, steps = open_engine(folder, 2, speculate=3, max_batch_total_tokens=1024, **settings), []
    engine.speculator.fixed_count = 0
    plain = run(engine, *requests)
    engine.speculator.fixed_count, submit = 3, engine.executor.submit
    engine.speculator.proposer = MostlyRight({each[0].request_id: token_ids(each) for each in plain})
    engine.executor.submit = lambda step: steps.append(step) or submit(step)
    return plain, run(engine, *requests), steps


@pytest.mark.parametrize("execution", [pytest.param("eager", marks=pytest.mark.release), "graphs"])
def test_the_cpus_kernel_gives_the_same_bits_with_penalties_and_grammars(folders, execution):
    plain, drafted, steps = plain_and_drafted(folders("window"), REQUESTS + GUIDED, execution=execution)
    for wanted, outputs in zip(plain, drafted, strict=True):
        assert [each.token for each in outputs] == [each.token for each in wanted]
        own = [chunk for step in steps for chunk in step.chunks if chunk.request_id == outputs[0].request_id]
        assert sum(not chunk.is_draft for chunk in own) < 0.7 * len(outputs)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("window", {}),
        ("Llama 3", {}),
        pytest.param("Llama 3", {"kv_cache_dtype": "int8"}, marks=pytest.mark.release),
        *(pytest.param(name, {}, marks=pytest.mark.release) for name in ("Bloom", "DeepSeek 3", "gpt-oss")),
    ],
)
def test_flat_attention_lists_each_context_once_and_gives_the_same_tokens(folders, family, settings):
    plain, drafted, steps = plain_and_drafted(
        folders(family), REQUESTS, disable_custom_kernels=True, **settings
    )
    for wanted, outputs in zip(plain, drafted, strict=True):
        assert token_ids(outputs) == token_ids(wanted)
        for one, other in zip(outputs, wanted, strict=True):
            tolerance = 0.05 if settings else 1e-3
            assert one.token.top_logprobs == pytest.approx(other.token.top_logprobs, abs=tolerance)
    verifying = [step for step in steps if any(chunk.is_draft for chunk in step.chunks)]
    assert verifying
    for step in verifying:
        contexts = {chunk.request_id: len(chunk.block_tables[0]) for chunk in step.chunks}
        assert step.bucket.drafts == 3
        assert step.unpadded.blocks <= sum(contexts.values())


def test_penalties_stay_right_if_a_grammar_turns_slow_among_accepted_drafts(folders, monkeypatch):
    advance = structured_output.GrammarMatcher.advance

    def slow_now_and_then(matcher, token_id):
        advance(matcher, token_id)
        matcher.polls_left = len(matcher._token_ids) % 5 == 0

    def poll(matcher):
        is_ready, matcher.polls_left = not getattr(matcher, "polls_left", False), False
        return is_ready

    monkeypatch.setattr(structured_output.GrammarMatcher, "advance", slow_now_and_then)
    monkeypatch.setattr(structured_output.GrammarMatcher, "poll", poll)
    engine = open_engine(folders("window"), speculate=3)
    engine.speculator.fixed_count = 0
    [plain] = run(engine, GUIDED[-1])
    engine.speculator.fixed_count, engine.speculator.proposer = 3, MostlyRight({14: token_ids(plain)})
    [drafted] = run(engine, GUIDED[-1])
    assert [each.token for each in drafted] == [each.token for each in plain]
    assert engine.status().accepted_draft_tokens
