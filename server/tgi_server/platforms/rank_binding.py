"""Binds a rank to its accelerator or to its CPU cores. This must happen before torch is imported."""

import os

import psutil

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.config.parallel import RankInfo, choose_card
from tgi_server.platforms.cpu import host
from tgi_server.protocol.errors import ConfigError


def choose_gaudi(rank_info: RankInfo, config: Config) -> None:
    """Selects the rank's Gaudi card, and exports the rank variables that the Gaudi software reads."""
    if (card := choose_card(rank_info, config, "hpu")) is not None:
        # overrides an inherited value, which all ranks would share
        environment.export({"HLS_MODULE_ID": card})
    if rank_info.parallel.replica_size > 1:
        ranks = {
            "RANK": rank_info.rank,
            "LOCAL_RANK": rank_info.local_index,
            "WORLD_SIZE": rank_info.parallel.replica_size,
        }
        environment.export({name: str(number) for name, number in ranks.items()})


def choose_gpu(rank_info: RankInfo, config: Config) -> None:
    """Makes only the rank's own GPU visible to this process."""
    if (card := choose_card(rank_info, config, "cuda")) is not None:
        environment.export({"CUDA_VISIBLE_DEVICES": card})


def divide_cpu_threads(rank_info: RankInfo, config: Config) -> None:
    """Divides the CPU threads among this host's ranks, unless OMP_NUM_THREADS is already set."""
    if rank_info.local_count > 1 or config.parallel.device_ids:
        usable = len(os.sched_getaffinity(0))
        cores = min(usable, psutil.cpu_count(logical=False) or usable, host.core_quota() or usable)
        threads = max((len(config.parallel.device_ids) or cores) // rank_info.local_count, 1)
        environment.export({"OMP_NUM_THREADS": str(threads)}, override=False)


def pin_cores(rank_info: RankInfo, config: Config) -> None:
    """Pins a CPU rank to its part of the cores that --device-ids lists."""
    if not (core_ids := config.parallel.device_ids):
        return
    if not set(core_ids) <= (usable := os.sched_getaffinity(0)) or len(core_ids) < rank_info.local_count:
        raise ConfigError(
            f"On the CPU, --device-ids names processors, at least one for each of the "
            f"{rank_info.local_count} "
            f"ranks: choose from {', '.join(map(str, sorted(usable)))}."
        )
    cores_per_rank = len(core_ids) // rank_info.local_count
    os.sched_setaffinity(0, core_ids[rank_info.local_index * cores_per_rank :][:cores_per_rank])
