"""The bodies of TGI's own routes. A null parameter is an absent one."""

from msgspec import UNSET, Struct, UnsetType

from tgi_server.frontend.output_processor import FinishReason
from tgi_server.frontend.sampling import SamplingFields
from tgi_server.frontend.structured_output.formats import OutputFormat


class Parameters(SamplingFields, frozen=True, kw_only=True):
    max_new_tokens: int | None = None
    do_sample: bool | None = None
    stop: tuple[str, ...] | None = None
    truncate: int | None = None
    ignore_eos: bool | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: int | None = None
    best_of: int | None = None
    watermark: bool | None = None
    grammar: OutputFormat | None = None
    adapter_id: str | None = None
    priority: int | None = None


class GenerateRequest(Struct, kw_only=True):
    inputs: str
    # As in TGI, a request without the key samples, and one with an empty object is greedy.
    parameters: Parameters = Parameters(do_sample=True)
    model: str | None = None  # counts only if it names an adapter


class GenerateOrStreamRequest(GenerateRequest, kw_only=True):
    stream: bool = False


class Token(Struct, gc=False):
    id: int
    text: str
    logprob: float
    special: bool


class PrefillToken(Struct, gc=False):
    id: int
    text: str
    logprob: float | None


class SequenceDetails(Struct, kw_only=True):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | UnsetType = UNSET


class BestOfSequence(SequenceDetails, kw_only=True):
    generated_text: str


class Details(SequenceDetails, kw_only=True):
    best_of_sequences: list[BestOfSequence] | UnsetType = UNSET


class GenerateResponse(Struct):
    generated_text: str
    details: Details | UnsetType = UNSET


class StreamDetails(Struct, kw_only=True):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    input_length: int


class StreamResponse(Struct):
    index: int
    token: Token
    top_tokens: list[Token] | UnsetType = UNSET
    generated_text: str | None = None
    details: StreamDetails | None = None


class SimpleToken(Struct, gc=False):
    id: int
    text: str
    start: int
    stop: int
