"""Turns one request's tokens into thinking, text and tool calls, and finds its stop strings."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tgi_server.frontend.answers.parser import AnswerParser
from tgi_server.frontend.answers.syntax import Section
from tgi_server.frontend.detokenizer import Detokenizer, StopMatcher
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.frontend.tool_calls.parser import Call, CallDelta
from tgi_server.frontend.validation import ValidRequest
from tgi_server.protocol.messages import Output, ScoredToken

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class TokenDelta(Struct, frozen=True, gc=False):
    """What one output of the engine adds to an answer: thinking, text and calls, in that order."""

    token: ScoredToken | None  # None when the request only reads its prompt
    text: str  # the characters that the token completes; none for a special token
    released: str  # the text that the reader may see now, without thinking, calls and stop strings
    finish_reason: FinishReason | None
    calls: Sequence[CallDelta] = ()
    reasoning: str = ""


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
        self.stop_reason: str | int | None = None  # the stop string or the stop token that ended it
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, valid.request.prompt_ids)
        self._matcher = (
            StopMatcher(valid.stop, includes_match=valid.stop_mode == "include") if valid.stop else None
        )
        self._min_tokens = rules.min_tokens if (rules := valid.request.token_rules) else 0
        self._parser = AnswerParser(valid.syntax) if valid.syntax and valid.detokenize else None
        self._withheld = 0  # characters at the end of the text that are, or may be, cut by a stop string
        self._prompt_scores: tuple[ScoredToken, ...] = ()

    @property
    def text(self) -> str:
        """The answer without its thinking and its calls."""
        return "".join(delta.released for delta in self.deltas)

    @property
    def raw_text(self) -> str:
        """All that the model wrote, up to any stop string."""
        text = "".join(delta.text for delta in self.deltas)
        return text[: len(text) - self._withheld]

    @property
    def reasoning(self) -> str:
        return "".join(delta.reasoning for delta in self.deltas)

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    @property
    def calls(self) -> Sequence[Call]:
        return self._parser.calls if self._parser else ()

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
            finish_reason, self.stop_reason = "eos_token", token.id
        is_shown = self.valid.detokenize and (not is_stop_token or self.valid.stop_mode != "exclude")
        parser, unfinished = self._parser, ""
        if parser is not None and parser.is_special(token.id):
            unfinished = self._detokenizer.flush()  # or it would appear in the next section
        text = self._detokenizer.push(token.id) if is_shown else ""
        if not self.valid.skip_special_tokens:
            text += self._special_text(token.id, finish_reason)
        if finish_reason is not None:
            text += self._detokenizer.flush()
        released, reasoning = text, ""
        calls: Sequence[CallDelta] = ()
        if parser is not None:
            parsed = parser.push(token.id, text, unfinished, is_last=finish_reason is not None)
            text, released, reasoning, calls = (
                unfinished + text,
                parsed.content,
                parsed.reasoning,
                parsed.calls,
            )
        if self._matcher is not None and len(self.deltas) >= self._min_tokens:
            released, finish_reason = self._apply_stops(self._matcher, token.id, released, finish_reason)
        delta = TokenDelta(token, text, released, finish_reason, calls, reasoning)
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

    def _special_text(self, token_id: int, finish_reason: FinishReason | None) -> str:
        """Returns a special token as it is written. One that ends the answer is treated as a stop string."""
        name = self._tokenizer.special_tokens.get(token_id)
        if name is None or (finish_reason == "eos_token" and self.valid.stop_mode == "exclude"):
            return ""
        return self._detokenizer.flush() + name

    def _apply_stops(
        self, matcher: StopMatcher, token_id: int, text: str, finish_reason: FinishReason | None
    ) -> tuple[str, FinishReason | None]:
        """Applies the stop strings to the text alone, as one in thinking or in a call leaves no answer."""
        released = matcher.push(text)
        # Users name an end-of-turn token as a stop string, though it never shows in the text.
        special = self._tokenizer.special_tokens.get(token_id)
        stop = matcher.matched or (special if special in self.valid.stop else None)
        self.stop_reason = stop or self.stop_reason
        if self.valid.stop_mode == "whole_token":
            return text, finish_reason or ("stop_sequence" if stop else None)
        if stop:
            finish_reason = "stop_sequence"
        if finish_reason is not None or (self._parser is not None and self._parser.section is Section.CALLS):
            released += matcher.flush()
        self._withheld += len(text) - len(released)
        return released, finish_reason
