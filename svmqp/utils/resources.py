"""The memory and CPU available to this process, including the limits of Linux cgroups of version 1 or 2."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
"""For versions 2 and 1: the limit file, the usage file, and the prefix of the hierarchical counts in memory.stat."""


def read_cgroup_free_bytes(root: Path = Path("/")) -> float:
    """Return the bytes left under the tightest limit. The page cache counts as free, because it can be evicted."""
    free_bytes = math.inf
    for directory in _generate_cgroup_directories("memory", root):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _read_file(directory / limit_file)
            if limit.isdecimal():
                fields = _read_file(directory / "memory.stat").split()
                counts = dict(zip(fields[::2], fields[1::2], strict=False))
                cached_bytes = sum(int(counts.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                used_bytes = max(int(_read_file(directory / usage_file) or 0) - cached_bytes, 0)
                free_bytes = min(free_bytes, int(limit) - used_bytes)
    return free_bytes


def read_cgroup_cpu_quota(root: Path = Path("/")) -> float:
    """Return the number of cores that may be busy on average, which may be fractional."""
    core_count = math.inf
    for directory in _generate_cgroup_directories("cpu", root):
        version1_values = _read_file(directory / "cpu.cfs_quota_us"), _read_file(directory / "cpu.cfs_period_us")
        quota, period = _read_file(directory / "cpu.max").split() or version1_values
        if quota.isdecimal() and period.isdecimal():  # "max" and -1 mean no limit
            core_count = min(core_count, int(quota) / int(period))
    return core_count


def _generate_cgroup_directories(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's group and its ancestors, whose limits also apply. A container may see its group as root."""
    for line in _read_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount_point = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount_point = root / "sys/fs/cgroup" / controller
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        yield from (mount_point / ancestor for ancestor in (group, *group.parents))


def _read_file(path: Path) -> str:
    """Return the stripped text, or "" if the file cannot be read."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def get_available_bytes() -> int:
    """Return the free memory, or less if a cgroup or an address-space limit allows less."""
    limits = [psutil.virtual_memory().available, read_cgroup_free_bytes()]
    process = psutil.Process()
    if hasattr(process, "rlimit") and (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        limits.append(address_limit - process.memory_info().vms)
    return max(int(min(limits)), 0)
