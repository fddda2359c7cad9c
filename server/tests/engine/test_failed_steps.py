"""Steps that raise: for lack of memory, because of one request, or because the device has broken."""

import pytest

from fake_executor import drain, expected_answer, make_engine, request
from tgi_server.protocol.errors import StartupError

CROWD = [request(number, 10 + 7 * number, 30, first=number + 1, score_prompt=True) for number in range(8)]
depths = pytest.mark.parametrize("depth", [1, 2, 3])


def serve(engine, requests):
    for each in requests:
        engine.add(each)
    outputs = drain(engine)
    assert all(pool.num_free == pool.size for pool in engine.kv_cache.pools)
    return {each.id: [output for output in outputs if output.request_id == each.id] for each in requests}


def is_right(outputs, sent):
    scored = tuple(score.id for score in outputs[0].prompt_scores)
    return [o.token and o.token.id for o in outputs] == expected_answer(sent) and scored == sent.prompt_ids[
        1:
    ]


@depths
@pytest.mark.parametrize("speculate", [0, 3])
def test_out_of_memory_preempts_and_goes_on(depth, speculate):
    def lack_memory(step):
        if len({chunk.request_id for chunk in step.chunks}) > 3 or step.bucket.tokens > 32:
            failures.append(step)
            raise MemoryError

    (engine, executor), failures = make_engine(depth=depth, speculate=speculate), []
    while not engine.warmup.done:
        engine.warmup.warm_next()
    executor.fault = lack_memory
    answers = serve(engine, CROWD)
    assert all(is_right(answers[each.id], each) for each in CROWD)
    assert engine.status().preemptions > 0
    assert 0 < len(failures) < 10


def test_steps_grow_back_once_memory_is_free_again():
    def fail_once(step):
        executor.fault = lambda step: None
        raise MemoryError

    engine, executor = make_engine()
    executor.fault = fail_once
    for _ in range(2):
        executor.steps.clear()
        serve(engine, CROWD)
    assert max(len(step.chunks) for step in executor.steps) == len(CROWD)


@depths
@pytest.mark.parametrize("position", [0, 20, 45], ids=["first token", "in the prompt", "in the answer"])
def test_a_request_that_breaks_steps_fails_alone(depth, position):
    def break_on_it(step):
        if any(chunk.request_id == 3 and chunk.end > position for chunk in step.chunks):
            raise IndexError

    engine, executor = make_engine(depth=depth)
    executor.fault = break_on_it
    answers = serve(engine, CROWD)
    assert "IndexError" in answers[3][-1].error
    assert [each.id for each in CROWD if not is_right(answers[each.id], each)] == [3]


def test_a_broken_device_ends_the_engine_and_blames_no_request():
    engine, executor = make_engine(depth=2)
    executor.fault, outputs = lambda step: 1 / 0, []
    for each in CROWD:
        engine.add(each)
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        for _ in range(50):
            outputs += engine.step().outputs
    assert outputs == []


def test_out_of_memory_in_warmup_names_the_flags():
    def lack_memory(step):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.")

    engine, executor = make_engine()
    executor.fault = lack_memory
    with pytest.raises(StartupError, match="lower --cuda-memory-fraction"):
        engine.warmup.warm_next()
