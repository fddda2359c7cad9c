"""Shapes that the operator chooses. The largest of each kind always stays, as it covers every step."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.planner.buckets import MAX_MODEL_BUCKETS, Bucket, Buckets, most_blocks, with_shapes
from tgi_server.planner.limits import Limits
from tgi_server.protocol.errors import ConfigError


def is_by_hand(config: Config) -> bool:
    return bool(
        config.buckets.prefill_buckets or config.buckets.decode_buckets or config.buckets.minimal_buckets
    )


def chosen_by_hand(planned: Buckets, config: Config, limits: Limits) -> Buckets:
    if not is_by_hand(config):
        return planned
    prefill = [
        *_read(config.buckets.prefill_buckets, planned.prefill[-1], lambda _: planned.prefill[-1].blocks)
    ]
    decode = [
        *_read(config.buckets.decode_buckets, planned.decode[-1], lambda rows: most_blocks(limits, rows))
    ]
    keeps_planned = not config.buckets.minimal_buckets
    chosen = with_shapes(
        planned,
        [*(prefill or planned.prefill * keeps_planned), *(decode or planned.decode * keeps_planned)],
    )
    if (count := len(chosen.prefill + chosen.decode)) > MAX_MODEL_BUCKETS:
        raise ConfigError(
            f"--prefill-buckets and --decode-buckets make {count} shapes with the planned ones, and "
            f"{MAX_MODEL_BUCKETS} is the most: give fewer, or add --minimal-buckets."
        )
    if keeps_planned and not decode:
        return chosen
    rows = {shape.tokens for shape in (*chosen.decode, planned.sample[-1])}
    return replace(chosen, sample=tuple(Bucket("sample", count) for count in sorted(rows)))


def _read(entries: tuple[str, ...], largest: Bucket, all_blocks: Callable[[int], int]) -> Iterator[Bucket]:
    for entry in entries:
        size, _, blocks = entry.partition("x")
        shape = Bucket(largest.kind, int(size), int(blocks) if blocks else all_blocks(int(size)))
        least_blocks = shape.tokens if shape.kind == "decode" else 0
        if shape.tokens > largest.tokens or not least_blocks <= shape.blocks <= largest.blocks:
            raise ConfigError(
                f"--{largest.kind}-buckets cannot have {entry}: the limits allow sizes up to "
                f"{largest.tokens}, with {least_blocks} to {largest.blocks} blocks."
            )
        yield shape
