"""What the machine, or the container, really offers."""

from pathlib import Path

import psutil

# (limit, usage, statistics, the statistic of cache that can be dropped), for cgroups 2 and 1.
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
    free = psutil.virtual_memory().available
    for limit_file, usage_file, statistics_file, droppable in _MEMORY_FILES:
        try:
            limit, usage = (int((cgroup / name).read_text()) for name in (limit_file, usage_file))
            statistics = dict(map(str.split, (cgroup / statistics_file).read_text().splitlines()))
        except (OSError, ValueError):
            continue  # the other version of cgroups, or no limit
        free = min(free, limit - usage + int(statistics.get(droppable, 0)))
    return free


def core_quota(cgroup: Path = _CGROUP) -> int | None:
    """A container sees every core of its host, and threads beyond its quota only stall the others."""
    for names in _CPU_FILES:
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return max(1, quota // period)
    return None


def peak_resident_memory() -> int:
    # Not getrusage, whose figure a process inherits from the one that started it.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
