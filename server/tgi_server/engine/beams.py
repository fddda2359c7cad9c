"""Beam search, by transformers' rules. Each beam's next token is a request of its own.

Beams find their blocks as any request finds a cached prefix. A beam's last, unfinished block is on offer
too: the first of its children takes that over, and any other computes those few tokens again.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tgi_server.engine.kv_cache.block_pool import BlockPool
from tgi_server.engine.plugin import Plugin
from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.sequence import Sequence
from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.messages import Beams, Hypothesis, Output, Request, ScoredToken


class _Beam(NamedTuple):
    logprob: float
    tokens: tuple[ScoredToken, ...]


class _Search:
    def __init__(self, request: Request, rules: Beams, eos_ids: frozenset[int]) -> None:
        self.request = request
        self.eos_ids = frozenset() if request.ignore_eos else eos_ids
        self.rules = rules
        self.awaited: dict[int, _Beam] = {}
        self.candidates: list[_Beam] = []
        self.finished: list[Hypothesis] = []

    def advance(self) -> list[_Beam]:
        """The beams that go on, once each has brought its candidates. None, if the search is over."""
        ranked, self.candidates = sorted(self.candidates, key=lambda beam: -beam.logprob), []
        width, length = self.rules.width, len(ranked[0].tokens)
        is_last = length == self.request.max_new_tokens
        for logprob, tokens in ranked[:width]:
            if (has_ended := tokens[-1].id in self.eos_ids) or is_last:
                score = logprob / length**self.rules.length_penalty
                self.finished.append(Hypothesis(tokens, score, "eos_token" if has_ended else "length"))
        self.finished = sorted(self.finished, key=lambda each: -each.score)[:width]
        going_on = [beam for beam in ranked if beam.tokens[-1].id not in self.eos_ids][:width]
        return going_on if going_on and not is_last and self._can_improve(going_on[0]) else []

    def _can_improve(self, best: _Beam) -> bool:
        rules = self.rules
        if len(self.finished) < rules.width:
            return True
        looks_ahead = rules.early_stopping == "never" and rules.length_penalty > 0
        length = self.request.max_new_tokens if looks_ahead else len(best.tokens)
        bound = best.logprob / length**rules.length_penalty
        return rules.early_stopping != "true" and bound > self.finished[-1].score


class BeamSearch(Plugin):
    def __init__(self, scheduler: Scheduler, eos_ids: frozenset[int], block_size: int) -> None:
        self._scheduler = scheduler
        self._eos_ids = eos_ids
        self._block_size = block_size
        self._ids = itertools.count(-1, -1)  # which no other request can have
        self._searches: dict[int, _Search] = {}
        self._owners: dict[int, _Search] = {}  # by beam

    def take(self, request: Request) -> bool:
        if request.beams is not None:
            self._searches[request.id] = search = _Search(request, request.beams, self._eos_ids)
            self._start(search, _Beam(0.0, ()))
        return request.beams is not None

    def translate(self, outputs: list[Output]) -> list[Output]:
        if not self._searches:
            return outputs
        news = (self._receive(output) if output.request_id < 0 else output for output in outputs)
        return [output for output in news if output is not None]

    def held_ids(self) -> Iterable[int]:
        return self._searches

    def cancel(self, request_id: int) -> None:
        if (search := self._searches.pop(request_id, None)) is not None:
            for beam_id in search.awaited:
                del self._owners[beam_id]
                self._scheduler.cancel(beam_id)

    def _start(self, search: _Search, beam: _Beam) -> None:
        request = replace(
            search.request,
            id=next(self._ids),
            generated_ids=tuple(token.id for token in beam.tokens),
            max_new_tokens=len(beam.tokens) + 1,
            top_n_tokens=search.rules.width + len(search.eos_ids),
        )
        search.awaited[request.id], self._owners[request.id] = beam, search
        # In front, or each of its tokens would wait for the whole queue, and lose its blocks meanwhile.
        queue = self._scheduler.waiting
        (queue.appendleft if beam.tokens else queue.append)(
            _BeamSequence(request, self._block_size, self._scheduler.pool)
        )

    def _receive(self, output: Output) -> Output | None:
        if (search := self._owners.pop(output.request_id, None)) is None:
            return None
        beam, request_id = search.awaited.pop(output.request_id), search.request.id
        if output.token is None:
            self.cancel(request_id)
            return Output(request_id=request_id, error=output.error)
        for token_id, logprob in zip(output.token.top_ids, output.token.top_logprobs, strict=True):
            tokens = (*beam.tokens, ScoredToken(token_id, logprob))
            search.candidates.append(_Beam(beam.logprob + logprob, tokens))
        if search.awaited:
            return None
        for beam in search.advance():
            self._start(search, beam)
        if search.awaited:
            return None
        del self._searches[request_id]
        hypotheses = tuple(search.finished)
        return Output(request_id=request_id, finish_reason=hypotheses[0].finish_reason, hypotheses=hypotheses)


class _BeamSequence(Sequence):
    needs_sharing = True

    def __init__(self, request: Request, block_size: int, pool: BlockPool) -> None:
        super().__init__(request, block_size)
        self._pool = pool

    def reusable_keys(self) -> Iterator[bytes]:
        yield from super().reusable_keys()
        if (len(self.token_ids) - 1) % self._block_size:
            yield self._key_of_tail(len(self.token_ids) - 1)

    def start(self, slot: int, blocks: list[int], reused_blocks: int) -> None:
        super().start(slot, blocks, reused_blocks)
        if self.scheduled >= len(self.token_ids):
            self._pool.withdraw(blocks[reused_blocks - 1])
            self.scheduled, self.published_blocks = len(self.token_ids) - 1, reused_blocks - 1

    def append(self, token_id: int) -> None:
        if (length := len(self.token_ids)) % self._block_size:
            self._pool.publish(self.blocks[ceil_div(length, self._block_size) - 1], self._key_of_tail(length))
        super().append(token_id)

    def _key_of_tail(self, length: int) -> bytes:
        index = length // self._block_size
        return self.key_after(index, self.token_ids[index * self._block_size : length])
