"""What chat and completions have in common: most options, the envelope, and a stream's end."""

import time
import uuid
from typing import TypeVar

from msgspec import UNSET

from tgi_protocol import VERSION
from tgi_protocol.errors import RequestError
from tgi_router.errors import describe, refuse_unsupported, require_one
from tgi_router.event_stream import event
from tgi_router.generation import Generation
from tgi_router.openai.errors import error_envelope
from tgi_router.openai.schema import Envelope, SharedRequest, Usage
from tgi_text.answer import Ending
from tgi_text.options import Options
from tgi_text.tokenizer import TextTokenizer

ChoiceT = TypeVar("ChoiceT")

FINISH_REASONS: dict[Ending | None, str | None] = {
    None: None,
    "length": "length",
    "eos_token": "stop",
    "stop_sequence": "stop",
}

_DONE = b"data: [DONE]\n\n"
_FINGERPRINT = f"{VERSION}-native"


def read_options(
    body: SharedRequest, *, max_tokens: int | None, top_n_tokens: int | None, score_prompt: bool = False
) -> Options:
    require_one("n", body.n)
    require_one("best_of", body.best_of)
    refuse_unsupported(
        logit_bias=body.logit_bias,
        response_format=body.response_format not in (None, {"type": "text"}),
        grammar=body.grammar is not None,
        watermark=body.watermark,
        adapter_id=body.adapter_id,
    )
    return Options(
        max_new_tokens=max_tokens,
        temperature=1.0 if body.temperature is None else body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        typical_p=body.typical_p,
        repetition_penalty=None if body.repetition_penalty is UNSET else body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        seed=body.seed,
        stop=(body.stop,) if isinstance(body.stop, str) else body.stop or (),
        top_n_tokens=top_n_tokens,
        score_prompt=score_prompt,
        ignore_eos=bool(body.ignore_eos),
    )


def token_label(tokenizer: TextTokenizer, token_id: int) -> str:
    """Part of a character is spelled in bytes, as OpenAI does, so that such tokens stay distinct."""
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Reply:
    """A route's reply, less its choices."""

    def __init__(self, generation: Generation, body: SharedRequest, *, id_prefix: str, kind: str) -> None:
        self._generation = generation
        self._include_usage = body.stream_options is not None and body.stream_options.include_usage
        self._id = f"{id_prefix}-{uuid.uuid4().hex}"
        self._kind = kind
        self._created = int(time.time())
        self._model = generation.info.model_id

    def end(self) -> bytes:
        return (event(self._envelope([], self._usage())) if self._include_usage else b"") + _DONE

    def error(self, error: RequestError) -> bytes:
        return event(error_envelope(*describe(error))) + _DONE

    def _envelope(self, choices: list[ChoiceT], usage: Usage | None = None) -> Envelope[ChoiceT]:
        return Envelope(self._id, self._kind, self._created, self._model, _FINGERPRINT, choices, usage)

    def _usage(self) -> Usage:
        prompt_tokens = sum(len(choice.request.prompt_ids) for choice in self._generation.choices)
        completion_tokens = sum(len(choice.answer.pieces) for choice in self._generation.choices)
        return Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens)
