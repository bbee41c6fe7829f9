"""What this process may use of the machine. A container's limits count, not the host's size."""

import ctypes
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us") + _limit("cpu/cpu.cfs_period_us")
    return min(allowed, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else allowed


def memory_bytes() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_limit("memory.max"), *_limit("memory/memory.limit_in_bytes")])


def _limit(name: str) -> list[int]:
    """The numbers in a cgroup file; none if it is missing or says that there is no limit."""
    try:
        words = (_CGROUP / name).read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def return_freed_memory() -> None:
    """glibc keeps freed blocks that lie between live ones. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
