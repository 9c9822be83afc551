"""How much of the host's memory a job may count on."""

import contextlib
import os
import resource
from pathlib import Path

from spma_jax.errors import UsageError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(needed: int, what: str, advice: str) -> None:
    """Refuses work of `needed` bytes before it starts, since the system would kill it unheard."""
    if needed > (limit := host_memory()):
        raise UsageError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and this process can have "
            f"{limit / 1e9:,.1f}. {advice}"
        )


def host_memory() -> int:
    """Returns the least of the machine's, the container's and the process's limits, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)
