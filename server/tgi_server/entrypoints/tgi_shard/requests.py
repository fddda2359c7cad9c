"""Turns a request of TGI's router into a request to an `AsyncLLM`."""

from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec.structs import replace

from tgi_server.frontend.admission import RequestContext
from tgi_server.frontend.async_llm import AsyncLLM, Generation
from tgi_server.frontend.image_fetcher import MarkedPrompt
from tgi_server.frontend.images import extract_images
from tgi_server.frontend.options import Dialect, Grammar, Options
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.shard_wire import Version

# The id of the router's health probe, and of its batch.
LIVENESS_ID = 2**64 - 1

_GRAMMAR_TYPE_JSON = 1
_GRAMMAR_TYPE_REGEX = 2
_DIALECT = Dialect(
    prompt_field="inputs",
    length_field="max_new_tokens",
    top_n_field="top_n_tokens",
    unknown_adapter=(
        "`adapter_id` names none of the shard's LORA_ADAPTERS: leave it out, and set `model` to tgi or {base}"
    ),
    min_new_tokens=1,
    checks_grammar=False,  # the router streams nothing during a Prefill, so the slow part is the engine's
    isolates_failures=True,
)


def new_generation(llm: AsyncLLM, request: Any, version: Version, context: RequestContext) -> Generation:
    _refuse_unknown_fields(request)
    info, max_top_n = llm.model.info, llm.config.sampling.max_top_n_tokens
    if request.top_n_tokens > max_top_n:
        raise ValidationError(
            f"`top_n_tokens` must be <= {max_top_n}, the shard's MAX_TOP_N_TOKENS. "
            f"Given: {request.top_n_tokens}"
        )
    options = _options(request, info.max_input_tokens)
    if version == "v3" and not request.add_special_tokens:
        # This is a chat. The router passes its `model` as the adapter, and clients put any name there.
        options = replace(options, add_special_tokens=False, adapter_id=None, model=request.adapter_id)
    text_is_ids = llm.config.server.skip_tokenizer_in_tgi and request.id != LIVENESS_ID
    dialect = replace(_DIALECT, text_is_ids=text_is_ids)
    return llm.generate([_prompt(request, info.image_marker, info.image_refusal)], options, dialect, context)


def _prompt(request: Any, marker: str, refusal: str) -> MarkedPrompt:
    """Returns the text and its images, which the router sends as chunks or as data: URLs in `inputs`."""
    if chunks := request.input_chunks.chunks:
        text = "".join(marker if chunk.HasField("image") else chunk.text for chunk in chunks)
        sources = [chunk.image.data for chunk in chunks if chunk.HasField("image")]
    else:
        text, sources = extract_images(request.inputs, marker)
    if sources and not marker:
        raise ValidationError(f"Images are not supported, since {refusal}: send only text")
    for number, source in enumerate(sources, 1):
        if isinstance(source, str) and not source.lower().startswith("data:"):
            raise ValidationError(
                f"image {number} cannot be used: the router has not fetched it: send it as a data: URL"
            )
    return MarkedPrompt(text, sources)


def _options(request: Any, max_input_tokens: int) -> Options:
    parameters, stopping = request.parameters, request.stopping_parameters
    return Options(
        max_new_tokens=stopping.max_new_tokens,
        temperature=_temperature(parameters),
        top_k=parameters.top_k,
        top_p=parameters.top_p,
        typical_p=parameters.typical_p,
        repetition_penalty=parameters.repetition_penalty,
        frequency_penalty=parameters.frequency_penalty,
        seed=parameters.seed,
        stop=tuple(stopping.stop_sequences),
        stop_mode="whole_token",
        adapter_id=request.adapter_id,
        top_n_tokens=request.top_n_tokens,
        # Above the limit it cuts no prompt that could be served.
        truncate=request.truncate if 0 < request.truncate <= max_input_tokens else None,
        score_prompt=request.prefill_logprobs,
        ignore_eos=stopping.ignore_eos_token,
        watermark=parameters.watermark,
        grammar=_grammar(parameters),
    )


def _refuse_unknown_fields(request: Any) -> None:
    """Refuses a setting or a kind of input from a newer or a changed router: it could alter the answer."""
    inputs = request.input_chunks
    for message in (request, request.parameters, request.stopping_parameters, inputs, *inputs.chunks):
        for field in UnknownFieldSet(message):
            raise ValidationError(
                f"The shard does not know field {field.field_number} of `{message.DESCRIPTOR.name}`: "
                "leave that setting out, or use a router of TGI 2.3 to 3.3"
            )


def _temperature(parameters: Any) -> float:
    """Returns 0 for a greedy request. A temperature or a filter turns sampling on; a penalty does not."""
    neutral = (parameters.temperature, parameters.top_k, parameters.top_p, parameters.typical_p) == (
        1,
        0,
        1,
        1,
    )
    return 0.0 if neutral and not parameters.do_sample else parameters.temperature


def _grammar(parameters: Any) -> Grammar | None:
    if parameters.grammar_type == _GRAMMAR_TYPE_JSON:
        return Grammar("json", parameters.grammar, closed=True)
    if parameters.grammar_type == _GRAMMAR_TYPE_REGEX:
        return Grammar("regex", parameters.grammar)
    if parameters.grammar:
        raise ValidationError(f"`grammar_type` must be JSON or regex. Given: {parameters.grammar_type}")
    return None
