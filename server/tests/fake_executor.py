"""An executor that stands in for the accelerator, and whose answers can be worked out without one."""

import contextlib
import copy
import functools
import zlib
from collections import Counter
from itertools import product
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from byte_tokenizer import byte_tokenizer_json
from sample_facts import IN_PLACE, LLAMA_7B
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.engine.core import EngineCore
from tgi_server.engine.step import PLACEHOLDER, ChunkResult, Step, join_drafts
from tgi_server.planner.attention_shapes import block_list
from tgi_server.planner.planner import make_plan
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import EngineInfo, Request, Sampling, ScoredToken, TokenizerFiles
from tgi_server.protocol.model_identity import ModelIdentity

EOS = 0


def next_token(context):
    """Returns a token that depends on the whole context, yet repeats often enough for drafts to be right."""
    digest = zlib.crc32(bytes(context))
    return context[-3:][0] if digest // 40 % 3 else digest % 40


def stops_at_eos(request):
    return request.grammar is not None or not request.ignore_eos


class EchoMatcher:
    """A grammar matcher whose mask is the text so far, which the executor checks against the cache."""

    def __init__(self, request):
        self.mask = bytes(request.prompt_ids + request.generated_ids)
        self.is_slow = False
        self._fails = request.grammar == "fails"
        self._may_be_slow = request.grammar != "quick"
        self._late_ids, self._polls_left = [], 0

    def advance(self, token_id):
        if self._fails:
            raise GenerationError("too complex")
        self._late_ids.append(token_id)
        self._polls_left = token_id % 3 if self.is_slow else 0  # some slow masks come late
        self.is_slow = self._may_be_slow and token_id % 2 == 0

    def fork(self):
        return copy.deepcopy(self)

    def try_advance(self, token_id):
        self.mask += bytes([token_id])
        return token_id % 7 > 0

    def poll(self):
        self._polls_left -= 1
        if self._polls_left < 0:
            self.mask += bytes(self._late_ids)
            self._late_ids.clear()
        return not self._late_ids


def expected_answer(request):
    answer = list(request.generated_ids)
    while len(answer) < request.max_new_tokens:
        answer.append(next_token([*request.prompt_ids, *answer]))
        if answer[-1] == EOS and stops_at_eos(request):
            break
    return answer[len(request.generated_ids) :]


class BrokenRule(BaseException):
    """The engine broke a rule of the executor. It is no Exception, which the engine would recover from."""


@contextlib.contextmanager
def rules():
    try:
        yield
    except (AssertionError, LookupError) as error:
        raise BrokenRule from error


