"""Gives a rank its card, or its part of the processors. It comes before torch is imported."""

import os

import psutil

from tgi_server.config import environment
from tgi_server.config.cards import card_of
from tgi_server.config.config import Config
from tgi_server.config.parallel import RankInfo
from tgi_server.platforms.cpu import host
from tgi_server.protocol.errors import ConfigError


def choose_gaudi(rank_info: RankInfo, config: Config) -> None:
    if (card := card_of(rank_info, config, "hpu")) is not None:
        environment.export({"HLS_MODULE_ID": card})  # an inherited one would put all ranks on one card
    if rank_info.mesh.replica_size > 1:
        ranks = {
            "RANK": rank_info.rank,
            "LOCAL_RANK": rank_info.local_index,
            "WORLD_SIZE": rank_info.mesh.replica_size,
        }
        environment.export({name: str(number) for name, number in ranks.items()})


def choose_gpu(rank_info: RankInfo, config: Config) -> None:
    if (card := card_of(rank_info, config, "cuda")) is not None:
        environment.export({"CUDA_VISIBLE_DEVICES": card})


def share_threads(rank_info: RankInfo, config: Config) -> None:
    if rank_info.local_count > 1 or config.parallel.device_ids:
        usable = len(os.sched_getaffinity(0))
        cores = min(usable, psutil.cpu_count(logical=False) or usable, host.core_quota() or usable)
        threads = max((len(config.parallel.device_ids) or cores) // rank_info.local_count, 1)
        environment.export({"OMP_NUM_THREADS": str(threads)}, override=False)


def pin_cores(rank_info: RankInfo, config: Config) -> None:
    """On the CPU, --device-ids names processors."""
    if not (named := config.parallel.device_ids):
        return
    if not set(named) <= (usable := os.sched_getaffinity(0)) or len(named) < rank_info.local_count:
        raise ConfigError(
            f"On the CPU, --device-ids names processors, at least one for each of the "
            f"{rank_info.local_count} "
            f"ranks: choose from {', '.join(map(str, sorted(usable)))}."
        )
    each = len(named) // rank_info.local_count
    os.sched_setaffinity(0, named[rank_info.local_index * each :][:each])
