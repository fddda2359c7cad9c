"""Recurrent layers: the operators against a plain loop, and the saved states against transformers."""

import random

import pytest
import torch

import families
from references import Reference
from small_models import greedy, open_engine, random_prompt, run, save_family, token_ids
from tgi_server.engine.step import NO_STATE, Chunk
from tgi_server.layers.recurrent.metadata import StateLayout
from tgi_server.layers.recurrent.operators import PooledRecurrence, ScanInputs
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.specs import StateSpec

HEADS, KEY_DIM, VALUE_DIM, CHANNELS, TAPS = 2, 8, 5, 3, 4
STATES = StateSpec(0, "convolution", (TAPS - 1, CHANNELS)), StateSpec(0, "scan", (HEADS, KEY_DIM, VALUE_DIM))


def random_tokens(count, is_delta_rule, decays=1):
    key = torch.nn.functional.normalize(torch.randn(count, HEADS, KEY_DIM), dim=-1)
    query, value = torch.randn(count, HEADS, KEY_DIM), torch.randn(count, HEADS, VALUE_DIM)
    gates = -torch.rand(count, HEADS, decays) / 9, torch.rand(count, HEADS, 1) if is_delta_rule else None
    return torch.randn(count, CHANNELS), ScanInputs(query, key, value, *gates)


def one_by_one(inputs):
    state, outputs = torch.zeros(HEADS, KEY_DIM, VALUE_DIM, dtype=torch.float64), []
    for index in range(len(inputs.key)):
        query, key, written, log_decay = (each[index].double() for each in inputs[:4])
        state = state * log_decay.exp()[..., None]
        if inputs.beta is not None:
            written = inputs.beta[index] * (written - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[..., None] * written[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query, state))
    return torch.stack(outputs).float()


def in_steps(requests, weight, steps):
    """Runs (bucket, {request: tokens}) steps, with NaN as padding. Returns each request's two outputs."""
    layout, done = StateLayout(STATES, len(requests)), [0] * len(requests)
    pools, outputs = [torch.zeros(len(requests) + 2, *each.shape) for each in STATES], [[] for _ in requests]
    for bucket, counts in steps:
        chunks, parts = [], []
        for number, count in counts.items():
            start, done[number] = done[number], done[number] + count
            fields = {"request_id": number, "slot": number, "start": start, "block_tables": ()}
            source = number if start else NO_STATE
            chunks.append(Chunk(**fields, token_ids=(0,) * count, state_source=source, state_target=number))
            channels, inputs = requests[number]
            parts.append([each[start : done[number]] for each in (channels, *inputs) if each is not None])
        padding = bucket.tokens - sum(counts.values())
        channels, *inputs = (
            torch.cat([*each, torch.full((padding, *each[0].shape[1:]), torch.nan)])
            for each in zip(*parts, strict=True)
        )
        arrays = layout.build(bucket, chunks)
        assert {name: len(each) for name, each in arrays.items()} == layout.sizes(bucket)
        recurrence = PooledRecurrence(pools, {name: torch.from_numpy(each) for name, each in arrays.items()})
        results = recurrence.convolve(channels, weight), recurrence.scan(ScanInputs(*[*inputs, None][:5]))
        split = (each.split([*counts.values(), padding]) for each in results)
        for number, *pair in zip(counts, *split, strict=False):
            outputs[number].append(pair)
    return [[torch.cat(each) for each in zip(*pairs, strict=True)] for pairs in outputs]


