"""Writes an answer in TGI's form, whole or as events."""

from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import asdict

from tgi_server.entrypoints.http.errors import describe
from tgi_server.entrypoints.http.responses import event
from tgi_server.entrypoints.http.tgi.schema import (
    BestOfSequence,
    Details,
    GenerateResponse,
    PrefillToken,
    SequenceDetails,
    StreamDetails,
    StreamResponse,
    Token,
)
from tgi_server.frontend.async_llm import Choice
from tgi_server.frontend.output_processor import TokenDelta
from tgi_server.frontend.tokenizer import TextTokenizer, format_ids
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.messages import ScoredToken


class Reply:
    def __init__(self, tokenizer: TextTokenizer, *, prefix: str, with_details: bool) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = tokenizer.special_tokens
        self._prefix = prefix
        self._with_details = with_details
        self._events_sent = 0

    def whole(self, choice: Choice, others: Sequence[Choice]) -> GenerateResponse:
        """Returns the reply that is not streamed. `others` are the answers that `best_of` passed over."""
        if not self._with_details:
            return GenerateResponse(self._generated_text(choice))
        sequences = [
            BestOfSequence(generated_text=self._generated_text(other), **asdict(self._details(other)))
            for other in others
        ]
        details = Details(best_of_sequences=sequences or UNSET, **asdict(self._details(choice)))
        return GenerateResponse(self._generated_text(choice), details)

    def delta(self, choice: Choice, delta: TokenDelta) -> bytes:
        assert delta.token is not None  # these routes ask for at least one token
        self._events_sent += 1
        response = StreamResponse(self._events_sent, self._token(delta.token, delta.text))
        if delta.token.top_ids:
            response.top_tokens = self._top_tokens(delta.token)
        if delta.finish_reason is not None:
            response.generated_text = self._generated_text(choice)
            if self._with_details:
                response.details = StreamDetails(
                    finish_reason=delta.finish_reason,
                    generated_tokens=len(choice.answer.deltas),
                    seed=_seed(choice),
                    input_length=len(choice.request.prompt_ids),
                )
        return event(response)

    def end(self) -> bytes:
        return b""

    def error(self, error: RequestError) -> bytes:
        return event(describe(error)[1])

    def _generated_text(self, choice: Choice) -> str:
        return self._prefix + choice.answer.text

    def _token_text(self, token_id: int, text: str) -> str:
        return self._special_tokens.get(token_id, text)

    def _details(self, choice: Choice) -> SequenceDetails:
        answer, request = choice.answer, choice.request
        assert answer.finish_reason is not None
        return SequenceDetails(
            finish_reason=answer.finish_reason,
            generated_tokens=len(answer.deltas),
            seed=_seed(choice),
            prefill=self._prefill(choice) if choice.first_answer.valid.request.score_prompt else [],
            tokens=[self._token(delta.token, delta.text) for delta in answer.deltas if delta.token],
            top_tokens=[self._top_tokens(token) for token in answer.tokens]
            if request.top_n_tokens
            else UNSET,
        )

    def _prefill(self, choice: Choice) -> list[PrefillToken]:
        return [
            PrefillToken(
                token.id,
                self._token_text(token.id, token.text),
                token.score.logprob if token.score else None,
            )
            for token in choice.first_answer.prompt_tokens()
        ]

    def _token(self, token: ScoredToken, text: str) -> Token:
        return Token(
            token.id, self._token_text(token.id, text), token.logprob, token.id in self._special_tokens
        )

    def _top_tokens(self, token: ScoredToken) -> list[Token]:
        return [
            self._token(ScoredToken(token_id, logprob), self._tokenizer.token_text(token_id))
            for token_id, logprob in zip(token.top_ids, token.top_logprobs, strict=True)
        ]


class IdReply(Reply):
    """The reply under SKIP_TOKENIZER_IN_TGI, in which every text is ids, those of special tokens too."""

    def _generated_text(self, choice: Choice) -> str:
        answer = format_ids(token.id for token in choice.answer.tokens)
        return f"{self._prefix},{answer}" if self._prefix else answer

    def _token_text(self, token_id: int, text: str) -> str:
        return str(token_id)


def _seed(choice: Choice) -> int | None:
    sampling = choice.request.sampling
    return sampling.seed if sampling.temperature else None
