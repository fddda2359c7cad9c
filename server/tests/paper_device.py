"""A stand-in for the accelerator, whose answers can be worked out without one."""

import contextlib
import zlib
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from sample_facts import IN_PLACE, LLAMA_7B
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.engine.core import EngineCore
from tgi_server.engine.step import PENDING, ChunkResult, Step
from tgi_server.planner.planner import make_plan
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import Request, Sampling, ScoredToken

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
        self._coming, self._polls_left = [], 0

    def advance(self, token_id):
        if self._fails:
            raise GenerationError("too complex")
        self._coming.append(token_id)
        self._polls_left = token_id % 3  # some masks come late

    def poll(self):
        self._polls_left -= 1
        if self._polls_left < 0:
            self.allowed += bytes(self._coming)
            self._coming.clear()
        return not self._coming


def expected_answer(request):
    answer = list(request.generated_ids)
    while len(answer) < request.max_new_tokens:
        answer.append(next_token([*request.prompt_ids, *answer]))
        if answer[-1] == EOS and stops_at_eos(request):
            break
    return answer[len(request.generated_ids) :]


class BrokenRule(BaseException):
    """Not an Exception, which the engine would recover from."""


@contextlib.contextmanager
def rules():
    try:
        yield
    except (AssertionError, LookupError) as error:
        raise BrokenRule from error


class PlanningDevice:
    """Caches token ids, and runs a step as late as it may: a wrong or early-freed block changes an answer."""

    piece, layout = 2, "paper"

    def __init__(self, plan):
        self.plan, self.cache, self.last_tokens = plan, {}, {}
        self.warm_shapes, self.steps, self.writers = set(), [], []
        self.fault = lambda step: None  # may raise
        self._doomed = 0  # steps that build on one that failed, and so give nonsense

    def warm(self, shape):
        self.fault(Step(bucket=shape, chunks=(), sample_rows=0))
        self.warm_shapes.add(shape)

    def compilations(self):
        return len(self.warm_shapes)

    def read(self, blocks):
        return [bytes(self.cache.get((block, place), 0) for block in blocks for place in range(16))]

    def write(self, blocks, parts):
        places = ((block, place) for block in blocks for place in range(16))
        self.cache.update(zip(places, parts[0], strict=True))

    def cpu_fallbacks(self):
        return 0

    @rules()
    def submit(self, step):
        size = self.plan.limits.block_size
        assert step.bucket in self.warm_shapes
        assert step.padding_tokens >= 0
        assert self.plan.mesh.pipeline == 1 or all(PENDING not in chunk.token_ids for chunk in step.chunks)
        ends = [chunk.end if step.bucket.kind == "decode" else chunk.start for chunk in step.chunks]
        assert sum(-(-end // size) for end in ends) <= step.bucket.blocks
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
        step = msgspec.msgpack.decode(ticket, type=Step)
        if self._doomed:
            self._doomed -= 1
            return [ChunkResult(token=ScoredToken(99, 0.0))] * len(step.chunks)
        self._doomed = len(self.writers)
        self.fault(step)
        self._doomed = 0
        return [self._run(chunk) for chunk in step.chunks]

    @rules()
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
    config = Config.from_settings(model_id="m", **{"block_size": 16, "max_total_tokens": 96} | limits)
    plan = replace(make_plan(config, LLAMA_7B, device), mesh=ParallelLayout.of(config))
    paper = PlanningDevice(plan)
    engine = EngineCore(config, plan, paper, frozenset([EOS]), depth, SimpleNamespace(guide=EchoGuide))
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
