"""What chat and completions have in common: most options, the envelope, and a stream's end."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import json_response
from tgi_server.entrypoints.http.error_responses import error_envelope
from tgi_server.entrypoints.http.errors import describe
from tgi_server.entrypoints.http.openai.schema import (
    BaseChoice,
    CompletionTokensDetails,
    Envelope,
    PromptTokensDetails,
    RankedLogprob,
    SharedRequest,
    StreamOptions,
    Usage,
)
from tgi_server.entrypoints.http.responses import build_reply, event, final_headers
from tgi_server.frontend.async_llm import Choice, Generation
from tgi_server.frontend.beams import check_beam_fields
from tgi_server.frontend.options import Options
from tgi_server.frontend.output_processor import FinishReason, TokenDelta
from tgi_server.frontend.request_fields import changed_fields
from tgi_server.frontend.sampling import sampling_fields
from tgi_server.frontend.structured_output.formats import requested_grammar
from tgi_server.frontend.tokenizer import TextTokenizer
from tgi_server.protocol.errors import RequestError, ValidationError
from tgi_server.protocol.messages import Beams, ScoredToken
from tgi_server.utils.version import VERSION

ChoiceT = TypeVar("ChoiceT")

FINISH_REASONS: dict[FinishReason | None, str | None] = {
    None: None,
    "length": "length",
    "eos_token": "stop",
    "stop_sequence": "stop",
}

MAX_CHOICES = 128

_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,17}")
_DONE = b"data: [DONE]\n\n"
_FINGERPRINT = f"{VERSION}-native"


def read_options(
    body: SharedRequest, *, max_tokens: int | None, top_n_tokens: int | None, score_prompt: bool = False
) -> Options:
    n, best_of = _read_counts(body)
    beams = _read_beams(body, best_of)
    if body.prompt_logprobs is not None and body.stream:
        raise ValidationError("`prompt_logprobs` is not supported when streaming")
    return Options(
        **sampling_fields(body, temperature=0.0 if beams else body.temperature),
        max_new_tokens=max_tokens,
        min_tokens=body.min_tokens or 0,
        n=n,
        best_of=best_of,
        beams=beams,
        # Clients send an empty string for no stop string.
        stop=tuple(filter(None, (body.stop,) if isinstance(body.stop, str) else body.stop or ())),
        stop_token_ids=body.stop_token_ids or (),
        stop_mode="include" if body.include_stop_str_in_output else "exclude",
        truncate=body.truncate_prompt_tokens,
        skip_special_tokens=body.skip_special_tokens is not False,
        add_special_tokens=body.add_special_tokens,
        cache_salt=body.cache_salt,
        priority=body.priority or 0,
        top_n_tokens=top_n_tokens,
        prompt_top_n_tokens=body.prompt_logprobs,
        score_prompt=score_prompt or body.prompt_logprobs is not None,
        ignore_eos=bool(body.ignore_eos),
        logit_bias=_logit_bias(body.logit_bias),
        allowed_token_ids=body.allowed_token_ids or (),
        bad_words=body.bad_words or (),
        watermark=bool(body.watermark),
        grammar=requested_grammar(body),
        adapter_id=body.adapter_id,
        model=body.model,
    )


def _read_counts(body: SharedRequest) -> tuple[int, int]:
    """Returns how many choices each prompt gets, and how many are generated to pick them from."""
    n = 1 if body.n is None else body.n
    if not 1 <= n <= MAX_CHOICES:
        raise ValidationError(f"`n` must be >= 1 and <= {MAX_CHOICES}. Given: {n}")
    # Some clients always send 1, which was OpenAI's default.
    best_of = n if body.best_of is None or body.best_of in (0, 1) else body.best_of
    if not n <= best_of <= MAX_CHOICES:
        raise ValidationError(f"`best_of` must be >= `n` and <= {MAX_CHOICES}. Given: {best_of}")
    if best_of > n and body.stream:
        raise ValidationError("`best_of` above `n` is not supported when streaming")
    return n, best_of


def _read_beams(body: SharedRequest, width: int) -> Beams | None:
    if not body.use_beam_search and body.length_penalty is None:
        return None
    length_penalty = 1.0 if body.length_penalty is None else body.length_penalty
    check_beam_fields(
        changed_fields(asdict(body)),
        uses_beams=bool(body.use_beam_search),
        temperature=body.temperature or 0.0,
        length_penalty=length_penalty,
    )
    return Beams(width=width, length_penalty=length_penalty) if body.use_beam_search else None


def _logit_bias(biases: dict[str, float] | list[float] | None) -> dict[int, float] | None:
    if not biases:
        return None
    if isinstance(biases, list):
        raise ValidationError('`logit_bias` must map token ids to biases, as in {"504": -100}. Given: a list')
    for key in biases:
        if not _TOKEN_ID.fullmatch(key):
            raise ValidationError(f"`logit_bias` must have token ids as its keys. Given: {key[:40]!r}")
    return {int(key): bias for key, bias in biases.items()}


def token_label(tokenizer: TextTokenizer, token_id: int) -> str:
    """Returns a token's text. Part of a character is spelled in bytes, as OpenAI does, to stay distinct."""
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def top_tokens(token: ScoredToken, count: int | None) -> list[tuple[int, float]]:
    """Returns the ids and the log-probabilities of the likeliest tokens at a token's position."""
    return list(zip(token.top_ids[: count or 0], token.top_logprobs, strict=False))


