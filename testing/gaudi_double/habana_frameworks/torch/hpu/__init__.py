import fcntl
import functools
import os
from pathlib import Path

from habana_frameworks import CARD
from habana_frameworks.torch import _placement, _runtime
from habana_frameworks.torch.hpu import graphs, metrics

__all__ = ["metrics"]

if _runtime.is_lazy():
    wrap_in_hpu_graph = graphs.wrap_in_hpu_graph


def is_available():
    return device_count() > 0


def device_count():
    return CARD.get("count", 1)


def is_initialized():
    return bool(_lazy_init.cache_info().currsize)


def init():
    if "init_error" in CARD:
        raise RuntimeError(CARD["init_error"])
    _lazy_init()


@functools.cache
def _lazy_init():
    if (card := _runtime.autoload().get("HLS_MODULE_ID")) and "TGI_HPU_SCRATCH" in os.environ:
        _hold(card)
    _placement.install()
    _runtime.Card().__enter__()


def _hold(card):
    """As the driver does, it refuses a card that another rank of this launcher holds."""
    lock = os.open(Path(os.environ["TGI_HPU_SCRATCH"], f"card{card}"), os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def get_device_name(device=None):
    init()
    return CARD.get("name", "GAUDI2")


def synchronize():
    init()
    _runtime.launch()


def mem_get_info(device=None):
    total = CARD.get("memory", 8 * 2**30)
    return total - max_memory_allocated(), total


def max_memory_allocated(device=None):
    return _runtime.totals["placed_bytes"]


# torch.compile looks these two up.
class Stream:
    def __init__(self, device=None, priority=0, **kwargs):
        raise NotImplementedError


class Event:
    def __init__(self, enable_timing=False):
        raise NotImplementedError
