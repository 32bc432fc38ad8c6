"""The CPU quota of Linux control groups, which is how containers limit a process's cores."""

import math
from contextlib import suppress


def get_cpu_quota(membership_path: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> float:
    """Return the smallest quota, in cores, of the process's cgroup and its ancestors, or infinity."""
    quota = math.inf
    for line in _read_text(membership_path).splitlines():
        _, controllers, path = line.split(":", 2)
        parts = path.rstrip("/").split("/")
        for group in ("/".join(parts[: depth + 1]) for depth in range(len(parts))):
            if not controllers:  # cgroup v2
                limits = _read_text(f"{mount}{group}/cpu.max").split()
            elif "cpu" in controllers.split(","):  # cgroup v1
                prefix = f"{mount}/cpu{group}/cpu.cfs"
                limits = [_read_text(f"{prefix}_{name}_us").strip() for name in ("quota", "period")]
            else:
                break
            if limits and limits[0].isdecimal():  # "max" and "-1" mean no limit.
                quota = min(quota, int(limits[0]) / int(limits[1]))
    return quota


def _read_text(path: str) -> str:
    with suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""
