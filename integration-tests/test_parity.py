"""Greedy float32 tokens against transformers', through real servers."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import GPT2, SMALL_LIMITS, SMOLLM, launch, launch_in_process, reference

MAX_ROWS = 7
# The pool holds three longest requests, so that a full batch runs out of blocks.
LIMITS = (*SMALL_LIMITS, "--max-batch-total-tokens", "770", "--max-batch-size", str(MAX_ROWS))
FLAT = "--disable-custom-kernels"


def setup(model_id, execution, *flags, marks=()):
    name = "-".join([model_id.partition("/")[2], execution, *(["flat"] if flags else [])])
    return pytest.param((model_id, ("--execution", execution, *flags)), id=name, marks=marks)


@pytest.fixture(
    scope="module",
    params=[
        setup(SMOLLM, "eager", marks=pytest.mark.release),
        setup(SMOLLM, "graphs"),
        setup(GPT2, "graphs", marks=pytest.mark.release),
        setup(SMOLLM, "compile", marks=pytest.mark.release),
        setup(GPT2, "eager", marks=pytest.mark.release),
        setup(GPT2, "compile", marks=pytest.mark.release),
        setup(GPT2, "eager", FLAT, marks=pytest.mark.release),
        setup(SMOLLM, "eager", FLAT, marks=pytest.mark.release),
        setup(SMOLLM, "compile", FLAT, marks=pytest.mark.release),
    ],
)
def server(request):
    model_id, flags = request.param
    # torch.compile keeps its state for as long as the process lives.
    start = launch if "compile" in flags else launch_in_process
    with start(model_id, *LIMITS, *flags, "--warmup", "full") as server:
        server.stock = reference(model_id)
        yield server
        assert server.metric("tgi_compilations_total", phase="serving") == 0


def prompt(server, length, skip):
    ids = server.stock.prompt_ids(length, skip)
    text = server.stock.tokenizer.decode(ids)
    assert server.stock.tokenizer.encode(text) == ids
    return text, ids


def check_together(server, *work):
    """Runs the requests at once, and checks them. Each is (prompt length, skip, new tokens)."""
    prompts = [prompt(server, length, skip) for length, skip, _ in work]

    def ask(index):
        return server.token_ids(prompts[index][0], max_new_tokens=work[index][2], ignore_eos=True)

    with ThreadPoolExecutor(len(work)) as pool:
        answers = list(pool.map(ask, range(len(work))))
    for (_, ids), (*_, new_tokens), answer in zip(prompts, work, answers, strict=True):
        assert len(answer) == new_tokens
        assert answer == server.stock.greedy_choices(ids, answer)


@pytest.mark.parity
def test_alone_it_equals_generate(server):
    text, ids = prompt(server, 11, 0)
    assert server.token_ids(text, max_new_tokens=24) == server.stock.greedy(ids, 24)


@pytest.mark.parity
def test_prompts_around_a_bucket_edge_in_one_batch(server):
    check_together(server, *[(length, length, 70) for length in (5, 31, 32, 33)])


def test_every_bucket_edge(server):
    edges = set(map(int, re.findall(r"prefill (\d+) x", server.log())))
    assert edges == {32, 64, 96}
    lengths = sorted({1, 2, 127, 128} | {edge + step for edge in edges for step in (-1, 0, 1)})
    for skip, length in enumerate(lengths, start=40):
        check_together(server, (length, skip, 3))
    # As the streams end one by one, the batch passes through every number of rows.
    check_together(server, *[(9 + row, 60 + row, 10 + 3 * row) for row in range(MAX_ROWS)])


def test_after_a_prefix_hit(server):
    check_together(server, (70, 75, 4))
    before = server.metric("tgi_prefix_cache_hit_tokens_total")
    check_together(server, (90, 75, 12), (65, 75, 12))
    assert server.metric("tgi_prefix_cache_hit_tokens_total") - before == 2 * 64


def test_after_preemption(server):
    before = server.metric("tgi_preemptions_total")
    check_together(server, *[(84, 80 + row, 60) for row in range(7)])
    assert server.metric("tgi_preemptions_total") > before
    assert server.metric("tgi_kv_cache_usage") == 0


def test_prompt_logprobs_even_when_the_prompt_is_cached_and_chunked(server):
    text, ids = prompt(server, 128, 20)
    for _ in range(2):
        first, *rest = server.generate(text, max_new_tokens=1, decoder_input_details=True)["prefill"]
        assert first["id"] == ids[0]
        assert first["logprob"] is None
        assert [token["id"] for token in rest] == ids[1:]
        assert [token["logprob"] for token in rest] == pytest.approx(server.stock.logprobs(ids), abs=1e-3)


TWO_HUNDRED = (1, 8), (3, 22), (7, 50), (20, 120)


def random_parameters(chance):
    choices = {
        "temperature": [0, 0.7, 1.3],
        "top_k": [1, 40],
        "top_p": [0.5, 0.95],
        "typical_p": [0.8],
        "repetition_penalty": [1.2],
        "frequency_penalty": [0.5],
        "presence_penalty": [-0.5],
        "top_n_tokens": [1, 5],
    }
    chosen = {name: chance.choice(values) for name, values in choices.items() if chance.random() < 0.35}
    return chosen | {"seed": chance.getrandbits(64)}


@pytest.mark.parametrize(
    ("name", "rounds"),
    [
        pytest.param("smollm", TWO_HUNDRED, marks=pytest.mark.release),
        pytest.param("gpt2", TWO_HUNDRED, marks=pytest.mark.release),
        pytest.param("gpt2", ((1, 4), (3, 8), (7, 14), (20, 24)), marks=pytest.mark.quick_form),
    ],
)
def test_mixed_requests_compile_nothing(request, name, rounds):
    server, chance = request.getfixturevalue(name), random.Random(0)
    stock = reference(server.http.get("/info").json()["model_id"])
    server.wait_until_warm()
    warmup = server.metric("tgi_compilations_total", phase="warmup")
    assert warmup > 0, server.log()

    def ask(job):
        text, parameters = job
        return server.generate(text, **parameters)["generated_tokens"]

    # The concurrency changes, so that every number of rows occurs.
    for concurrency, count in rounds:
        jobs = [
            (
                stock.tokenizer.decode(stock.prompt_ids(chance.randint(1, 120), chance.randrange(170))),
                random_parameters(chance)
                | {"max_new_tokens": chance.randint(1, 12), "decoder_input_details": chance.random() < 0.1},
            )
            for _ in range(count)
        ]
        with ThreadPoolExecutor(concurrency) as pool:
            assert min(pool.map(ask, jobs)) >= 1
    assert server.metric("tgi_compilations_total", phase="serving") == 0
    assert server.metric("tgi_compilations_total", phase="warmup") == warmup
    assert server.metric("tgi_padding_tokens_total") > 0


def test_without_warmup_the_counter_shows_compilations_while_serving():
    with launch_in_process(GPT2, *SMALL_LIMITS, "--warmup", "off") as server:
        server.generate("Monday, Tuesday,", max_new_tokens=3)
        assert server.metric("tgi_compilations_total", phase="serving") > 0
        assert server.metric("tgi_compilations_total", phase="warmup") == 0


def staggered(server, jobs):
    def ask(index):
        time.sleep(0.1 * index)
        text, parameters = jobs[index]
        return server.token_ids(text, ignore_eos=True, **parameters)

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(ask, range(len(jobs))))


def test_a_seed_gives_the_same_tokens_alone_and_while_others_come_and_go(smollm):
    job = ("Monday, Tuesday, Wednesday,", {"do_sample": True, "seed": 7, "max_new_tokens": 40})
    others = [
        ("Once upon", {"do_sample": True, "seed": seed, "max_new_tokens": 5 * seed}) for seed in (1, 2, 3)
    ]
    [alone], [again] = staggered(smollm, [job]), staggered(smollm, [job])
    assert alone == again == staggered(smollm, [job, *others])[0]
    assert staggered(smollm, [(job[0], job[1] | {"seed": 8})]) != [alone]


@pytest.mark.release
def test_streams_that_join_one_by_one_equal_their_solo_runs(smollm):
    stock, chance = reference(SMOLLM), random.Random(1)
    jobs = [
        (
            stock.tokenizer.decode(stock.prompt_ids(length, length)),
            random_parameters(chance) | {"do_sample": True, "max_new_tokens": 30 - index},
        )
        for index, length in enumerate((3, 30, 45, 17, 70))
    ]
    assert staggered(smollm, jobs) == [staggered(smollm, [job])[0] for job in jobs]
