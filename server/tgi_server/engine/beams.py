"""Beam search, by transformers' rules.

Each beam's next token is a request of its own, which forks the KV blocks of the beam that it extends.
"""

import itertools
from typing import NamedTuple

from msgspec.structs import replace

from tgi_server.engine.scheduler import Scheduler
from tgi_server.protocol.messages import Beams, Hypothesis, Output, Request, ScoredToken


class _Beam(NamedTuple):
    logprob: float
    tokens: tuple[ScoredToken, ...]
    parent_id: int | None  # the request that scored its last token


class _Search:
    """The state of one user request's search."""

    def __init__(self, request: Request, params: Beams, eos_ids: frozenset[int]) -> None:
        self.request = request
        self.params = params
        self.eos_ids = frozenset() if request.ignore_eos else eos_ids
        self.running: dict[int, _Beam] = {}  # by the id of the request that extends the beam
        self.retained_ids: set[int] = set()  # finished requests whose blocks may still be forked
        self.candidates: list[_Beam] = []
        self.finished: list[Hypothesis] = []
        self.cached_tokens = 0

    def advance(self) -> list[_Beam]:
        """Ranks one round's candidates, and returns the beams that continue: none if the search is over."""
        ranked, self.candidates = sorted(self.candidates, key=lambda beam: -beam.logprob), []
        width, length = self.params.width, len(ranked[0].tokens)
        is_last = length == self.request.max_new_tokens
        for logprob, tokens, _ in ranked[:width]:
            if (has_ended := tokens[-1].id in self.eos_ids) or is_last:
                score = logprob / length**self.params.length_penalty
                self.finished.append(Hypothesis(tokens, score, "eos_token" if has_ended else "length"))
        self.finished = sorted(self.finished, key=lambda each: -each.score)[:width]
        continuing = [beam for beam in ranked if beam.tokens[-1].id not in self.eos_ids][:width]
        return continuing if continuing and not is_last and self._can_improve(continuing[0]) else []

    def _can_improve(self, best: _Beam) -> bool:
        params = self.params
        if len(self.finished) < params.width:
            return True
        looks_ahead = params.early_stopping == "never" and params.length_penalty > 0
        length = self.request.max_new_tokens if looks_ahead else len(best.tokens)
        bound = best.logprob / length**params.length_penalty
        return params.early_stopping != "true" and bound > self.finished[-1].score


class BeamSearch:
    """Runs the requests that ask for beams, through one-token requests of its own."""

    def __init__(self, scheduler: Scheduler, eos_ids: frozenset[int]) -> None:
        self.searches: dict[int, _Search] = {}  # by the user request's id
        self._scheduler = scheduler
        self._eos_ids = eos_ids
        self._ids = itertools.count(-1, -1)  # no other request has a negative id
        self._search_by_beam: dict[int, _Search] = {}

    def add(self, request: Request, params: Beams) -> None:
        self.searches[request.id] = search = _Search(request, params, self._eos_ids)
        self._extend(search, _Beam(0.0, (), None))

    def cancel(self, request_id: int) -> None:
        if (search := self.searches.pop(request_id, None)) is not None:
            for beam_id in (*search.running, *search.retained_ids):
                self._search_by_beam.pop(beam_id, None)
                self._scheduler.requests.cancel(beam_id)

    def process_outputs(self, outputs: list[Output]) -> list[Output]:
        """Consumes the beams' outputs, and puts in their place the results of the searches that end."""
        if not self.searches:
            return outputs
        processed = (self._receive(output) if output.request_id < 0 else output for output in outputs)
        return [output for output in processed if output is not None]

    def _extend(self, search: _Search, beam: _Beam) -> None:
        request = replace(
            search.request,
            id=next(self._ids),
            generated_ids=tuple(token.id for token in beam.tokens),
            max_new_tokens=len(beam.tokens) + 1,
            top_n_tokens=search.params.width + len(search.eos_ids),
            keeps_blocks=True,
            source=None,
        )
        search.running[request.id], self._search_by_beam[request.id] = beam, search
        self._scheduler.add(request, parent_id=beam.parent_id)

    def _receive(self, output: Output) -> Output | None:
        if (search := self._search_by_beam.pop(output.request_id, None)) is None:
            return None
        beam, request_id = search.running.pop(output.request_id), search.request.id
        if output.token is None:
            self.cancel(request_id)
            return Output(request_id=request_id, error=output.error)
        search.retained_ids.add(output.request_id)
        if not beam.tokens:
            search.cached_tokens = output.cached_tokens
        for token_id, logprob in zip(output.token.top_ids, output.token.top_logprobs, strict=True):
            tokens = (*beam.tokens, ScoredToken(token_id, logprob))
            search.candidates.append(_Beam(beam.logprob + logprob, tokens, output.request_id))
        if search.running:
            return None
        beams = search.advance()
        for unused_id in search.retained_ids - {each.parent_id for each in beams}:
            self._scheduler.kv_cache.release(unused_id)
            search.retained_ids.remove(unused_id)
        for each in beams:
            self._extend(search, each)
        if beams:
            return None
        del self.searches[request_id]
        return Output(
            request_id=request_id,
            finish_reason=search.finished[0].finish_reason,
            cached_tokens=search.cached_tokens,
            hypotheses=tuple(search.finished),
        )
