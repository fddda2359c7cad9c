"""Requests survive engine crashes, and a poison request is quarantined."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tgi_server.frontend.routing.balance import Replica
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import Output, Request, Sampling, ScoredToken

LENGTH = 100


class Reader:
    def __init__(self):
        self.tokens, self.error = [], None

    def receive(self, output):
        self.tokens.append(output.token.id)

    def fail(self, error):
        self.error = error

    def generated_ids(self):
        return self.tokens


class CountingEngine:
    """Its answers count from 0. Like a real one, it still sends a step's token after a cancellation."""

    def __init__(self):
        self.running, self.leaving = {}, set()

    def submit(self, request):
        assert request.id not in self.running
        self.running[request.id] = (request, len(request.generated_ids))

    def cancel(self, request_id):
        self.leaving.add(request_id)

    def step(self):
        outputs = []
        for request, count in list(self.running.values()):
            reason = "length" if count + 1 == request.max_new_tokens else None
            outputs.append(Output(request_id=request.id, token=ScoredToken(count, 0), finish_reason=reason))
            self.running[request.id] = (request, count + 1)
            if reason or request.id in self.leaving:
                del self.running[request.id]
        return outputs


def make_request(number, seed=0):
    return Request(id=number, prompt_ids=(number,), max_new_tokens=LENGTH, sampling=Sampling(seed=seed))


def serve(dispatcher, is_fatal):
    """Steps engines until every request has ended, and returns the number of crashes."""
    crashes = steps = 0
    dispatcher.attach(replica := Replica(engine := CountingEngine()))
    while engine.running:
        if is_fatal(steps := steps + 1, engine.running.values()):
            crashes += 1
            assert crashes < 10
            dispatcher.detach(replica)
            dispatcher.attach(replica := Replica(engine := CountingEngine()))
        else:
            for output in engine.step():
                dispatcher.deliver(output)
    assert dispatcher.held == 0
    return crashes


def submit_six(dispatcher):
    readers = [Reader() for _ in range(6)]
    for number, reader in enumerate(readers):
        dispatcher.submit(make_request(number), reader)
    return readers


@given(st.sets(st.integers(1, 150), max_size=3))
def test_chance_crashes_lose_and_repeat_no_token(fatal_steps):
    readers = submit_six(dispatcher := Dispatcher())
    serve(dispatcher, lambda step, _: step in fatal_steps)
    assert [(reader.error, reader.tokens) for reader in readers] == [(None, list(range(LENGTH)))] * 6


@pytest.mark.parametrize(
    ("is_poisonous", "crashes"),
    [
        (lambda request, count: True, 4),
        (lambda request, count: count >= 30, 4),
        (lambda request, count: count > len(request.generated_ids), 4),
        (lambda request, count: count >= len(request.generated_ids) + 10, 5),
    ],
    ids=["in prefill", "at one token", "in any decode", "after a while"],
)
@pytest.mark.parametrize("poison", [0, 4])
def test_a_request_that_keeps_crashing_the_engine_fails_alone_and_is_not_tried_again(
    poison, is_poisonous, crashes
):
    def is_fatal(_, running):
        return any(
            request.prompt_ids == (poison,) and is_poisonous(request, count) for request, count in running
        )

    readers = submit_six(dispatcher := Dispatcher())
    assert serve(dispatcher, is_fatal) == crashes
    assert "keeps crashing" in str(readers.pop(poison).error)
    assert [(reader.error, reader.tokens) for reader in readers] == [(None, list(range(LENGTH)))] * 5
    with pytest.raises(GenerationError, match="keeps crashing"):
        dispatcher.submit(make_request(poison, seed=9), Reader())
    dispatcher.submit(make_request(5), Reader())


def test_a_client_that_leaves_while_it_runs_alone_holds_nobody_up():
    dispatcher, stays = Dispatcher(), Reader()
    leaves = dispatcher.submit(make_request(0), Reader())
    for _ in range(2):
        dispatcher.attach(replica := Replica(CountingEngine()))
        dispatcher.detach(replica)
    dispatcher.attach(replica := Replica(engine := CountingEngine()))
    dispatcher.submit(make_request(1), stays)
    assert (len(engine.running), dispatcher.held) == (1, 1)
    dispatcher.cancel(leaves)
    for output in engine.step():
        dispatcher.deliver(output)
    assert (stays.tokens, leaves.listener.tokens) == ([0], [])
