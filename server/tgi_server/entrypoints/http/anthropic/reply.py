"""Writes an answer as Anthropic's message, whole or as events."""

import uuid
from typing import Any

import msgspec

from tgi_server.entrypoints.http.anthropic.errors import anthropic_error
from tgi_server.entrypoints.http.anthropic.schema import (
    ContentBlock,
    MessageEvent,
    MessagesRequest,
    MessageUsage,
    OutputMessage,
    ThinkingTokens,
)
from tgi_server.entrypoints.http.blocks import Block, BlockReply, Piece, encode_thinking
from tgi_server.entrypoints.http.errors import describe
from tgi_server.entrypoints.http.responses import named_event
from tgi_server.frontend.async_llm import Generation
from tgi_server.protocol.errors import RequestError

# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, generation: Generation, body: MessagesRequest) -> None:
        super().__init__(generation)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"

    def _final(self) -> OutputMessage:
        content = list(map(self._content_block, self._blocks))
        return OutputMessage(self._id, self._generation.model_name, content, *self._stop(), self._usage())

    def _start(self) -> bytes:
        usage = self._usage(has_ended=False)
        message = OutputMessage(self._id, self._generation.model_name, [], None, None, usage)
        return _event("message_start", message=message)

    def _open(self, block: Block) -> bytes:
        empty = self._content_block(Block(block.index, block.kind, block.call_id, block.name))
        if block.kind == "thinking":
            empty.signature = ""
        return _event("content_block_start", index=block.index, content_block=empty)

    def _extend(self, piece: Piece) -> bytes:
        if piece.block.kind == "thinking" and self._omits_thinking:
            return b""
        kind, key = _DELTAS[piece.block.kind]
        return _event("content_block_delta", index=piece.block.index, delta={"type": kind, key: piece.text})

    def _close(self, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "thinking":
            return stop
        delta = {"type": "signature_delta", "signature": self._signature(block)}
        return _event("content_block_delta", index=block.index, delta=delta) + stop

    def _finish(self) -> bytes:
        reason, sequence = self._stop()
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        return _event("message_delta", delta=delta, usage=self._usage()) + _event("message_stop")

    def _fail(self, error: RequestError) -> bytes:
        return named_event("error", anthropic_error(error, *describe(error))[1])

    def _content_block(self, block: Block) -> ContentBlock:
        if block.kind == "text":
            return ContentBlock("text", text=block.text)
        if block.kind == "call":
            return ContentBlock("tool_use", id=block.call_id, name=block.name, input=_arguments(block.text))
        shown = "" if self._omits_thinking else block.text
        return ContentBlock("thinking", thinking=shown, signature=self._signature(block))

    def _signature(self, block: Block) -> str:
        """Returns a signature, which holds the thinking only if the block does not."""
        return encode_thinking(block.text if self._omits_thinking else "")

    def _stop(self) -> tuple[str, str | None]:
        """Returns why the answer ended, and the stop sequence if it was one."""
        generation = self._generation
        answer = generation.choices[0].answer
        if answer.finish_reason == "length":
            is_full = generation.generated_tokens < self._max_tokens
            return "model_context_window_exceeded" if is_full else "max_tokens", None
        if answer.calls:
            return "tool_use", None
        if isinstance(answer.stop_reason, str):
            return "stop_sequence", answer.stop_reason
        return "end_turn", None

    def _usage(self, *, has_ended: bool = True) -> MessageUsage:
        generation = self._generation
        return MessageUsage(
            input_tokens=generation.prompt_tokens - generation.cached_tokens,
            cache_read_input_tokens=generation.cached_tokens,
            output_tokens=generation.generated_tokens if has_ended else 0,
            output_tokens_details=ThinkingTokens(generation.reasoning_tokens if has_ended else 0),
        )


def _event(kind: str, **fields: Any) -> bytes:
    return named_event(kind, MessageEvent(kind, **fields))


def _arguments(text: str) -> dict[str, Any]:
    try:
        # Raw values keep their numbers as they were written, however large.
        return msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:  # the length limit cut the call off
        return {}
