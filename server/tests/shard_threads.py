"""Serves a request on tensor-parallel ranks, with threads in place of cards."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from small_models import run
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.layers import collectives
from tgi_server.model.parallel.planning import check_tensor_parallel, plan_ranks
from tgi_server.worker.worker import Worker


class Threads(collectives.OrderedCollectives):
    def __init__(self, count):
        self.own, self._values, self._barrier = threading.local(), [None] * count, threading.Barrier(count)

    def stack(self, values):
        self._values[self.own.rank] = values
        self._barrier.wait(60)
        stacked = torch.stack(self._values)
        self._barrier.wait(60)
        return stacked


def serve_in_shards(folder, shards, request, monkeypatch, splits_experts=False, **settings):
    """Each shard's outputs."""
    config = Config.from_settings(
        model_id=folder, warmup="off", max_total_tokens=128, max_batch_total_tokens=256, **settings
    )
    engine_config, engines = create_engine_config(config), []
    layout = ParallelLayout(tensor=shards, splits_experts=splits_experts)
    check_tensor_parallel(engine_config.checkpoint.model_config, config, engine_config.structure, layout)
    for rank_info in layout.rank_infos(0):
        plan = plan_ranks(config, engine_config.structure, engine_config.device.spec, rank_info)
        worker = Worker(engine_config._replace(plan=plan), rank_info)
        engines.append(create_engine(worker.engine_config, worker))
    monkeypatch.setattr(collectives, "_joined", threads := Threads(shards), raising=False)

    def serve(rank):
        threads.own.rank = rank
        return run(engines[rank], request)[0]

    with ThreadPoolExecutor(shards) as pool:
        return list(pool.map(serve, range(shards)))
