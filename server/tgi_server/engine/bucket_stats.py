"""Records the sizes of a server's steps, from which `plan --tune` fits the buckets to the traffic."""

import logging
import queue
import threading
import time

import msgspec

from tgi_server.config.config import Config
from tgi_server.engine.step import Step
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.planner import Plan
from tgi_server.planner.tuning import StepHistogram, TuningStore, bin_step_size

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 3


class BucketStats:
    """Counts steps by their unpadded size, and adds the counts to the store on a thread of its own."""

    def __init__(self, config: Config, plan: Plan) -> None:
        self._store = TuningStore(config, plan)
        self._unsaved: queue.SimpleQueue[Bucket] = queue.SimpleQueue()
        threading.Thread(target=self._keep_saving, name="bucket stats", daemon=True).start()

    def count(self, step: Step) -> None:
        assert step.unpadded is not None
        if not step.unpadded.drafts:  # the buckets that verify drafts are not tuned
            self._unsaved.put(step.unpadded)

    def _keep_saving(self) -> None:
        has_warned = False
        while first := self._unsaved.get():
            time.sleep(_SAVE_SECONDS)
            needs = StepHistogram(
                map(bin_step_size, [first, *(self._unsaved.get() for _ in range(self._unsaved.qsize()))])
            )
            try:
                with self._store.edit() as record:
                    needs.update(dict(record.needs))
                    record.needs = list(needs.items())
            except (OSError, msgspec.DecodeError) as error:
                if not has_warned:
                    logger.warning("Bucket statistics cannot be saved in %s (%s).", self._store.path, error)
                has_warned = True