class Reply(ABC):
    """Writes a /v1 reply, whole or as events. A subclass writes its choices."""

    _has_one_prompt = True  # vLLM's fields about the prompt then go in the envelope, and else in each choice

    def __init__(self, generation: Generation, body: SharedRequest, *, id_prefix: str, kind: str) -> None:
        self._generation = generation
        self._body = body
        streaming = body.stream_options or StreamOptions()
        self._include_usage = streaming.include_usage
        self._has_running_usage = streaming.include_usage and streaming.continuous_usage_stats
        self._has_plain_events = not (self._has_running_usage or body.return_token_ids)
        self._streamed_tokens = Counter[Choice]()
        self._id = f"{id_prefix}-{uuid.uuid4().hex}"
        self._kind = kind
        self._created = int(time.time())
        self._model = generation.model_name
        # All of a stream's events share the envelope, so it is encoded once. JSON never has a raw NUL.
        self._event_head, self._event_tail = event(self._envelope([Raw(b"\0")])).split(b"\0")

    async def complete(self, *, echoes_prompt: bool = False) -> Response:
        """Runs the generation to its end, and returns the reply that is not streamed."""
        generation = self._generation
        await generation.complete()

        def build() -> Response:
            return json_response(self._finished(), headers=final_headers(generation))

        lists_prompt = echoes_prompt or generation.options.score_prompt
        echoed = generation.options.n * generation.prompt_tokens if lists_prompt else 0
        return await build_reply(generation.generated_tokens + echoed, build)

    def _finished(self) -> Envelope[Raw]:
        """Returns the whole reply of a generation that has ended."""
        # Encoding holds the interpreter lock, so the choices are encoded one by one.
        choices = self._generation.choices
        encoded = [Raw(msgspec.json.encode(self._whole_with_extras(choice))) for choice in choices]
        envelope = self._envelope(encoded, self._usage())
        return replace(envelope, **self._prompt_fields(choices[0])) if self._has_one_prompt else envelope

    @abstractmethod
    def whole(self, choice: Choice) -> BaseChoice:
        """Returns a choice that has ended, in the route's form."""

    def end(self) -> bytes:
        return (event(self._envelope([], self._usage())) if self._include_usage else b"") + _DONE

    def error(self, error: RequestError) -> bytes:
        return event(error_envelope(*describe(error))) + _DONE

    def _whole_with_extras(self, choice: Choice) -> BaseChoice:
        whole = self.whole(choice)
        whole.stop_reason = choice.answer.stop_reason
        if self._body.return_token_ids:
            whole.token_ids = choice.generated_ids()
        return whole if self._has_one_prompt else replace(whole, **self._prompt_fields(choice))

    def _event(self, choice: Choice, delta: TokenDelta, part: BaseChoice, *, is_last: bool = True) -> bytes:
        """Returns a part of a choice as an event. Of one token's parts, the last has vLLM's fields."""
        if delta.finish_reason is not None and is_last:
            part.stop_reason = choice.answer.stop_reason
        if self._has_plain_events:
            return self._event_head + msgspec.json.encode(part) + self._event_tail
        prompt_fields = {} if choice in self._streamed_tokens else self._prompt_fields(choice)
        token_ids = [delta.token.id] if delta.token and is_last else []
        self._streamed_tokens[choice] += len(token_ids)
        if self._body.return_token_ids:
            part.token_ids = token_ids
        usage = None
        if self._has_running_usage:
            counts = len(choice.request.prompt_ids), self._streamed_tokens[choice]
            usage = Usage(*counts, sum(counts))
        if self._has_one_prompt:
            return event(replace(self._envelope([part], usage), **prompt_fields))
        return event(self._envelope([replace(part, **prompt_fields)], usage))

    def _prompt_fields(self, choice: Choice) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = choice.request.prompt_ids
        if self._body.prompt_logprobs is not None:
            scores = (token.score for token in choice.first_answer.prompt_tokens())
            fields["prompt_logprobs"] = [score and self._ranked(score) for score in scores]
        return fields

    def _ranked(self, score: ScoredToken) -> dict[int, RankedLogprob]:
        ranks = {token_id: rank for rank, token_id in enumerate(score.top_ids, 1)}
        return {
            token_id: RankedLogprob(
                logprob, ranks.get(token_id), self._generation.tokenizer.token_text(token_id)
            )
            for token_id, logprob in (
                (score.id, score.logprob),
                *top_tokens(score, self._body.prompt_logprobs),
            )
        }

    def _label(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return token_label(self._generation.tokenizer, token_id)

    def _envelope(self, choices: list[ChoiceT], usage: Usage | None = None) -> Envelope[ChoiceT]:
        return Envelope(self._id, self._kind, self._created, self._model, _FINGERPRINT, choices, usage)

    def _usage(self) -> Usage:
        prompt_tokens = self._generation.prompt_tokens
        completion_tokens = self._generation.generated_tokens
        return Usage(
            prompt_tokens,
            completion_tokens,
            prompt_tokens + completion_tokens,
            PromptTokensDetails(self._generation.cached_tokens),
            CompletionTokensDetails(self._generation.reasoning_tokens),
        )
