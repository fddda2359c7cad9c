"""Plans a pooling model: its buckets of rows and lengths, and its memory."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct

from tgi_server.config.config import Config
from tgi_server.planner.buckets import bucket_sizes
from tgi_server.planner.specs import DTYPE_BYTES, DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.pooling import PoolingTask

# Attention holds a score for each pair of an input's tokens, so a longer default would take much memory.
_LONGEST_DEFAULT = 8192
_LENGTH_MULTIPLE = 32  # of the buckets on a card
_MIN_QUESTION_TOKENS = 32
_MAX_ROWS = 256
_QUESTION_TOKENS, _QUESTION_ROWS = 384, 8  # the defaults for question answering
# A processor is no faster on more tokens than its caches hold. A card needs more to be busy.
_STEP_TOKENS_ON_HOST, _STEP_TOKENS = 1024, 8192
_FLOAT32 = 4
_LIVE_HIDDEN, _LIVE_WIDEST = 8, 3  # tensors of each width, at the peak of a layer
_GRAPH_WORKSPACES = 2  # this is an assumption, like the generator's reserve for graphs


class PoolingSpec(Struct, frozen=True, kw_only=True):
    """What the planner needs to know about a pooling model."""

    task: PoolingTask
    model_id: str
    model: ModelSpec
    heads: int
    default_tokens: int  # the longest input, by the checkpoint's files
    has_fused_attention: bool  # transformers can run it without a matrix of scores
    method: str  # how the result is made, for the plan's text


class PoolingPlan(Struct, frozen=True, kw_only=True):
    """A pooling model's buckets and memory. A step is some rows, each with one input, of one length."""

    spec: PoolingSpec
    device: DeviceSpec  # with this model's precision
    lengths: tuple[int, ...]
    rows: tuple[int, ...]
    step_tokens: int  # a step has at most this many, or one row

    @property
    def max_tokens(self) -> int:
        return self.lengths[-1]

    @property
    def keeps_scores(self) -> bool:
        return not (self.device.runs_any_shape and self.spec.has_fused_attention)

    @property
    def buckets(self) -> list[tuple[int, int]]:
        """Each pair of rows and length."""
        return [(rows, length) for length in self.lengths for rows in self.rows_for(length)]

    @property
    def weight_bytes(self) -> int:
        return self.device.weight_bytes(self.spec.model)

    @property
    def workspace_bytes(self) -> int:
        model, itemsize = self.spec.model, DTYPE_BYTES[self.device.activation_dtype]
        token = (_LIVE_HIDDEN * model.hidden_size + _LIVE_WIDEST * model.widest_activation) * itemsize
        pair = 1 + _FLOAT32 + self.keeps_scores * self.spec.heads * 2 * (itemsize + _FLOAT32)
        largest = max(self.rows_for(length)[-1] * length * (token + length * pair) for length in self.lengths)
        return largest * (1 + _GRAPH_WORKSPACES * ("prefill" in self.device.graph_kinds))

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.workspace_bytes

    def length_for(self, tokens: int) -> int:
        return self.lengths[bisect_left(self.lengths, tokens)]

    def rows_for(self, length: int, max_tokens: float | None = None) -> Sequence[int]:
        """Returns the row counts of the buckets of a length that have at most so many tokens, or one row."""
        tokens = self.step_tokens if max_tokens is None else min(self.step_tokens, max_tokens)
        return self.rows[: max(bisect_left(self.rows, tokens // length + 1), 1)]


def plan_pooling(config: Config, spec: PoolingSpec, device: DeviceSpec, *, is_alone: bool) -> PoolingPlan:
    """Plans one model. The token limits and bucket settings apply if it `is_alone`, as --model-id."""
    limits, settings = config.scheduler, config.buckets
    longest = _longest_input(config, spec, device, is_alone)
    max_rows = _QUESTION_ROWS if spec.task == "answer" else _MAX_ROWS
    step_tokens = _STEP_TOKENS_ON_HOST if device.computes_on_host else _STEP_TOKENS
    # Where nothing compiles, the lengths only keep a result independent of the other inputs in its step.
    multiple, spacing = (8, -3) if device.runs_any_shape else (_LENGTH_MULTIPLE, 0)
    lengths, is_minimal = None, False
    if is_alone:
        max_rows, is_minimal = limits.max_batch_size or max_rows, settings.minimal_buckets
        step_tokens = limits.max_batch_prefill_tokens or step_tokens
        multiple = settings.pad_sequence_to_multiple_of or multiple
        if not all(each.isdecimal() and 0 < int(each) <= longest for each in settings.prefill_buckets):
            raise ConfigError(f"--prefill-buckets must be plain lengths here, of at most {longest} tokens.")
        if settings.prefill_buckets or is_minimal:
            lengths = sorted({*map(int, settings.prefill_buckets), longest})
    rows = range(1, max_rows + 1) if device.runs_any_shape else bucket_sizes(max_rows, 1, 2)
    if is_minimal:
        rows = sorted({1, max(min(max_rows, step_tokens // longest), 1)})
    return PoolingPlan(
        spec=spec,
        device=device,
        lengths=tuple(lengths or bucket_sizes(longest, multiple, spacing)),
        rows=tuple(rows),
        step_tokens=step_tokens,
    )


def _longest_input(config: Config, spec: PoolingSpec, device: DeviceSpec, is_alone: bool) -> int:
    given = {"--max-pooling-tokens": config.pooling.max_pooling_tokens}
    if is_alone:
        limits = config.scheduler
        given = {
            "--max-input-tokens": limits.max_input_tokens,
            "--max-total-tokens": limits.max_total_tokens,
        } | given
    # The card's cosine and sine may be wrong above its largest angle, which a position could reach.
    positions = min(filter(None, (spec.model.max_positions, device.max_angle)), default=None)
    for flag, tokens in given.items():
        if tokens is None:
            continue
        if positions is not None and tokens > positions:
            if flag == "--max-pooling-tokens":  # it is for several models
                return positions
            raise ConfigError(
                f"{flag} is {tokens}, but {spec.model_id} has {positions} positions here: lower it."
            )
        if spec.task == "answer" and tokens < _MIN_QUESTION_TOKENS:
            raise ConfigError(
                f"{flag} must be from {_MIN_QUESTION_TOKENS} to {positions}, the model's positions."
            )
        return tokens
    default = _QUESTION_TOKENS if spec.task == "answer" else _LONGEST_DEFAULT
    return min(spec.default_tokens, default, positions or default)
