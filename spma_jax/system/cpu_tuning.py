"""Tunes the C allocator and OpenBLAS for XLA's CPU back end."""

import ctypes
import os
import platform
import sys
from contextlib import AbstractContextManager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def usable_cores() -> int:
    """Returns how many cores this process may use, which `taskset` or Slurm can limit."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Makes glibc reuse freed memory. It affects the whole process, so only the CLI calls it.

    XLA allocates each step's scratch space anew. By default glibc maps and unmaps so large a
    block every time, and each step pays again to fault its pages in. It needs
    `dispatch_on_calling_thread`, since only the main thread's arena can grow without mapping.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def dispatch_on_calling_thread() -> None:
    """Makes the CPU start each program on its caller's thread. Call it before JAX's first use."""
    import jax  # The benchmark's PyTorch side uses this file without it.

    jax.config.update("jax_cpu_enable_async_dispatch", False)


def return_freed_memory() -> None:
    """Returns freed memory to the system, since XLA's scratch space seldom fits its fragments."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def one_blas_thread() -> AbstractContextManager[object]:
    """Limits BLAS to one thread. Otherwise its threads spin for 0.1 s after each small solve."""
    import scipy.linalg  # noqa: F401  Only a library that is loaded can be limited.
    import threadpoolctl

    return threadpoolctl.threadpool_limits(1, user_api="blas")
