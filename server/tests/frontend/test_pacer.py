import asyncio

from tgi_server.frontend.routing.engine_client import Pacer
from tgi_server.protocol.messages import Output, ScoredToken


def step(number, streams):
    return [Output(request_id=stream, token=ScoredToken(number, 0)) for stream in range(streams)]


def test_a_few_streams_wait_for_nothing():
    delivered = []
    Pacer(delivered.append).add(step(0, 16))
    assert delivered == step(0, 16)


def test_a_crowd_gets_every_token_in_order_and_several_at_once():
    async def deliver():
        delivered = asyncio.Queue()
        pacer = Pacer(delivered.put_nowait)
        for number in range(3):
            pacer.add(step(number, 200))
        return [await asyncio.wait_for(delivered.get(), 60) for _ in range(600)]

    pairs = [(output.request_id, output.token.id) for output in asyncio.run(deliver())]
    assert sorted(pairs, key=lambda pair: pair[0]) == [(stream, n) for stream in range(200) for n in range(3)]
    assert pairs[pairs.index((199, 0)) :][:3] == [(199, 0), (199, 1), (199, 2)]
