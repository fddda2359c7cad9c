"""Two paper engines with roles, under the router's dispatcher. Hand-overs are late, cut short or lost."""

from hypothesis import given, settings
from hypothesis import strategies as st

from paper_device import expected_answer, make_engine, requests
from tgi_server.engine.kv_cache.connector import Handover
from tgi_server.frontend.routing.balance import Replica
from tgi_server.frontend.routing.dispatch import Dispatcher
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import Request


class Node:
    def __init__(self, role, imports, **limits):
        self.engine, paper = make_engine(**limits)
        self.handover = Handover(self.engine.scheduler, paper)
        self.handover.fetch = imports.append
        self.engine.plugins.append(self.handover)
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


def carry(arriving, giver, pieces):
    wanted = arriving.wanted
    try:
        for first in range(wanted.first_block, wanted.end_block, 2)[:pieces]:
            arriving.write(giver.handover.read(wanted, first))
    except GenerationError:
        pass
    arriving.finish()


@settings(max_examples=200)
@given(
    depth=st.integers(1, 2),
    pool=st.integers(96, 300),
    speculate=st.sampled_from([0, 3]),
    actions=st.lists(
        requests()
        | st.sampled_from(
            ["step"] * 6 + ["carry", "carry", "cut short", "cancel", "kill reader", "kill writer"]
        ),
        max_size=40,
    ),
)
def test_every_answer_is_right_and_both_pools_end_whole(depth, pool, speculate, actions):
    dispatcher, imports, jobs, nodes = Dispatcher(), [], [], {}

    def start(role):
        if role in nodes:
            dispatcher.detach(nodes[role].replica)
        nodes[role] = Node(role, imports, depth=depth, max_batch_total_tokens=pool, speculate=speculate)
        dispatcher.attach(nodes[role].replica)

    def step():
        for node in nodes.values():
            for output in node.engine.step().outputs:
                dispatcher.deliver(output)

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
            start("prefill" if action == "kill reader" else "decode")
        elif imports:
            carry(imports.pop(0), nodes["prefill"], 1 if action == "cut short" else None)
    for _ in range(3000):
        if not (imports or any(node.engine.has_work for node in nodes.values())):
            break
        step()
        while imports:
            carry(imports.pop(), nodes["prefill"], None)

    for job in jobs:
        assert (job.listener.tokens, len(job.listener.endings)) == (expected_answer(job.request), 1)
    for node in nodes.values():
        assert (node.engine.status().kv_cache_usage, node.handover.waits_for_others()) == (0, False)
        assert (node.replica.requests, node.replica.unread_tokens) == (0, 0)
    writer = nodes["decode"].engine.status()
    assert (
        kills
        or writer.preemptions
        or "cut short" in actions
        or not writer.prefill_tokens + writer.recomputed_blocks
    )
