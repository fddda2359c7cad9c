"""The router's batches, kept as lists of requests that the engine runs at its own pace.

The engine never sees a batch and never waits for a call. Its tokens gather here until the router asks.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tgi_server.frontend.async_llm import Generation
from tgi_server.frontend.tokenizer import TextTokenizer, format_ids
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.shard_wire import message_class

# Routers read at most 4 MiB. The rest of that is for the generation that crosses this mark.
_FULL_REPLY_BYTES = 2**20
# The router streams nothing during a Prefill, so one returns when a running request has this many new tokens.
_MAX_DELAYED_TOKENS = 2
_UNKNOWN_BATCH = "The shard does not hold this batch: was it restarted, or cleared?"
_GenerationMessage = message_class("Generation")
_FINISH_REASONS = {"length": 0, "eos_token": 1, "stop_sequence": 2}


class BatchEntry:
    """One request of a batch, until the router has been told of its end.

    It has either a prepared generation, or the reason why it was refused.
    """

    def __init__(self, router_id: int, generation: Generation | None, refusal: str | None = None) -> None:
        self.router_id = router_id
        self.generation = generation
        self.sent = 0  # tokens that the router has been given
        self.failed_at: float | None = None  # when its error was first noticed
        self._refusal = refusal

    @property
    def token_count(self) -> int:
        return len(self.generation.choices[0].answer.deltas) if self.generation else 0

    @property
    def has_unsent_tokens(self) -> bool:
        return self.token_count > self.sent

    @property
    def error(self) -> str | None:
        error = self.generation.choices[0].error if self.generation else self._refusal
        if error is None:
            return None
        self.failed_at = self.failed_at or time.monotonic()
        return str(error)


class BatchReply(NamedTuple):
    generations: list[Any]  # the router's Generation messages
    remaining: list[BatchEntry]
    waited_ns: int


class Batches:
    """Answers the router's calls about batches, which may overlap.

    Each generation must have `wakeup` in its context. With `text_is_ids`, every text in a reply is ids.
    """

    def __init__(self, *, text_is_ids: bool) -> None:
        self.wakeup = asyncio.Event()
        self._text_is_ids = text_is_ids
        self._batches: dict[int, list[BatchEntry]] = {}

    async def prefill(
        self, batch_id: int | None, new: list[BatchEntry], running_id: int | None = None
    ) -> BatchReply:
        """Submits a new batch, merges the batch `running_id` into it, and waits for its first tokens.

        A batch without an id is a health probe, which nobody will ask about again.
        """
        if running_id is not None and running_id not in self._batches:
            raise GenerationError(_UNKNOWN_BATCH)
        entries = ([] if running_id is None else self._batches.pop(running_id)) + new
        if batch_id is not None:
            self.clear(batch_id)
            self._batches[batch_id] = entries
        for entry in new:
            if entry.generation is not None:
                entry.generation.submit()
        # A first token comes from a prefill, and so does not count as delayed.
        running = {entry for batch in (entries, *self._batches.values()) for entry in batch}
        limits = [(entry, max(entry.token_count, 1) + _MAX_DELAYED_TOKENS) for entry in running]

        def is_ready() -> bool:
            return all(entry.has_unsent_tokens or entry.error for entry in new) or any(
                entry.token_count >= limit for entry, limit in limits
            )

        reply = await self._collect(entries, lambda: not entries or is_ready())
        if batch_id is None:
            self._drop(entries, entries)
            return reply._replace(remaining=[])
        return reply

    async def decode(self, batch_ids: Sequence[int]) -> BatchReply:
        """Merges the batches into the first, and waits for a token of any of their requests."""
        if not batch_ids or not set(batch_ids) <= self._batches.keys():
            raise GenerationError(_UNKNOWN_BATCH)
        entries = self._batches[batch_ids[0]]
        for batch_id in dict.fromkeys(batch_ids):
            if batch_id != batch_ids[0]:
                entries += self._batches.pop(batch_id)
        return await self._collect(
            entries,
            lambda: any(each.has_unsent_tokens for each in entries) or all(each.error for each in entries),
        )

    def filter(self, batch_id: int, router_ids: Iterable[int]) -> list[BatchEntry]:
        """Cancels a batch's requests but those of `router_ids`, and returns the ones that stay."""
        entries, kept = self._batches.get(batch_id, []), set(router_ids)
        self._drop(entries, [entry for entry in entries if entry.router_id not in kept])
        return list(entries)

    def clear(self, batch_id: int | None) -> None:
        """Cancels a batch, or all batches if `batch_id` is None."""
        for each in list(self._batches) if batch_id is None else [batch_id]:
            self.filter(each, ())

    async def _collect(self, entries: list[BatchEntry], is_ready: Callable[[], bool]) -> BatchReply:
        started = time.perf_counter_ns()
        while not is_ready():
            self.wakeup.clear()
            await self.wakeup.wait()
        waited_ns = time.perf_counter_ns() - started
        # An error fails every request of the call, so those that failed stay listed until they are alone.
        if entries and all(entry.error and not entry.has_unsent_tokens for entry in entries):
            errors = {str(entry.error) for entry in entries}
            self._drop(entries, entries)
            # All of them get the one message, which must not quote another user's request.
            raise GenerationError(errors.pop() if len(errors) == 1 else "The shard's log has the cause.")
        messages, finished, size = [], [], 0
        for entry in entries:
            if entry.has_unsent_tokens and size < _FULL_REPLY_BYTES:
                messages.append(message := self._write_unsent(entry))
                size += message.ByteSize()
                entry.sent = entry.token_count
                if message.HasField("generated_text"):
                    finished.append(entry)
        if finished or not entries:
            self._drop(entries, finished)
        return BatchReply(messages, list(entries), waited_ns)

    def _drop(self, entries: list[BatchEntry], leaving: list[BatchEntry]) -> None:
        """Changes the list in place, so that a call which waits on the batch sees it."""
        gone = dict.fromkeys(leaving)
        entries[:] = [entry for entry in entries if entry not in gone]
        for entry in gone:
            if entry.generation is not None:
                entry.generation.close()
        self._batches = {batch_id: batch for batch_id, batch in self._batches.items() if batch}
        self.wakeup.set()

    def _write_unsent(self, entry: BatchEntry) -> Any:
        """Returns the router's Generation message for the tokens that it has not been given."""
        assert entry.generation is not None
        tokenizer, answer = entry.generation.tokenizer, entry.generation.choices[0].answer
        request, message = answer.valid.request, _GenerationMessage(request_id=entry.router_id)
        new = [(delta.token, delta.text) for delta in answer.deltas[entry.sent :] if delta.token is not None]
        self._fill(message.tokens, tokenizer, ((token.id, token.logprob, text) for token, text in new))
        if request.top_n_tokens:
            for token, _ in new:
                texts = map(tokenizer.token_text, token.top_ids)
                top = zip(token.top_ids, token.top_logprobs, texts, strict=True)
                self._fill(message.top_tokens.add(), tokenizer, top)
        if request.score_prompt and entry.sent == 0:
            prompt = answer.prompt_tokens()
            rows = ((each.id, each.score.logprob if each.score else math.nan, each.text) for each in prompt)
            self._fill(message.prefill_tokens, tokenizer, rows)
        if answer.finish_reason is not None:
            result = message.generated_text
            result.text = (
                format_ids(token.id for token in answer.tokens) if self._text_is_ids else answer.text
            )
            result.generated_tokens = len(answer.deltas)
            result.finish_reason = _FINISH_REASONS[answer.finish_reason]
            if request.sampling.temperature:
                result.seed = request.sampling.seed
        return message

    def _fill(self, tokens: Any, tokenizer: TextTokenizer, rows: Iterable[tuple[int, float, str]]) -> None:
        special_tokens = tokenizer.special_tokens
        for token_id, logprob, text in rows:
            tokens.ids.append(token_id)
            tokens.logprobs.append(logprob)
            tokens.texts.append(str(token_id) if self._text_is_ids else special_tokens.get(token_id, text))
            tokens.is_special.append(token_id in special_tokens)
