"""Keeps OpenBLAS's threads off the cores that XLA needs."""

from contextlib import AbstractContextManager
from typing import Any

import threadpoolctl


def one_blas_thread() -> AbstractContextManager[Any]:
    """XLA calls SciPy's LAPACK for a step's small QR, and its threads then spin for 0.1 s."""
    import scipy.linalg  # noqa: F401  Only a library that is loaded can be limited.

    return threadpoolctl.threadpool_limits(1, user_api="blas")
