"""The engine over a stand-in for the accelerator, whose answers can be worked out without one."""

import zlib
from itertools import pairwise
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sample_facts import FLAT, IN_PLACE, LLAMA_7B, devices
from tgi_protocol.config import Config
from tgi_protocol.errors import GenerationError, ValidationError
from tgi_protocol.messages import Request, Sampling, ScoredToken
from tgi_server.engine.drafts import Matcher
from tgi_server.engine.engine import Engine
from tgi_server.engine.step import PENDING, ChunkResult, Step
from tgi_server.plan.planner import make_plan

EOS = 0


def next_token(context):
    """It depends on all of the context, yet repeats itself often enough for guesses to be right at times."""
    digest = zlib.crc32(bytes(context))
    return context[-3:][0] if digest // 40 % 3 else digest % 40


def stops_at_eos(request):
    return request.grammar is not None or not request.ignore_eos


class EchoGuide:
    """Its mask is the text so far, which the device checks against the cache."""

    def __init__(self, request):
        self.allowed = bytes(request.prompt_ids + request.generated_ids)
        self._fails = request.grammar == "fails"

    def advance(self, token_id):
        if self._fails:
            raise GenerationError("too complex")
        self.allowed += bytes([token_id])


def expected_answer(request):
    answer = list(request.generated_ids)
    while len(answer) < request.max_new_tokens:
        answer.append(next_token([*request.prompt_ids, *answer]))
        if answer[-1] == EOS and stops_at_eos(request):
            break
    return answer[len(request.generated_ids) :]


