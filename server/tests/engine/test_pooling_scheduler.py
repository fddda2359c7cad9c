"""Pooling requests share steps, take turns by tenant, and leave the generator its time."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from small_models import greedy, run, save_model, token_ids
from small_pooling_models import LONGEST, embed_request, open_pooling_engine, save_embedder, save_reranker
from tgi_server.engine import pooling
from tgi_server.engine.step import PoolingResult
from tgi_server.protocol.errors import ValidationError

GENERATOR = {"execution": "eager", "warmup": "off", "max_total_tokens": 128, "max_batch_total_tokens": 512}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def engine(embedder):
    return open_pooling_engine(embedder)


def recorded_steps(engine, monkeypatch):
    steps, executor = [], engine.pooling._executor
    pool = executor.pool
    monkeypatch.setattr(executor, "pool", lambda step: steps.append(step) or pool(step))
    return steps


@pytest.mark.parametrize("seed", range(3))
def test_each_input_runs_once_in_a_planned_bucket(engine, monkeypatch, seed):
    steps, lengths = (
        recorded_steps(engine, monkeypatch),
        random.Random(seed).choices(range(1, LONGEST + 1), k=200),
    )
    outputs = run(engine, *(embed_request(*each) for each in enumerate(lengths)))
    assert [[bool(output.pooled) for output in each] for each in outputs] == [[True]] * len(lengths)
    assert {(step.rows, step.length) for step in steps} <= set(engine.plan.pooling[0].buckets)
    assert sum(len(step.inputs) for step in steps) == len(lengths) > 5 * len(steps)
    assert engine.status().padding_tokens == sum(step.rows * step.length for step in steps) - sum(lengths)
    assert engine.request_ids() == []


def test_a_tenant_does_not_wait_behind_anothers_flood(engine):
    for number in range(500):
        engine.add(embed_request(number, 90, tenant="flood"))
    engine.step()
    engine.add(embed_request(500, 5, tenant="other"))
    assert 500 in [output.request_id for _ in range(2) for output in engine.step().outputs]
    assert engine.status().waiting > 400


def test_a_cancelled_input_does_not_run(engine):
    engine.add(embed_request(9, 5))
    engine.cancel(9)
    assert not engine.has_work
    assert run(engine, embed_request(0, 5))[0][0].pooled


@pytest.mark.parametrize("prompt_ids", [(), (3,) * (LONGEST + 1), (-1,), (10**6,)])
def test_an_input_that_would_harm_its_step_is_refused(engine, prompt_ids):
    with pytest.raises(ValidationError, match=f"1 to {LONGEST} token ids"):
        engine.add(replace(embed_request(0, 1), prompt_ids=prompt_ids))


def test_a_request_for_text_is_refused(engine):
    with pytest.raises(ValidationError, match="generates no text"):
        engine.add(greedy(0, 3))


def test_an_input_on_which_the_model_fails_fails_alone(engine):
    wrong = embed_request(1, 5)
    wrong = replace(wrong, pooling=replace(wrong.pooling, type_ids=b"\x07"))
    [first], [failed], [last] = run(engine, embed_request(0, 5), wrong, embed_request(2, 5))
    assert (first.error, last.error) == (None, None)
    assert "the model failed" in failed.error


def test_a_result_that_is_not_finite_is_an_error(engine):
    model = engine.pooling._executor.worker.pooling_runners["embed"]._model
    model.embeddings.word_embeddings.weight[3] = np.inf
    [failed], [other] = run(engine, embed_request(0, 2), embed_request(5, 2))
    assert "not finite" in failed.error
    assert other.pooled


def test_side_models_change_nothing_in_the_generators_answer(embedder, tmp_path):
    generator, reranker = save_model(tmp_path / "generator"), save_reranker(tmp_path / "reranker")
    [alone] = run(open_pooling_engine(generator, **GENERATOR), greedy(0, 9))
    engine = open_pooling_engine(generator, embedding_model=embedder, reranker_model=reranker, **GENERATOR)
    answer, *embeddings = run(engine, greedy(0, 9), *(embed_request(number, 20) for number in range(1, 99)))
    assert token_ids(answer) == token_ids(alone)
    assert all(output.pooled for [output] in embeddings)
    assert list(engine.info.pooling) == ["embed", "rerank"]


def test_under_a_flood_of_inputs_a_stream_pauses_briefly_and_keeps_half_the_time(
    embedder, tmp_path, monkeypatch
):
    """The clock is simulated: a token of an input takes 0.5 ms, and a step of the generator 10 ms."""
    engine = open_pooling_engine(save_model(tmp_path), embedding_model=embedder, **GENERATOR)
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(pooling, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def pool(step):
        clock.now += (seconds := step.rows * step.length * 0.0005)
        return PoolingResult([b"0000"] * len(step.inputs), seconds)

    monkeypatch.setattr(engine.pooling._executor, "pool", pool)
    for request in greedy(0, 9, 100), *(embed_request(number, 16) for number in range(1, 2000)):
        engine.add(request)
    token_times = []
    while len(token_times) < 100:
        if any(output.token for output in engine.step().outputs):
            clock.now += 0.01
            token_times.append(clock.now)
    assert np.diff(token_times).max() <= 0.061
    assert 1.7 < token_times[-1] - token_times[0] < 2.05
    assert len(engine.step().outputs + engine.step().outputs) > 50  # the steps are full once the stream ends
