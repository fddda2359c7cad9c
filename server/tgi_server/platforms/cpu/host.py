"""Reads the memory and CPU limits of the host, including those of a container's cgroup."""

import contextlib
from pathlib import Path

import psutil

# For cgroups v2 and v1: the limit file, the usage file, the statistics file, and the statistic that counts
# reclaimable page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)
_CPU_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_CGROUP = Path("/sys/fs/cgroup")


def free_memory(cgroup: Path = _CGROUP) -> int:
    """Returns the bytes of memory that can still be allocated, within any cgroup limit."""
    free = psutil.virtual_memory().available
    for limit_file, usage_file, statistics_file, reclaimable in _MEMORY_FILES:
        try:
            limit, usage = (int((cgroup / name).read_text()) for name in (limit_file, usage_file))
            statistics = dict(map(str.split, (cgroup / statistics_file).read_text().splitlines()))
        except (OSError, ValueError):
            continue  # the other version of cgroups, or no limit
        free = min(free, limit - usage + int(statistics.get(reclaimable, 0)))
    return free


def total_memory(cgroup: Path = _CGROUP) -> int:
    """Returns the bytes of the host's memory, or the cgroup's limit if that is lower."""
    total = psutil.virtual_memory().total
    for limit_file, *_ in _MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):  # the other version of cgroups, or no limit
            total = min(total, int((cgroup / limit_file).read_text()))
    return total


def core_quota(cgroup: Path = _CGROUP) -> int | None:
    """Returns the cgroup's CPU quota in whole cores, or None if there is none.

    A container sees every core of its host, but threads beyond its quota only stall the others.
    """
    for names in _CPU_FILES:
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return max(1, quota // period)
    return None


def peak_resident_memory() -> int:
    """Returns the peak resident memory of this process, in bytes."""
    # getrusage is unsuitable, because a process inherits its parent's peak there.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
