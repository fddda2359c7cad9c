"""Turns one request's tokens into text and tool calls, and finds its stop strings."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tgi_server.frontend.detokenizer import Detokenizer, StopMatcher
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.tool_calls.parser import Call, CallDelta, ToolCallParser
from tgi_server.frontend.validation import ValidRequest
from tgi_server.protocol.messages import Output, ScoredToken

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class TokenDelta(Struct, frozen=True, gc=False):
    """What one output of the engine adds to an answer."""

    token: ScoredToken | None  # None when the request only reads its prompt
    text: str  # the characters that the token completes; none for a special token
    released: str  # what the reader may see now: `text`, unless stop strings or calls are cut
    finish_reason: FinishReason | None
    calls: Sequence[CallDelta] = ()


class PromptToken(Struct, frozen=True):
    id: int
    text: str
    score: ScoredToken | None  # None for the first token, which nothing predicts


class OutputProcessor:
    """Builds one answer from the engine's outputs, as they arrive."""

    def __init__(self, tokenizer: TextTokenizer, valid: ValidRequest) -> None:
        self.valid = valid
        self.deltas: list[TokenDelta] = []  # only those that have a token
        self.finish_reason: FinishReason | None = None
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, valid.request.prompt_ids)
        self._matcher = (
            StopMatcher(valid.stop, includes_match=valid.stop_mode == "include") if valid.stop else None
        )
        self._reader = ToolCallParser(valid.call_syntax) if valid.call_syntax else None
        self._prompt_scores: tuple[ScoredToken, ...] = ()

    @property
    def text(self) -> str:
        return "".join(delta.released for delta in self.deltas)

    @property
    def calls(self) -> Sequence[Call]:
        return self._reader.calls if self._reader else ()

    @property
    def tokens(self) -> list[ScoredToken]:
        return [delta.token for delta in self.deltas if delta.token is not None]

    @property
    def mean_logprob(self) -> float:
        return sum(token.logprob for token in self.tokens) / max(len(self.deltas), 1)

    def push(self, output: Output) -> TokenDelta:
        """Adds an output. If a stop ends the answer here, the caller must cancel the engine's request."""
        if output.prompt_scores:
            self._prompt_scores = output.prompt_scores
        token = output.token
        finish_reason: FinishReason | None = output.finish_reason
        if token is None:
            self.finish_reason = finish_reason
            return TokenDelta(None, "", "", finish_reason)
        is_stop_token = token.id in self.valid.stop_token_ids
        if is_stop_token:
            finish_reason = "eos_token"
        is_shown = not is_stop_token or self.valid.stop_mode != "exclude"
        text = released = self._detokenizer.push(token.id) if is_shown else ""
        if finish_reason is not None:
            text = released = text + self._detokenizer.flush()
        calls: Sequence[CallDelta] = ()
        if self._reader is not None:
            released, calls = self._reader.push(token.id, text, is_last=finish_reason is not None)
        if self._matcher is not None:
            released, finish_reason = self._apply_stops(self._matcher, token.id, released, finish_reason)
            if self._reader is not None and self._reader.calling:
                # Stop strings are for prose. Inside a call, one would leave its arguments broken.
                released += self._matcher.flush()
                self._matcher = None
        delta = TokenDelta(token, text, released, finish_reason, calls)
        self.deltas.append(delta)
        self.finish_reason = finish_reason
        return delta

    def prompt_tokens(self) -> list[PromptToken]:
        """Returns the prompt's tokens. If the request asked for scores, the first output brings them."""
        ids = self.valid.request.prompt_ids
        scores = (None, *self._prompt_scores) if self._prompt_scores else (None,) * len(ids)
        detokenizer = Detokenizer(self._tokenizer)
        return [
            PromptToken(token_id, detokenizer.push(token_id), score)
            for token_id, score in zip(ids, scores, strict=True)
        ]

    def _apply_stops(
        self, matcher: StopMatcher, token_id: int, text: str, finish_reason: FinishReason | None
    ) -> tuple[str, FinishReason | None]:
        released = matcher.push(text)
        # Users name an end-of-turn token as a stop string, though it never shows in the text.
        stopped = matcher.matched or self._tokenizer.special_tokens.get(token_id) in self.valid.stop
        if self.valid.stop_mode == "whole_token":
            return text, finish_reason or ("stop_sequence" if stopped else None)
        if stopped:
            finish_reason = "stop_sequence"
        return released if finish_reason is None else released + matcher.flush(), finish_reason
