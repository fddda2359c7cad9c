"""`AsyncLLM` on a tiny model, whose engine runs in this process."""

import asyncio
import contextlib

import pytest

from references import Reference
from small_models import random_prompt, save_model
from tgi_server.config.config import Config
from tgi_server.entrypoints.engines import open_async_llm
from tgi_server.frontend.admission import Budget, RequestContext
from tgi_server.frontend.options import Options
from tgi_server.protocol.errors import DeadlineError, OverloadedError, ValidationError
from tgi_server.protocol.messages import Beams

PROMPTS = [random_prompt(5, 0), random_prompt(20, 1)]
ENDLESS = Options(max_new_tokens=100, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def run(folder):
    """Gives a function that runs `test(llm)` on the event loop of the module's one `AsyncLLM`."""
    sizes = {"max_total_tokens": 128, "max_batch_size": 8}
    config = Config.from_settings(model_id=folder, dtype="float32", execution="eager", warmup="off", **sizes)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        stack = contextlib.AsyncExitStack()
        llm = loop.run_until_complete(stack.enter_async_context(open_async_llm(config)))
        yield lambda test: loop.run_until_complete(asyncio.wait_for(test(llm), 120))
        loop.run_until_complete(stack.aclose())


async def stream_ids(generation):
    ids = {}
    async for choice, delta in generation:
        ids.setdefault(choice.index, []).append(delta.token.id)
    return [ids[index] for index in range(len(ids))]


def test_each_prompt_streams_its_choices_side_by_side(run, folder):
    options, stock = Options(max_new_tokens=6, n=2), Reference(folder)
    streamed = run(lambda llm: stream_ids(llm.generate(PROMPTS, options)))
    assert streamed == [stock.greedy(prompt, 6) for prompt in PROMPTS for _ in range(2)]


def test_the_beams_of_several_prompts_are_choices_whether_streamed_or_not(run, folder):
    options, stock = Options(max_new_tokens=6, n=2, beams=Beams(width=3)), Reference(folder)

    async def complete(llm):
        await (generation := llm.generate(PROMPTS, options)).complete()
        return [choice.generated_ids() for choice in generation.choices]

    whole = run(complete)
    assert len(whole) == 4
    assert whole[::2] == [stock.greedy(prompt, 6, num_beams=3) for prompt in PROMPTS]
    assert run(lambda llm: stream_ids(llm.generate(PROMPTS, options))) == whole


def test_best_of_keeps_the_likeliest_answers_of_each_prompt(run):
    async def test(llm):
        options = Options(max_new_tokens=4, ignore_eos=True, temperature=1.0, seed=1, n=2, best_of=3)
        await (generation := llm.generate(PROMPTS, options)).complete()
        assert [choice.index for choice in generation.choices] == [0, 1, 2, 3]
        assert generation.generated_tokens == 2 * 3 * 4
        for at, prompt in enumerate(PROMPTS):
            ranked = [*generation.choices[2 * at : 2 * at + 2], generation.discarded[at]]
            assert {choice.request.prompt_ids for choice in ranked} == {tuple(prompt)}
            scores = [choice.answer.mean_logprob for choice in ranked]
            assert scores == sorted(scores, reverse=True)

    run(test)


def test_leaving_a_stream_cancels_it_and_frees_its_slots(run):
    async def test(llm):
        slots = Budget(2, "requests")
        generation = llm.generate(PROMPTS, ENDLESS, context=RequestContext(slots=slots))
        async with contextlib.aclosing(aiter(generation)) as stream:
            await anext(stream)
            with pytest.raises(OverloadedError):
                await llm.generate(PROMPTS[:1], ENDLESS, context=RequestContext(slots=slots)).complete()
            assert slots.taken == 2
        assert slots.taken == 0
        assert llm.replicas.serving[0].requests == 0
        assert generation.generated_tokens < 200

    run(test)


@pytest.mark.parametrize(
    ("prompts", "timeout", "error"), [([PROMPTS[0], []], None, ValidationError), (PROMPTS, 0, DeadlineError)]
)
def test_a_request_that_fails_leaves_none_of_its_prompts_running(run, prompts, timeout, error):
    async def test(llm):
        context = RequestContext(timeout=timeout)
        with pytest.raises(error):
            await llm.generate(prompts, ENDLESS, context=context).complete()
        assert context.slots.taken == 0
        assert llm.replicas.serving[0].requests == 0

    run(test)
