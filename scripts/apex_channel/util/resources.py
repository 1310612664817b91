"""How many cores and how much memory this process may use, within its cgroups' limits."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

GB = 10**9
ROOT = Path("/")


def cores(root: Path = ROOT) -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu", root):
        in_v1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        limit = _read(group / "cpu.max") or in_v1
        if match := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", limit):
            counts.append(math.ceil(int(match[1]) / int(match[2])))
    return min(counts)


def available_memory(root: Path = ROOT) -> float:
    """In bytes. The page cache counts as free, since the kernel gives it up."""
    amounts = [math.inf]
    if match := re.search(r"^MemAvailable: +(\d+) kB", _read(root / "proc/meminfo"), re.M):
        amounts.append(int(match[1]) * 1024)
    for group in _cgroups("memory", root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = re.search(r"^(?:anon|total_rss) (\d+)", _read(group / "memory.stat"), re.M)
        if limit.isdigit():
            amounts.append(int(limit) - (int(used[1]) if used else 0))
    return min(amounts)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in versions 1 and 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
