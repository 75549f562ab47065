"""How many threads to use. Libraries count the machine's cores, though a container may be allowed far fewer."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_OUR_GROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MOST_THREADS = 16  # More do not make a caption sooner.


def count_cores() -> int:
    """Those that this process may run on, but no more than its CPU quota pays for."""
    return min([_count_visible(), *_quotas()])


def count_threads(most: int = _MOST_THREADS) -> int:
    """OMP_NUM_THREADS, as PyTorch reads it and Ray sets it; or else one for each core, up to `most`."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else min(count_cores(), most)


def limit_numpy() -> None:
    """Hold the threads of NumPy's matrix products to the quota, if there is one."""
    if count_cores() < (visible := _count_visible()):
        import numpy  # noqa: F401  Only a library that is loaded can be limited.
        from threadpoolctl import ThreadpoolController

        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            library.set_num_threads(min(library.num_threads, count_threads(visible)))


def _count_visible() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quotas() -> Iterator[int]:
    """In whole cores, of our control group and each above it. A container may see its own group as the top one."""
    for line in _OUR_GROUPS.read_text().splitlines() if _OUR_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            top, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            top, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError):
                quota, period = " ".join((top / folder / file).read_text() for file in files).split()
                if quota.isdecimal():  # With no quota it is "max", or -1.
                    yield max(1, int(quota) // int(period))
