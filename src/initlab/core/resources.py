"""The cores and memory that this process may use, within the limits of its container or job."""

import multiprocessing
import os
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
# By controller: its directory and the file with the limit. Version 2 has no controller name.
CGROUP_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def get_worker_count() -> int:
    """Return the number of usable cores, or `OMP_NUM_THREADS` if that is lower."""
    if multiprocessing.current_process().daemon:  # It cannot start processes.
        return 1
    from joblib import cpu_count

    core_count = int(cpu_count())  # Within the affinity and a container's quota.
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if thread_limit.isdecimal():
        return max(1, min(core_count, int(thread_limit)))
    return core_count


def get_memory_limit() -> int:
    """Return the bytes of physical memory, or the lowest limit of an enclosing control group."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _list_limit_paths():
        with suppress(OSError, ValueError):  # The file is missing, or holds "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _list_limit_paths() -> list[Path]:
    paths = []
    with suppress(OSError):  # Only Linux has control groups.
        for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in CGROUP_LIMIT_FILES:
                directory, file_name = CGROUP_LIMIT_FILES[controller]
                group_path = Path(group.lstrip("/"))
                for ancestor in (group_path, *group_path.parents):
                    paths.append(CGROUP_ROOT / directory / ancestor / file_name)
    return paths
