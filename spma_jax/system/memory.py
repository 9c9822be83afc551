"""How much of the host's memory a job may count on."""

import contextlib
import os
import resource
from pathlib import Path

from spma_jax.system.errors import UsageError

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def require_memory(needed: int, what: str, advice: str) -> None:
    """Refuses work that needs more bytes than there are, which the system would kill silently."""
    limit = host_memory()
    if needed > limit:
        raise UsageError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and this process can have "
            f"{limit / 1e9:,.1f}. {advice}"
        )


def host_memory() -> int:
    """Returns the least of the machine's, the cgroups' and the process's limits, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)


def _cgroup_limits() -> list[Path]:
    """Returns the files that may hold a limit. A container's is at the root, and Slurm's below."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    files = {"": (_CGROUPS, "memory.max"), "memory": (_CGROUPS / "memory", "memory.limit_in_bytes")}
    paths = []
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller in files:
            (root, name), own = files[controller], Path(group.lstrip("/"))
            paths += [root / folder / name for folder in (own, *own.parents)]
    return paths
