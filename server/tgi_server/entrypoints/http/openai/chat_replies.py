"""Writes a chat's answer, whole or as events."""

from collections.abc import Iterable

from msgspec import UNSET, UnsetType

from tgi_server.entrypoints.http.errors import describe
from tgi_server.entrypoints.http.openai.conversation import echoed_text
from tgi_server.entrypoints.http.openai.schema import (
    AssistantDelta,
    AssistantMessage,
    CalledFunction,
    ChatChoice,
    ChatDeltaChoice,
    ChatLogprobs,
    ChatRequest,
    FunctionDelta,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
    TopLogprob,
)
from tgi_server.entrypoints.http.openai.shared import FINISH_REASONS, Reply, top_tokens
from tgi_server.entrypoints.http.responses import event
from tgi_server.frontend.async_llm import Choice, Generation
from tgi_server.frontend.output_processor import FinishReason, OutputProcessor, TokenDelta
from tgi_server.frontend.tool_calls.parser import CallDelta
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.messages import ScoredToken

_ROLE = "assistant"


class ChatReply(Reply):
    # TGI repeats the role in each delta, but openai's stream helper would join them all.
    _later_role: str | UnsetType = UNSET

    def __init__(self, generation: Generation, body: ChatRequest) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(generation, body, id_prefix="chatcmpl", kind=kind)
        self._with_logprobs = bool(body.logprobs or body.top_logprobs)
        self._with_reasoning = body.include_reasoning is not False and not (
            body.reasoning and body.reasoning.exclude
        )
        self._echo = echoed_text(body)
        self._started: set[int] = set()
        self._last_calls: dict[int, CallDelta] = {}  # by choice

    def whole(self, choice: Choice) -> ChatChoice:
        answer = choice.answer
        logprobs = self._logprobs(answer.tokens) if self._with_logprobs else None
        message = _message(answer, self._echo + answer.text)
        if self._with_reasoning and (reasoning := answer.reasoning):
            message.reasoning = message.reasoning_content = reasoning
        return ChatChoice(choice.index, message, logprobs, _finish_reason(answer, answer.finish_reason))

    def delta(self, choice: Choice, delta: TokenDelta) -> bytes:
        chunks = [ChatDeltaChoice(choice.index, each, None, None) for each in self._deltas(choice, delta)]
        if not chunks:
            return b""
        if choice.index not in self._started:
            self._started.add(choice.index)
            if self._echo:
                chunks.insert(
                    0, ChatDeltaChoice(choice.index, AssistantDelta(content=self._echo), None, None)
                )
            chunks[0].delta.role = _ROLE
        if self._with_logprobs and delta.token:
            chunks[-1].logprobs = self._logprobs([delta.token])
        chunks[-1].finish_reason = _finish_reason(choice.answer, delta.finish_reason)
        events = self._event(choice, delta, chunks[0], is_last=len(chunks) == 1)
        for chunk in chunks[1:]:
            events += self._event(choice, delta, chunk, is_last=chunk is chunks[-1])
        return events

    def _deltas(self, choice: Choice, delta: TokenDelta) -> list[AssistantDelta]:
        """Returns a token's thinking, text and calls as separate deltas, as clients read one kind in each."""
        deltas = [AssistantDelta(role=self._later_role, content=delta.released)] if delta.released else []
        if (reasoning := delta.reasoning) and self._with_reasoning:
            thinking = AssistantDelta(
                role=self._later_role, content=None, reasoning=reasoning, reasoning_content=reasoning
            )
            deltas.insert(0, thinking)
        for call_delta in delta.calls:
            self._last_calls[choice.index] = call_delta
            deltas.append(self._call_delta(call_delta))
        is_needed = delta.finish_reason or self._with_logprobs or choice.answer.valid.syntax is None
        if deltas or not (is_needed or self._body.return_token_ids):
            return deltas
        if last := self._last_calls.get(choice.index):
            return [self._call_delta(CallDelta(last.index, last.call, is_first=False, arguments=""))]
        return [AssistantDelta(role=self._later_role, content="")]

    def _call_delta(self, call_delta: CallDelta) -> AssistantDelta:
        function = FunctionDelta(
            name=call_delta.call.name if call_delta.is_first else UNSET, arguments=call_delta.arguments
        )
        call = ToolCallDelta(
            index=call_delta.index, id=call_delta.call.id if call_delta.is_first else UNSET, function=function
        )
        return AssistantDelta(content=None, tool_calls=[call])

    def _logprobs(self, tokens: Iterable[ScoredToken]) -> ChatLogprobs:
        content = []
        for token in tokens:
            chosen = self._logprob(token.id, token.logprob)
            top = [self._logprob(*each) for each in top_tokens(token, self._generation.options.top_n_tokens)]
            content.append(TokenLogprob(chosen.token, chosen.logprob, chosen.bytes, top))
        return ChatLogprobs(content)

    def _logprob(self, token_id: int, logprob: float) -> TopLogprob:
        tokenizer = self._generation.tokenizer
        return TopLogprob(self._label(token_id), logprob, list(tokenizer.token_bytes(token_id)))


class TextGenerationReply(ChatReply):
    """The reply for the text-generation client, which fails on `[DONE]` and reads only TGI's own errors."""

    _later_role = _ROLE

    def end(self) -> bytes:
        return b""

    def error(self, error: RequestError) -> bytes:
        return event(describe(error)[1])

    def _call_delta(self, call_delta: CallDelta) -> AssistantDelta:
        function = FunctionDelta(
            name=call_delta.call.name if call_delta.is_first else None, arguments=call_delta.arguments
        )
        call = ToolCallDelta(index=call_delta.index, id=call_delta.call.id, function=function)
        return AssistantDelta(role=_ROLE, content=None, tool_calls=call)


def _message(answer: OutputProcessor, text: str) -> AssistantMessage:
    calls = [ToolCall(call.id, CalledFunction(call.name, call.arguments)) for call in answer.calls]
    return AssistantMessage(_ROLE, text or None, calls) if calls else AssistantMessage(_ROLE, text)


def _finish_reason(answer: OutputProcessor, finish_reason: FinishReason | None) -> str | None:
    return "tool_calls" if finish_reason == "eos_token" and answer.calls else FINISH_REASONS[finish_reason]
