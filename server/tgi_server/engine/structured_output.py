"""The engine's side of structured output: llguidance turns a request's grammar into token masks."""

import copy
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cached_property, partial

from llguidance import LLMatcher, LLTokenizer

from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.grammar import PARSER_LIMITS, THINKING_ENDED, THINKING_STARTED, explain
from tgi_server.protocol.messages import Request, ThinkingBudget, TokenizerFiles
from tgi_server.utils.background import run_in_background

logger = logging.getLogger(__name__)

# An ordinary mask takes about a millisecond, which is not worth a change of thread.
_SLOW_MASK_SECONDS = 0.02
_MASK_WAIT_SECONDS = 0.005


class GrammarMatcher:
    """Follows one request's grammar. Its `mask` has one bit for each token that may come next, lowest first.

    Once a mask has been slow, later ones are computed in the background while other requests continue.
    """

    def __init__(
        self,
        new_matcher: Callable[[], LLMatcher],
        generated_ids: tuple[int, ...],
        budget: ThinkingBudget | None = None,
    ) -> None:
        self._new_matcher = new_matcher
        self._budget = budget
        self._token_ids = list(generated_ids)
        self._pending_mask: Future[bytes] | None = None
        self._failure: BaseException | None = None
        started = time.thread_time()
        self.mask = self._start_matcher()
        # A grammar that is slow to compile has slow masks too, though perhaps not at its start.
        self.is_slow = time.thread_time() - started > 5 * _SLOW_MASK_SECONDS

    def advance(self, token_id: int) -> None:
        """Consumes a token. Unless `is_slow` was set, `mask` is up to date on return."""
        if self._failure is not None:
            raise GenerationError(str(self._failure))
        self._token_ids.append(token_id)
        if self.is_slow:
            self._pending_mask = run_in_background(self._next_mask, token_id)
            wait([self._pending_mask], _MASK_WAIT_SECONDS)
        else:
            started = time.thread_time()
            self.mask = self._next_mask(token_id)
            self.is_slow = time.thread_time() - started > _SLOW_MASK_SECONDS

    def fork(self) -> "GrammarMatcher":
        """Returns a copy that can run ahead on draft tokens. No mask may be pending."""
        fork = copy.copy(self)
        fork._matcher, fork._token_ids = self._matcher.deep_copy(), list(self._token_ids)
        return fork

    def try_advance(self, token_id: int) -> bool:
        """Consumes a token if the grammar allows it and the next mask is quick. Returns whether it did."""
        byte, bit = divmod(token_id, 8)
        if self.is_slow or byte >= len(self.mask) or not self.mask[byte] >> bit & 1:
            return False
        try:
            self.advance(token_id)
        except GenerationError:
            return False
        return True

    def poll(self) -> bool:
        """Returns, without waiting, whether `mask` has caught up with the last `advance`."""
        if self._pending_mask is not None and self._pending_mask.done():
            # After a failure the old mask stays for one step, whose token `advance` then discards.
            self._failure = self._pending_mask.exception()
            if self._failure is None:
                self.mask = self._pending_mask.result()
            self._pending_mask = None
        return self._pending_mask is None

    def _next_mask(self, token_id: int) -> bytes:
        self._matcher.consume_token(token_id)
        mask = self._matcher.compute_bitmask()
        # A matcher keeps every state that it has met, up to a limit. A new one needs only the present ones.
        return self._start_matcher() if self._matcher.is_error() else self._within_budget(mask)

    def _start_matcher(self) -> bytes:
        """Replays the tokens so far on a new matcher, and returns its mask."""
        self._matcher = self._new_matcher()
        self._matcher.consume_tokens(self._token_ids)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GenerationError(f"The grammar cannot be followed: {explain(self._matcher.get_error())}")
        return self._within_budget(mask)

    def _within_budget(self, mask: bytes) -> bytes:
        """Once the thinking has used its budget, allows only the next token of the marker that ends it."""
        budget = self._budget
        if budget is None or len(self._token_ids) < budget.max_tokens:
            return mask
        if self._matcher.get_capture(THINKING_ENDED) is not None:
            self._budget = None
            return mask
        if not budget.has_started and self._matcher.get_capture(THINKING_STARTED) is None:
            return mask
        end_ids, last_ids = budget.end_ids, tuple(self._token_ids[-len(budget.end_ids) :])
        written = max(
            count for count in range(len(end_ids)) if last_ids[len(last_ids) - count :] == end_ids[:count]
        )
        only = int.from_bytes(mask, "little") & (1 << end_ids[written])
        return only.to_bytes(len(mask), "little") if only else mask


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary. It is safe to share between threads."""

    def __init__(self, files: TokenizerFiles, vocab_size: int) -> None:
        self._files = files
        self._vocab_size = vocab_size
        self._compiling: dict[str, Future[LLMatcher]] = {}

    def load(self) -> None:
        """Indexes the vocabulary. A server does so at its start, since it blocks every Python thread."""
        if isinstance(self._vocabulary, str):
            logger.warning("%s Requests with a grammar or tools will fail.", self._vocabulary)

    def compile(self, request: Request) -> GrammarMatcher:
        assert request.grammar is not None
        if isinstance(self._vocabulary, str):
            raise GenerationError(self._vocabulary)
        return GrammarMatcher(
            partial(self._new_matcher, self._vocabulary, request.grammar),
            request.generated_ids,
            request.thinking_budget,
        )

    def _new_matcher(self, vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
        """Callers that overlap, as a request's choices do, share one compilation."""
        own: Future[LLMatcher] = Future()
        if (shared := self._compiling.setdefault(grammar, own)) is own:
            try:
                own.set_result(LLMatcher(vocabulary, grammar, log_level=0, limits=PARSER_LIMITS))
            except BaseException as error:
                own.set_exception(error)
            del self._compiling[grammar]
        return shared.result().deep_copy()

    @cached_property
    def _vocabulary(self) -> LLTokenizer | str:
        """llguidance's form of the tokenizer, or the reason why it cannot be made."""
        text, eos_ids = self._files.tokenizer_json, list(self._files.eos_ids)
        try:
            # An end token may lie in the padding that a model adds to its tokenizer's vocabulary.
            try:
                return LLTokenizer(text, n_vocab=self._vocab_size, eos_token=eos_ids)
            except ValueError:  # the tokenizer has more tokens than the model
                return LLTokenizer(text, eos_token=eos_ids)
        except ValueError as error:
            return f"Grammars do not work with this model's tokenizer: {explain(str(error))}."
