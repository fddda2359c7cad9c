from tgi_server.frontend.routing.balance import Replica, choose
from tgi_server.protocol.messages import Request

SYSTEM = tuple(range(1000))


def make_request(prompt_ids, **fields):
    return Request(id=0, prompt_ids=prompt_ids, max_new_tokens=1, **fields)


def test_a_cached_prefix_outweighs_a_little_load_and_not_a_lot():
    first, second = replicas = [Replica(None, cache_tokens=4096) for _ in range(2)]
    assert choose(replicas, make_request(SYSTEM)) == (first, 1000)
    first.requests = 3
    assert choose(replicas, make_request((*SYSTEM, 7))) == (first, 1001 - 992)
    assert choose(replicas, make_request(SYSTEM[1:]))[0] is second
    assert choose(replicas, make_request(SYSTEM, cache_salt="other"))[0] is second
    first.requests = 4
    assert choose(replicas, make_request(SYSTEM))[0] is second


def test_what_a_cache_cannot_hold_is_forgotten_from_its_tail():
    replicas = [Replica(None, cache_tokens=1024), Replica(None)]
    choose(replicas, make_request(SYSTEM))
    choose(replicas, make_request((7,) * 513))
    assert choose(replicas, make_request(SYSTEM)) == (replicas[0], 1000 - 512)
