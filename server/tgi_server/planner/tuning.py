"""Bucket tuning: a server stores a histogram of its step sizes, and `plan --tune` fits buckets to it."""

import contextlib
import fcntl
import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.paths import configured_cache
from tgi_server.planner.buckets import (
    MAX_MODEL_BUCKETS,
    Bucket,
    bucket_multiples,
    has_manual_buckets,
    replace_buckets,
)
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.utils.atomic_files import write_atomically

logger = logging.getLogger(__name__)


class TuningRecord(msgspec.Struct, kw_only=True):
    """The content of a tuning file. The field names are a stored format."""

    format_version: Literal[1] = 1
    needs: list[tuple[Bucket, int]] = []  # the histogram of step sizes
    tuned: list[Bucket] | None = None  # omits the two largest, which follow from each launch's limits


class TuningStore:
    """The tuning file in the compile cache for one model, device, block size and pair of bucket multiples."""

    def __init__(self, config: Config, plan: Plan) -> None:
        folder = Path(config.model.model_id)
        model = str(folder.resolve()) if folder.is_dir() else config.model.model_id
        sizes = plan.device.attends_in_place, plan.limits.block_size, bucket_multiples(config, plan.limits)
        name = hashlib.sha256(repr((model, plan.device.name, sizes)).encode(errors="replace")).hexdigest()
        self.path = configured_cache(config) / "shapes" / f"{name[:24]}.json"

    def read(self) -> TuningRecord:
        """Returns the record, which is empty if there is no file.

        Raises OSError, or msgspec's DecodeError for a file that is damaged or from a later release.
        """
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=TuningRecord)
        except (FileNotFoundError, NotADirectoryError):
            return TuningRecord()

    @contextlib.contextmanager
    def edit(self) -> Iterator[TuningRecord]:
        """Yields the record and then writes it back, under a lock because replicas may share the folder."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            record = self.read()
            yield record
            write_atomically(self.path, msgspec.json.encode(record))


def with_tuned_buckets(plan: Plan, config: Config) -> Plan:
    """Returns `plan` with the stored tuned buckets, if there are any and they apply."""
    if not config.buckets.tuned_shapes or plan.model.uses_fallback or has_manual_buckets(config):
        return plan
    store = TuningStore(config, plan)
    try:
        tuned = store.read().tuned
    except (OSError, msgspec.DecodeError) as error:
        logger.warning("%s cannot be read (%s), so the buckets are not tuned. Delete it.", store.path, error)
        return plan
    if tuned is None:
        return plan
    logger.info("Using the tuned buckets in %s; --tuned-shapes false ignores them.", store.path)
    return replace(plan, buckets=replace_buckets(plan.buckets, tuned[: MAX_MODEL_BUCKETS - 2], plan.limits))


# How many steps had each unpadded size.
StepHistogram = Counter[Bucket]


def bin_step_size(step: Bucket) -> Bucket:
    """Rounds a step's size up to a few significant bits, which bounds the histogram and the search."""

    def round_up(size: int, bits: int) -> int:
        unit = 1 << max(size.bit_length() - bits, 0)
        return ceil_div(size, unit) * unit

    blocks = round_up(step.blocks, 4)
    sliced = max(blocks - round_up(step.gathered, 2), 0) if step.sliced else 0
    return Bucket(step.kind, round_up(step.tokens, 5), blocks, sliced, step.shared)
