"""Counts the shapes that a server's steps need, and adds them to the store from time to time."""

import logging
import queue
import threading
import time
from typing import Any

import msgspec

from tgi_server.config.config import Config
from tgi_server.engine.step import Runner, RunnerWrapper, Step
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.planner.tuning.needs import Needs, binned
from tgi_server.planner.tuning.store import Store

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 3


def with_counting(runner: Runner, config: Config, plan: Plan) -> Runner:
    return _CountingRunner(runner, Store(config, plan), plan.limits.block_size)


class _CountingRunner(RunnerWrapper):
    def __init__(self, runner: Runner, store: Store, block_size: int) -> None:
        super().__init__(runner)
        self._store = store
        self._block_size = block_size
        self._unsaved: queue.SimpleQueue[Bucket] = queue.SimpleQueue()
        threading.Thread(target=self._keep_saving, name="shapes", daemon=True).start()

    def submit(self, step: Step) -> Any:
        self._unsaved.put(exact_need(step, self._block_size))
        return super().submit(step)

    def _keep_saving(self) -> None:
        has_warned = False
        while first := self._unsaved.get():
            time.sleep(_SAVE_SECONDS)
            needs = Needs(map(binned, [first, *(self._unsaved.get() for _ in range(self._unsaved.qsize()))]))
            try:
                with self._store.edit() as record:
                    needs.update(dict(record.needs))
                    record.needs = list(needs.items())
            except (OSError, msgspec.DecodeError) as error:
                if not has_warned:
                    logger.warning("The needed shapes cannot be saved in %s (%s).", self._store.path, error)
                has_warned = True


def exact_need(step: Step, block_size: int) -> Bucket:
    if step.bucket.kind == "decode":
        return Bucket("decode", len(step.chunks), sum([len(chunk.block_ids) for chunk in step.chunks]))
    context = sum(ceil_div(chunk.start, block_size) for chunk in step.chunks)
    return Bucket("prefill", step.bucket.tokens - step.padding_tokens, context)
