"""Turns TGI's `parameters` into `Options`."""

from msgspec.structs import replace

from tgi_server.entrypoints.http.tgi.schema import Parameters
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.sampling import FILTERS, sampling_fields
from tgi_server.frontend.structured_output.formats import read_grammar
from tgi_server.protocol.errors import ValidationError

DIALECT = Dialect(
    prompt_field="inputs",
    length_field="max_new_tokens",
    top_n_field="top_n_tokens",
    truncate_field="truncate",
    min_new_tokens=1,
    strict_ranges=True,
)
ID_DIALECT = replace(DIALECT, text_is_ids=True)


def read_options(parameters: Parameters, *, stream: bool) -> Options:
    if stream and parameters.decoder_input_details:
        raise ValidationError("`decoder_input_details` is not supported when streaming")
    return Options(
        **sampling_fields(parameters, temperature=_temperature(parameters)),
        max_new_tokens=parameters.max_new_tokens,
        stop_mode="whole_token",
        stop=parameters.stop or (),
        top_n_tokens=parameters.top_n_tokens,
        truncate=parameters.truncate,
        score_prompt=bool(parameters.decoder_input_details),
        ignore_eos=bool(parameters.ignore_eos),
        watermark=bool(parameters.watermark),
        grammar=read_grammar(parameters.grammar, "grammar"),
        adapter_id=parameters.adapter_id,
        priority=parameters.priority or 0,
    )


def read_best_of(parameters: Parameters, limit: int, *, stream: bool) -> int:
    count = parameters.best_of
    if count is None or count == 1:
        return 1
    if stream:
        raise ValidationError("`best_of` != 1 is not supported when streaming")
    if not 1 <= count <= limit:
        raise ValidationError(f"`best_of` must be > 0 and <= {limit} (--max-best-of). Given: {count}")
    # As in TGI, a temperature of 1 passes here, though it does not turn sampling on.
    if _temperature(parameters) == 0 and parameters.temperature != 1:
        raise ValidationError("you must use sampling when `best_of` is > 1: set `do_sample`")
    if parameters.seed is not None:
        raise ValidationError("`seed` must not be set when `best_of` is > 1")
    return count


def _temperature(parameters: Parameters) -> float:
    """Returns 0 for a greedy request. A temperature or a filter turns sampling on; a penalty does not."""
    if parameters.temperature is not None and parameters.temperature != 1:
        return parameters.temperature
    has_filter = any(getattr(parameters, name) is not None for name in FILTERS) or parameters.min_p
    return 1.0 if parameters.do_sample or has_filter else 0.0