class FakeExecutor:
    """Caches token ids, and runs a step as late as it may: a wrong or early-freed block changes an answer."""

    encoder_budget = None

    def __init__(self, plan, steps_in_flight=1):
        self.plan, self.steps_in_flight = plan, steps_in_flight
        self.cache, self.last_tokens = {}, {}  # the cache is by (layer group, block, offset)
        self.warm_buckets, self.steps, self.writers = set(), [], []
        self.fault = lambda step: None  # may raise
        self.seconds = lambda step: 0.01 + 0.001 * len(step.chunks)
        self.fails_copies = lambda copies: False
        self._host, self._copies = {}, []  # the copies are listed with the number of steps before them
        self._doomed = 0  # steps that build on one that failed, and so give nonsense
        self._unsampled = None

    def warm_up(self, bucket):
        self.fault(Step(bucket=bucket, chunks=(), sample_rows=0))
        self.warm_buckets.add(bucket)

    def compilations(self):
        return len(self.warm_buckets)

    def cpu_fallbacks(self):
        return 0

    def model_identity(self):
        return ModelIdentity(**dict.fromkeys(("weights", "config", "tokenizer", "dtype"), "fake"))

    def read_blocks(self, blocks):
        return [bytes(self.cache.get(place, 0) for place in self._places(blocks))]

    def write_blocks(self, blocks, parts):
        self.cache.update(zip(self._places(blocks), parts[0], strict=True))

    def copy_blocks(self, copies):
        if self.fails_copies(copies):
            raise MemoryError
        self._copies.append((len(self.steps), copies))

    def _run_copies(self):
        """Runs the copies that were given before the oldest step in flight."""
        while self._copies and self._copies[0][0] <= len(self.steps) - len(self.writers):
            _, copies = self._copies.pop(0)
            for group, pairs in enumerate(copies.blocks):
                for (block, host_block), at in product(pairs, range(self.plan.limits.block_size)):
                    if copies.to_host:
                        self._host[group, host_block, at] = self.cache[group, block, at]
                    else:
                        self.cache[group, block, at] = self._host[group, host_block, at]

    def _places(self, blocks):
        offsets = range(self.plan.limits.block_size)
        return [(group, block, at) for group, table in enumerate(blocks) for block in table for at in offsets]

    @rules()
    def submit(self, step):
        size = self.plan.limits.block_size
        assert self._unsampled is None
        assert step.bucket in self.warm_buckets
        assert step.padding_tokens >= 0
        assert self.plan.parallel.pipeline == 1 or all(
            PLACEHOLDER not in chunk.token_ids for chunk in step.chunks
        )
        joined = join_drafts(step.chunks)
        if step.bucket.kind == "decode" and not self.plan.device.attends_in_place:
            assert all(len(chunk.token_ids) <= 1 + step.bucket.drafts for chunk in joined)
        ends = [chunk.end if step.bucket.kind == "decode" else chunk.start for chunk in joined]
        is_flat_decode = step.bucket.kind == "decode" and self.plan.limits.compaction_blocks
        assert is_flat_decode or sum(-(-end // size) for end in ends) <= step.bucket.blocks
        assert step.bucket.blocks or len(step.chunks) == 1
        for index, group in enumerate(
            () if self.plan.device.attends_in_place else self.plan.model.cache_groups
        ):
            listed = [
                block
                for chunk, end in zip(joined, ends, strict=True)
                for block in chunk.block_tables[index][
                    self._first_visible(chunk, group) // size : -(-end // size)
                ]
            ]
            sliced, gathered, shared = block_list(step.bucket, group, self.plan.limits)
            read_once = dict(Counter(listed).most_common(shared))
            listed = [block for block in listed if block not in read_once]
            assert len(listed) - min(len(set(listed)), sliced) <= gathered
        assert sum(chunk.sampling is not None for chunk in step.chunks) <= step.sample_rows
        written = {
            (group, block): chunk.request_id
            for chunk in step.chunks
            for group, table in enumerate(chunk.block_tables)
            for block in table[chunk.start // size :]
        }
        for earlier in self.writers:
            assert all(earlier.get(block, owner) == owner for block, owner in written.items())
        self.writers.append(written)
        self.steps.append(step)
        # The forward pass runs on the first, and the sampling on the second.
        handle = [msgspec.msgpack.encode(step)] * 2
        self._unsampled = handle if step.defers_sampling else None
        return handle

    def sample(self, step):
        self._unsampled[1], self._unsampled = msgspec.msgpack.encode(step), None

    def collect(self, handle):
        with rules():
            self._run_copies()
        self.writers.pop(0)
        step, sampled = (msgspec.msgpack.decode(each, type=Step) for each in handle)
        if self._doomed:
            self._doomed, self._unsampled = self._doomed - 1, None
            return [ChunkResult(token=ScoredToken(99, 0.0))] * len(step.chunks)
        self._doomed = len(self.writers)
        self.fault(step)
        self._doomed = 0
        with rules():
            assert not sampled.defers_sampling
            return list(map(self._run, step.chunks, sampled.chunks))

    def _first_visible(self, chunk, group):
        if group.is_chunked:
            return chunk.start // group.window * group.window
        return max(chunk.start - group.window + 1, 0) if group.window else 0

    def _run(self, chunk, sampled):
        size, contexts = self.plan.limits.block_size, []
        for group, table in enumerate(chunk.block_tables):
            first = self._first_visible(chunk, self.plan.model.cache_groups[group])
            places = [
                (group, table[position // size], position % size) for position in range(first, chunk.end)
            ]
            for place, token in zip(places[chunk.start - first :], chunk.token_ids, strict=True):
                self.cache[place] = self.last_tokens[chunk.slot] if token == PLACEHOLDER else token
            contexts.append([self.cache[place] for place in places])
        context = contexts[0]  # the first group has no window
        assert all(each == context[-len(each) :] for each in contexts)
        scores = tuple(
            self.score_token(context[: chunk.score_start + index], token, chunk)
            for index, token in enumerate(chunk.score_ids)
        )
        assert not scores or chunk.start < chunk.score_start
        if chunk.sampling is None:
            return ChunkResult(prompt_scores=scores)
        assert not sampled.sampling.watermark or sampled.token_ids[-1] == context[-1]
        token = self.sample_token(context, sampled)
        self.last_tokens[chunk.slot] = token.id
        return ChunkResult(token=token, prompt_scores=scores)

    def score_token(self, context, token_id, chunk):
        """Scores a token of the prompt. The score is no probability, but shows which context it saw."""
        return ScoredToken(token_id, next_token(context))

    def sample_token(self, context, chunk):
        assert chunk.token_mask in (None, bytes(context))
        token_id = next_token(context)
        top_ids = tuple((token_id + rank) % 40 for rank in range(chunk.top_n_tokens))
        spread = zlib.crc32(bytes(context)) / 2**32  # so that no two beams tie
        top_logprobs = tuple(-spread * (1 + rank) for rank in range(chunk.top_n_tokens))
        return ScoredToken(token_id, 0.0, top_ids, top_logprobs)


def fake_info(config, plan):
    """Describes a model whose tokens are bytes."""
    limits = {name: getattr(plan.limits, name) for name in EngineInfo.__struct_fields__ if "max_" in name}
    files = TokenizerFiles(tokenizer_json=_byte_tokenizer(), eos_ids=(EOS,))
    names = dict.fromkeys(("dtype", "device", "execution"), "fake")
    return EngineInfo(model_id=config.model.model_id, vocab_size=256, tokenizer=files, **names, **limits)


_byte_tokenizer = functools.cache(byte_tokenizer_json)


def make_engine(device=IN_PLACE, depth=1, windows=(None,), is_chunked=False, draft=None, **settings):
    """Returns a ready engine, and its executor. The model has a layer group for each window."""
    config = Config.from_settings(model_id="m", **{"block_size": 16, "max_total_tokens": 96} | settings)
    groups = tuple(
        replace(LLAMA_7B.cache_groups[0], window=window, is_chunked=is_chunked and bool(window))
        for window in windows
    )
    plan = make_plan(config, replace(LLAMA_7B, cache_groups=groups, draft=draft), device)
    plan = replace(plan, parallel=ParallelLayout.of(config))
    executor = FakeExecutor(plan, depth)
    engine = EngineCore(config, plan, fake_info(config, plan), executor, SimpleNamespace(compile=EchoMatcher))
    for group, pool in enumerate(engine.kv_cache.pools):  # so that the groups' block ids differ
        pool._empty = pool._empty[group:] + pool._empty[:group]
    if speculator := engine.speculator:  # so that no test depends on the clock
        record = speculator.record
        speculator.record = lambda step, outputs, _: record(step, outputs, executor.seconds(step))
    while not engine.warmup.ready:
        engine.warmup.warm_next()
    return engine, executor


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
    """Draws a request's fields. Many requests share a prefix, and some arrive half done."""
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