class PaperDevice:
    """Caches token ids, and runs a step as late as it may: a wrong or early-freed block changes an answer."""

    def __init__(self, plan):
        self.plan, self.cache, self.last_tokens = plan, {}, {}
        self.warm_shapes, self.steps, self.writers = set(), [], []
        self.fail_next = False

    def warm(self, shape):
        self.warm_shapes.add(shape)

    def compilations(self):
        return len(self.warm_shapes)

    def cpu_fallbacks(self):
        return 0

    def submit(self, step):
        size = self.plan.limits.block_size
        assert step.shape in self.warm_shapes
        assert step.padding_tokens >= 0
        ends = [chunk.end if step.shape.kind == "decode" else chunk.start for chunk in step.chunks]
        assert sum(-(-end // size) for end in ends) <= step.shape.blocks
        assert sum(chunk.sampling is not None for chunk in step.chunks) <= step.sample_rows
        written = {
            block: chunk.request_id
            for chunk in step.chunks
            for block in chunk.block_ids[chunk.start // size :]
        }
        for earlier in self.writers:
            assert all(earlier.get(block, owner) == owner for block, owner in written.items())
        self.writers.append(written)
        self.steps.append(step)
        return msgspec.msgpack.encode(step)

    def collect(self, ticket):
        self.writers.pop(0)
        if self.fail_next:
            self.fail_next = False
            raise MemoryError
        return [self._run(chunk) for chunk in msgspec.msgpack.decode(ticket, type=Step).chunks]

    def _run(self, chunk):
        size = self.plan.limits.block_size
        places = [(chunk.block_ids[position // size], position % size) for position in range(chunk.end)]
        for place, token in zip(places[chunk.start :], chunk.token_ids, strict=True):
            self.cache[place] = self.last_tokens[chunk.slot] if token == PENDING else token
        context = [self.cache[place] for place in places]
        scores = tuple(
            ScoredToken(token, next_token(context[: chunk.score_start + index]))
            for index, token in enumerate(chunk.score_ids)
        )
        assert not scores or chunk.start < chunk.score_start
        if chunk.sampling is None:
            return ChunkResult(prompt_scores=scores)
        assert chunk.allowed in (None, bytes(context))
        assert not chunk.sampling.watermark or chunk.token_ids[-1] == context[-1]
        self.last_tokens[chunk.slot] = next_token(context)
        return ChunkResult(token=ScoredToken(next_token(context), 0.0), prompt_scores=scores)


def make_engine(device=IN_PLACE, depth=1, **limits):
    config = Config(model_id="m", **{"block_size": 16, "max_total_tokens": 96} | limits)
    plan = make_plan(config, LLAMA_7B, device)
    paper = PaperDevice(plan)
    engine = Engine(config, plan, paper, frozenset([EOS]), depth, SimpleNamespace(guide=EchoGuide))
    while not engine.warmup.ready:
        engine.warmup.warm_next()
    return engine, paper


def drain(engine):
    outputs = []
    for _ in range(5000):
        if not engine.has_work:
            return outputs
        outputs += engine.step().outputs
    pytest.fail("the engine is stuck")


def request(request_id, length, new_tokens=8, first=1, **fields):
    prompt = (first, *range(1, length))
    return Request(id=request_id, prompt_ids=prompt, max_new_tokens=new_tokens, ignore_eos=True, **fields)


@st.composite
def requests(draw):
    """Many share a prefix, and some arrive half done."""
    shared = draw(st.integers(0, 64))
    prompt = [7] * shared + draw(st.lists(st.integers(1, 3), min_size=0 if shared else 1, max_size=20))
    new_tokens = draw(st.integers(0, 96 - len(prompt)))
    return {
        "prompt_ids": tuple(prompt),
        "max_new_tokens": new_tokens,
        "generated_ids": (5,) * draw(st.sampled_from([0, 0, 0, new_tokens // 2])),
        "score_prompt": draw(st.booleans()),
        "ignore_eos": draw(st.booleans()),
        "grammar": draw(st.sampled_from([None] * 5 + ["any"])),
        "sampling": Sampling(watermark=draw(st.integers(0, 5)) == 5),
    }


@settings(max_examples=300)
@given(
    device=devices,
    depth=st.integers(1, 3),
    pool=st.integers(96, 400),
    prefill=st.integers(1, 96),
    rows=st.integers(1, 9),
    prefix_caching=st.booleans(),
    speculate=st.sampled_from([0, 0, 1, 5]),
    actions=st.lists(
        requests() | requests() | st.integers(1, 30) | st.tuples(st.integers(0, 20)), max_size=30
    ),
)
def test_any_traffic_gets_right_answers_on_warm_shapes_and_leaves_the_pool_whole(
    device, depth, pool, prefill, rows, prefix_caching, speculate, actions
):
    limits = {"max_batch_total_tokens": pool, "max_batch_prefill_tokens": prefill, "max_batch_size": rows}
    engine, _ = make_engine(device, depth, prefix_caching=prefix_caching, speculate=speculate, **limits)
    sent, cancelled, outputs = [], set(), []
    for action in actions:
        if isinstance(action, dict):
            sent.append(Request(id=len(sent), **action))
            engine.add(sent[-1])
        elif isinstance(action, int):
            outputs += [output for _ in range(action) for output in engine.step().outputs]
            if not engine.warmup.done:
                engine.warmup.warm_next()
        elif sent:
            cancelled.add(action[0] % len(sent))
            engine.cancel(action[0] % len(sent))
    outputs += drain(engine)

    for each in sent:
        own = [output for output in outputs if output.request_id == each.id]
        assert not any(output.error for output in own)
        tokens, expected = [output.token.id for output in own if output.token], expected_answer(each)
        assert tokens == (expected[: len(tokens)] if each.id in cancelled else expected)
        if each.id not in cancelled:
            reason = "eos_token" if expected[-1:] == [EOS] and stops_at_eos(each) else "length"
            assert [output.finish_reason for output in own] == [None] * (len(own) - 1) + [reason]
            scored = range(1, len(each.prompt_ids)) if each.score_prompt and not each.generated_ids else []
            wanted = [ScoredToken(each.prompt_ids[at], next_token(each.prompt_ids[:at])) for at in scored]
            assert list(own[0].prompt_scores) == wanted
    blocks, status = engine.scheduler.pool, engine.status()
    assert blocks.free + blocks.cached == blocks.size
    assert (status.running, status.waiting, status.kv_cache_usage) == (0, 0, 0)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_youngest_is_preempted_when_blocks_run_out(depth):
    engine, _ = make_engine(depth=depth, max_batch_total_tokens=128)
    both = [request(0, 20, 70), request(1, 20, 70, first=2)]
    for each in both:
        engine.add(each)
    outputs = drain(engine)
    assert engine.status().preemptions == 1
    assert [output.request_id for output in outputs if output.finish_reason] == [0, 1]
    assert [output.token.id for output in outputs if output.request_id == 1] == expected_answer(both[1])


def test_a_prefix_is_reused_under_its_own_salt_only():
    engine, _ = make_engine()
    hits = []
    for number, salt in enumerate(["", "", "other", "other"]):
        engine.add(request(number, 48, cache_salt=salt))
        drain(engine)
        hits.append(engine.status().prefix_hit_tokens)
    # The last block is computed again, for the logits of its last token.
    assert hits == [0, 32, 32, 64]


def test_shared_blocks_can_outgrow_the_decode_list_and_nobody_starves():
    engine, paper = make_engine(FLAT, max_batch_total_tokens=256)
    engine.add(request(99, 65, 1))
    drain(engine)
    for number in range(5):
        engine.add(request(number, 66, 10))
    drain(engine)
    batches = [
        {chunk.request_id for chunk in step.chunks} for step in paper.steps if step.shape.kind == "decode"
    ]
    assert max(map(len, batches)) == 3
    turns = [[turn for turn, batch in enumerate(batches) if number in batch] for number in range(5)]
    assert {later - earlier for own in turns for earlier, later in pairwise(own)} == {1, 2}


def test_a_long_prompt_takes_turns_with_running_streams():
    engine, paper = make_engine(max_batch_prefill_tokens=16)
    engine.add(request(0, 4, 50))
    engine.step()
    engine.add(request(1, 64, first=2))
    drain(engine)
    assert [step.shape.kind for step in paper.steps[:9]] == ["prefill", "decode"] * 4 + ["prefill"]


def test_the_next_step_is_scheduled_on_placeholders():
    engine, paper = make_engine(depth=2)
    engine.add(request(0, 4, 3))
    drain(engine)
    assert [step.chunks[0].token_ids for step in paper.steps] == [(1, 1, 2, 3), (PENDING,), (PENDING,)]


@pytest.mark.parametrize("rows", [1, 4])
def test_right_guesses_save_steps_and_wrong_ones_change_nothing(rows):
    engine, paper = make_engine(speculate=3, max_batch_size=rows)
    engine.add(sent := request(0, 4, 90))
    assert [output.token.id for output in drain(engine)] == expected_answer(sent)
    status = engine.status()
    assert 0 < status.accepted_draft_tokens < status.draft_tokens
    assert len(paper.steps) == 90 - status.accepted_draft_tokens


@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([7, 7, 7], [7, 7, 7]),
        ([1, 2, 1, 2], [1, 2, 1]),
        ([9, 1, 2, 5, 1, 2, 6, 9, 1, 2], [5, 1, 2]),  # the longer match wins over the later
    ],
)
def test_a_guess_continues_the_last_match(text, guess):
    growing = Matcher()
    guesses = [growing.propose(text[:end], 3) for end in range(1, len(text) + 1)]
    assert guesses[-1] == Matcher().propose(text, 3) == guess


def test_a_guide_that_fails_takes_only_its_own_request():
    engine, _ = make_engine(depth=2)
    engine.add(request(0, 4, grammar="fails"))
    engine.add(request(1, 4))
    failure, *rest = drain(engine)
    assert (failure.request_id, failure.error) == (0, "too complex")
    assert [output.token.id for output in rest] == expected_answer(request(1, 4))


def test_a_failed_step_fails_its_own_requests_only():
    engine, paper = make_engine(max_batch_size=1)
    engine.add(request(0, 40))
    engine.add(request(1, 40))
    paper.fail_next = True
    failure, *rest = drain(engine)
    assert (failure.request_id, "MemoryError" in failure.error) == (0, True)
    assert [output.token.id for output in rest] == expected_answer(request(1, 40))


@pytest.mark.parametrize(
    "bad",
    [
        Request(id=0, prompt_ids=(), max_new_tokens=1),
        Request(id=0, prompt_ids=(32000,), max_new_tokens=1),
        Request(id=0, prompt_ids=(1,), max_new_tokens=96),
        Request(id=0, prompt_ids=(1,), max_new_tokens=1, generated_ids=(1,)),
        Request(id=0, prompt_ids=(1,), max_new_tokens=1, sampling=Sampling(bias_ids=(32000,), biases=(1,))),
    ],
)
def test_a_request_that_could_harm_others_is_refused(bad):
    engine, _ = make_engine()
    with pytest.raises(ValidationError):
        engine.add(bad)
    assert not engine.has_work
