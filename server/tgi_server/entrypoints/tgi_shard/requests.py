"""A router's request, turned into the engine's."""

import itertools
import sys
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.engine.plugin import RemoteCalls
from tgi_server.entrypoints.tgi_shard.inputs import InputReader
from tgi_server.frontend.options import Dialect, Grammar, Options
from tgi_server.frontend.structured_output.grammar import translate_grammar
from tgi_server.frontend.validation import Validator, ValidRequest
from tgi_server.protocol.adapters import FINE_TUNED_PREFIX
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import EngineInfo
from tgi_server.protocol.shard_wire import Version

# The id of the router's health probe, and of its batch.
LIVENESS_ID = 2**64 - 1

_GRAMMAR_TYPE_JSON = 1
_GRAMMAR_TYPE_REGEX = 2
_DIALECT = Dialect(
    prompt_field="inputs",
    length_field="max_new_tokens",
    top_n_field="top_n_tokens",
    min_new_tokens=1,
    keep_stop=True,
)


class RequestReader:
    """Safe to share between threads."""

    def __init__(self, info: EngineInfo, config: Config, calls: RemoteCalls) -> None:
        # The router has counted the stop strings, by a limit that the shard is not told.
        self._validator = Validator.for_engine(info, config.with_settings(max_stop_sequences=sys.maxsize))
        self._info = info
        self._config = config
        self._inputs = InputReader(info.image_token, config, calls)
        # The router's ids will not do: it starts again from 0, and all its probes share one.
        self._ids = itertools.count()
        self.tokenizer = self._validator.tokenizer

    def read(self, request: Any, version: Version, traceparent: str | None) -> ValidRequest:
        _refuse_unknown_fields(request)
        is_chat = version == "v3" and not request.add_special_tokens
        # The router passes OpenAI's `model` as the adapter, and chat clients put any name there.
        adapter = self._info.adapters.get(request.adapter_id, "")
        is_any_name = is_chat and not (
            self._info.adapters or request.adapter_id.startswith(FINE_TUNED_PREFIX)
        )
        is_base = is_any_name or request.adapter_id in ("", self._info.model_id)
        if not (adapter or is_base):
            raise ValidationError(
                "`adapter_id` names none of the shard's LORA_ADAPTERS: leave it out, "
                f"and set `model` to tgi or {self._info.model_id}"
            )
        if request.top_n_tokens > self._config.sampling.max_top_n_tokens:
            raise ValidationError(
                f"`top_n_tokens` must be <= {self._config.sampling.max_top_n_tokens}, "
                "the shard's MAX_TOP_N_TOKENS. "
                f"Given: {request.top_n_tokens}"
            )
        text_is_ids = self._config.server.skip_tokenizer_in_tgi and request.id != LIVENESS_ID
        text, images = self._inputs.read(request)
        options = replace(_options(request, self._info.max_input_tokens), add_special_tokens=not is_chat)
        dialect = replace(_DIALECT, text_is_ids=text_is_ids)
        valid = self._validator.validate(next(self._ids), text, options, dialect, images, with_grammar=False)
        grammar = None
        if options.grammar is not None:
            if obstacle := self._validator.limits.grammar_obstacle:
                raise ValidationError(f"`grammar` is not supported, as {obstacle}")
            # The router streams nothing during this call, so the slow part is left to the engine.
            grammar = translate_grammar(options.grammar)
        request = replace(valid.request, traceparent=traceparent, grammar=grammar)
        return replace(valid, request=request, prompt_text=None).with_adapter(adapter)


def _options(request: Any, max_input_tokens: int) -> Options:
    choosing, stopping = request.parameters, request.stopping_parameters
    return Options(
        max_new_tokens=stopping.max_new_tokens,
        temperature=_temperature(choosing),
        top_k=choosing.top_k,
        top_p=choosing.top_p,
        typical_p=choosing.typical_p,
        repetition_penalty=choosing.repetition_penalty,
        frequency_penalty=choosing.frequency_penalty,
        seed=choosing.seed,
        stop=tuple(stopping.stop_sequences),
        top_n_tokens=request.top_n_tokens,
        # Above the limit it cuts no prompt that could be served.
        truncate=request.truncate if 0 < request.truncate <= max_input_tokens else None,
        score_prompt=request.prefill_logprobs,
        ignore_eos=stopping.ignore_eos_token,
        watermark=choosing.watermark,
        grammar=_grammar(choosing),
    )


def _refuse_unknown_fields(request: Any) -> None:
    """A newer or a changed router may send a setting, or a kind of input, that would alter the answer."""
    inputs = request.input_chunks
    for message in (request, request.parameters, request.stopping_parameters, inputs, *inputs.chunks):
        for field in UnknownFieldSet(message):
            raise ValidationError(
                f"The shard does not know field {field.field_number} of `{message.DESCRIPTOR.name}`: "
                "leave that setting out, or use a router of TGI 2.3 to 3.3"
            )


def _temperature(choosing: Any) -> float:
    """Any setting that only sampling uses turns it on. A seed or a penalty does not."""
    neutral = (choosing.temperature, choosing.top_k, choosing.top_p, choosing.typical_p) == (1, 0, 1, 1)
    return 0.0 if neutral and not choosing.do_sample else choosing.temperature


def _grammar(choosing: Any) -> Grammar | None:
    if choosing.grammar_type == _GRAMMAR_TYPE_JSON:
        return Grammar("json", choosing.grammar, closed=True)
    if choosing.grammar_type == _GRAMMAR_TYPE_REGEX:
        return Grammar("regex", choosing.grammar)
    if choosing.grammar:
        raise ValidationError(f"`grammar_type` must be JSON or regex. Given: {choosing.grammar_type}")
    return None
