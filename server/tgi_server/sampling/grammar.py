"""Follows a request's grammar over the model's vocabulary, with llguidance."""

import logging
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer

from tgi_protocol.errors import GenerationError
from tgi_protocol.messages import Request, TokenizerFiles
from tgi_text.grammar import PARSER_LIMITS, explain

logger = logging.getLogger(__name__)


class GrammarGuide:
    def __init__(self, vocabulary: LLTokenizer, grammar: str, generated_ids: tuple[int, ...]) -> None:
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=PARSER_LIMITS)
        self._matcher.consume_tokens(list(generated_ids))
        self._look_ahead()

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._look_ahead()

    def _look_ahead(self) -> None:
        self.allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GenerationError(f"The grammar cannot be followed: {explain(self._matcher.get_error())}")


class Grammars:
    """Safe to share between threads."""

    def __init__(self, files: TokenizerFiles, vocab_size: int) -> None:
        self._files = files
        self._vocab_size = vocab_size

    def load(self) -> None:
        """A server calls this at its start: indexing the vocabulary holds every Python thread up."""
        if isinstance(self._vocabulary, str):
            logger.warning("%s Requests with a grammar or tools will fail.", self._vocabulary)

    def guide(self, request: Request) -> GrammarGuide:
        assert request.grammar is not None
        if isinstance(self._vocabulary, str):
            raise GenerationError(self._vocabulary)
        return GrammarGuide(self._vocabulary, request.grammar, request.generated_ids)

    @cached_property
    def _vocabulary(self) -> LLTokenizer | str:
        """Or the reason why there is none."""
        text, eos_ids = self._files.tokenizer_json, list(self._files.eos_ids)
        try:
            # An end token may lie in the padding that a model adds to its tokenizer's vocabulary.
            try:
                return LLTokenizer(text, n_vocab=self._vocab_size, eos_token=eos_ids)
            except ValueError:  # the tokenizer has more tokens than the model
                return LLTokenizer(text, eos_token=eos_ids)
        except ValueError as error:
            return f"Grammars do not work with this model's tokenizer: {explain(str(error))}."
