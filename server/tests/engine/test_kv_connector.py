"""Disaggregated prefill on two fake engines. KV transfers are late, cut short or lost."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fake_executor import expected_answer, make_engine, requests
from tgi_server.frontend.routing.balance import Replica
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import Request


class Node:
    def __init__(self, role, **limits):
        self.engine, _ = make_engine(windows=(None, 20), data_parallel_size=2, prefill_replicas=1, **limits)
        self.connector = self.engine.connector
        self.connector.blocks_per_transfer = 2
        self.submit, self.cancel = self.engine.add, self.engine.cancel
        self.replica = Replica(self, role)


class Reader:
    def __init__(self):
        self.tokens, self.endings = [], []

    def receive(self, output):
        self.tokens += [output.token.id] if output.token else []
        self.endings += [output.finish_reason] if output.finish_reason else []

    def generated_ids(self):
        return self.tokens


def carry(consumer, load, producer, transfers):
    try:
        for first in range(load.blocks.first, load.blocks.end, 2)[:transfers]:
            consumer.write(load, producer.connector.read(load.blocks, first))
    except GenerationError:
        pass
    consumer.finish(load)


@settings(max_examples=200)
@given(
    depth=st.integers(1, 2),
    pool=st.integers(96, 300),
    speculate=st.sampled_from([0, 3]),
    actions=st.lists(
        requests()
        | st.sampled_from(
            ["step"] * 6 + ["carry", "carry", "cut short", "cancel", "kill producer", "kill consumer"]
        ),
        max_size=40,
    ),
)
def test_every_answer_is_right_and_both_pools_end_whole(depth, pool, speculate, actions):
    dispatcher, loads, jobs, nodes = Dispatcher(), [], [], {}

    def start(role):
        if role in nodes:
            dispatcher.detach(nodes[role].replica)
        nodes[role] = Node(role, depth=depth, max_batch_total_tokens=pool, speculate=speculate)
        dispatcher.attach(nodes[role].replica)

    def step():
        for node in nodes.values():
            for output in node.engine.step().outputs:
                dispatcher.deliver(output)
            while not node.connector.queued_loads.empty():
                loads.append((node.connector, node.connector.queued_loads.get()))

    start("prefill"), start("decode")
    kills = 0
    for action in actions:
        if isinstance(action, dict):
            jobs.append(dispatcher.submit(Request(id=0, **action | {"generated_ids": ()}), Reader()))
        elif action == "step":
            step()
        elif action == "cancel" and jobs:
            dispatcher.cancel(jobs.pop(0))
        elif action.startswith("kill") and (kills := kills + 1) < 4:
            start("prefill" if action == "kill producer" else "decode")
        elif loads:
            carry(*loads.pop(0), nodes["prefill"], 1 if action == "cut short" else None)
    for _ in range(3000):
        if not (loads or any(node.engine.has_work for node in nodes.values())):
            break
        step()
        while loads:
            carry(*loads.pop(), nodes["prefill"], None)

    for job in jobs:
        assert (job.listener.tokens, len(job.listener.endings)) == (expected_answer(job.request), 1)
    for node in nodes.values():
        assert (node.engine.status().kv_cache_usage, node.connector.waits_for_peer) == (0, False)
        assert (node.replica.requests, node.replica.prefill_tokens) == (0, 0)
    consumer = nodes["decode"].engine.status()
    assert (
        kills
        or consumer.preemptions
        or "cut short" in actions
        or not consumer.prefill_tokens + consumer.recomputed_blocks
    )
