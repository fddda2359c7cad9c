"""Gives a rank its card, or its part of the processors. It comes before torch is imported."""

import os

import psutil

from tgi_protocol import environment
from tgi_protocol.cards import card_of
from tgi_protocol.config import Config
from tgi_protocol.errors import ConfigError
from tgi_protocol.mesh import Seat
from tgi_server.devices.cpu import host


def choose_gaudi(seat: Seat, config: Config) -> None:
    if (card := card_of(seat, config, "hpu")) is not None:
        environment.export({"HLS_MODULE_ID": card})  # an inherited one would put all ranks on one card
    if seat.mesh.replica_size > 1:
        ranks = {"RANK": seat.rank, "LOCAL_RANK": seat.local_index, "WORLD_SIZE": seat.mesh.replica_size}
        environment.export({name: str(number) for name, number in ranks.items()})


def choose_gpu(seat: Seat, config: Config) -> None:
    if (card := card_of(seat, config, "cuda")) is not None:
        environment.export({"CUDA_VISIBLE_DEVICES": card})


def share_threads(seat: Seat, config: Config) -> None:
    if seat.local_count > 1 or config.device_ids:
        usable = len(os.sched_getaffinity(0))
        cores = min(usable, psutil.cpu_count(logical=False) or usable, host.core_quota() or usable)
        threads = max((len(config.device_ids) or cores) // seat.local_count, 1)
        environment.export({"OMP_NUM_THREADS": str(threads)}, override=False)


def pin_cores(seat: Seat, config: Config) -> None:
    """On the CPU, --device-ids names processors."""
    if not (named := config.device_ids):
        return
    if not set(named) <= (usable := os.sched_getaffinity(0)) or len(named) < seat.local_count:
        raise ConfigError(
            f"On the CPU, --device-ids names processors, at least one for each of the {seat.local_count} "
            f"ranks: choose from {', '.join(map(str, sorted(usable)))}."
        )
    each = len(named) // seat.local_count
    os.sched_setaffinity(0, named[seat.local_index * each :][:each])
