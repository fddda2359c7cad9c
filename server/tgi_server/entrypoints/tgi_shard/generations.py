"""An answer's new tokens, as the router's Generation message."""

import math
from collections.abc import Iterable
from typing import Any

from tgi_server.frontend.id_text import format_ids
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.protocol.shard_wire import message_class

_Generation = message_class("Generation")
_FINISH_REASONS = {"length": 0, "eos_token": 1, "stop_sequence": 2}


class GenerationWriter:
    """With `text_is_ids`, every text is ids, as SKIP_TOKENIZER_IN_TGI asks."""

    def __init__(self, tokenizer: TextTokenizer, *, text_is_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._text_is_ids = text_is_ids

    def write(self, request_id: int, answer: OutputProcessor, start: int) -> Any:
        """The tokens from `start` on, of which there is at least one."""
        request = answer.valid.request
        new = [(piece.token, piece.text) for piece in answer.pieces[start:] if piece.token is not None]
        generation = _Generation(request_id=request_id)
        self._fill(generation.tokens, ((token.id, token.logprob, text) for token, text in new))
        if request.top_n_tokens:
            for token, _ in new:
                texts = map(self._tokenizer.token_text, token.top_ids)
                self._fill(
                    generation.top_tokens.add(), zip(token.top_ids, token.top_logprobs, texts, strict=True)
                )
        if request.score_prompt and start == 0:
            prompt = answer.prompt_tokens()
            rows = (
                (token.id, token.score.logprob if token.score else math.nan, token.text) for token in prompt
            )
            self._fill(generation.prefill_tokens, rows)
        if answer.ending is not None:
            ending = generation.generated_text
            ending.text = (
                format_ids(token.id for token in answer.tokens) if self._text_is_ids else answer.text
            )
            ending.generated_tokens = len(answer.pieces)
            ending.finish_reason = _FINISH_REASONS[answer.ending]
            if request.sampling.temperature:
                ending.seed = request.sampling.seed
        return generation

    def _fill(self, tokens: Any, rows: Iterable[tuple[int, float, str]]) -> None:
        special_tokens = self._tokenizer.special_tokens
        for token_id, logprob, text in rows:
            tokens.ids.append(token_id)
            tokens.logprobs.append(logprob)
            tokens.texts.append(str(token_id) if self._text_is_ids else special_tokens.get(token_id, text))
            tokens.is_special.append(token_id in special_tokens)