@pytest.mark.parametrize("is_delta_rule", [True, False])
@pytest.mark.parametrize(("seed", "decays"), list(enumerate([1, 1, 1, KEY_DIM, KEY_DIM])))
def test_any_packing_gives_the_results_of_a_plain_loop_and_a_nan_stays_in_its_request(
    seed, decays, is_delta_rule
):
    chance, steps = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(8):
        bucket = chance.choice([Bucket("decode", 6, 6), Bucket("prefill", 40, 1), Bucket("prefill", 300, 1)])
        numbers = chance.sample(range(5), chance.randint(1, 4))
        most = 1 if bucket.kind == "decode" else bucket.tokens // len(numbers)
        steps.append((bucket, {each: chance.choice([1, most, chance.randint(1, most)]) for each in numbers}))
    steps.append((Bucket("decode", 6, 6), dict.fromkeys(range(5), 1)))
    lengths = [sum(counts.get(number, 0) for _, counts in steps) for number in range(5)]
    requests, weight = (
        [random_tokens(each, is_delta_rule, decays) for each in lengths],
        torch.randn(CHANNELS, TAPS),
    )
    requests[0][0][0] = requests[0][1].key[0] = torch.nan
    for (channels, inputs), (convolved, scanned) in list(
        zip(requests, in_steps(requests, weight, steps), strict=True)
    )[1:]:
        wanted = torch.conv1d(channels.T, weight[:, None], padding=TAPS - 1, groups=CHANNELS).T
        torch.testing.assert_close(convolved, wanted[: len(channels)])
        torch.testing.assert_close(scanned, one_by_one(inputs), atol=1e-4, rtol=1e-4)


def test_the_delta_rule_is_stable_when_every_key_is_the_same():
    channels, inputs = random_tokens(256, is_delta_rule=True)
    inputs = inputs._replace(
        key=inputs.key[:1].expand(256, -1, -1), log_decay=inputs.log_decay * 0, beta=inputs.beta * 0 + 1
    )
    steps = [(Bucket("prefill", 256), {0: 256})]
    [[_, scanned]] = in_steps([(channels, inputs)], torch.ones(CHANNELS, TAPS), steps)
    torch.testing.assert_close(scanned, one_by_one(inputs), atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), families.BY_NAME["Qwen 3.5"])


def check(engine, stock, *requests):
    """Returns the prompt tokens that the prefix cache supplied."""
    before = engine.status().prefix_hit_tokens
    for request, outputs in zip(requests, run(engine, *requests), strict=True):
        answer = token_ids(outputs)
        wanted = stock.logprobs([*request.prompt_ids, *answer])[-len(answer) :]
        assert [output.token.logprob for output in outputs] == pytest.approx(wanted, abs=1e-3)
    assert engine.kv_cache.states.num_free == engine.kv_cache.states.size
    return engine.status().prefix_hit_tokens - before


def test_a_later_turn_and_a_shared_system_prompt_start_from_saved_states(folder):
    engine, stock, system = open_engine(folder, 2), Reference(folder), random_prompt(50, 0)
    first, second, third = (system + random_prompt(35, seed) for seed in (1, 2, 3))
    assert check(engine, stock, greedy(0, 0, 3, prompt_ids=first)) == 0
    assert check(engine, stock, greedy(1, 0, 3, prompt_ids=first + random_prompt(20, 4))) == 80
    # The second chat shows where the prompts part, and saves the state there for the third.
    assert check(engine, stock, greedy(2, 0, 3, prompt_ids=second)) == 0
    assert check(engine, stock, greedy(3, 0, 3, prompt_ids=third)) == 48


def test_few_states_serve_many_prompts_with_common_prefixes(folder):
    engine = open_engine(folder, 2, max_batch_size=3, max_batch_total_tokens=400)
    chance, stock, stems = random.Random(0), Reference(folder), [random_prompt(90, seed) for seed in range(3)]
    prompts = [
        chance.choice(stems)[: chance.choice([33, 64, 65, 90])] + random_prompt(chance.choice([0, 1, 33]), n)
        for n in range(24)
    ]
    requests = [greedy(n, 0, chance.randint(1, 5), prompt_ids=each) for n, each in enumerate(prompts)]
    assert check(engine, stock, *requests) > 0


def test_a_failed_step_and_a_cancelled_prompt_leave_no_state_behind(folder, monkeypatch):
    engine, stock = open_engine(folder, 2), Reference(folder)
    engine.add(greedy(0, 70))
    engine.step()
    engine.cancel(0)
    failures, collect = iter([False, False, True]), engine.executor.collect

    def fail_once(*arguments):
        results = collect(*arguments)
        if next(failures, False):
            raise RuntimeError("a failed step")
        return results

    monkeypatch.setattr(engine.executor, "collect", fail_once)
    while engine.has_work:
        engine.step()
    check(engine, stock, greedy(1, 70, 5), greedy(2, 40, 5))
    assert next(failures, None) is None
