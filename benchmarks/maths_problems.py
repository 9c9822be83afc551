"""The inputs of `python -m benchmarks.maths`, which both sides make alike from a seed."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import peak_bytes, seconds

DIM, RANK = 768, 8
Arrays = dict[str, np.ndarray]


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _batch(teacher: np.ndarray, change: float = 0.3) -> Arrays:
    bases = np.linalg.qr(_normal(2, 8, DIM, RANK))[0]
    return {
        "features": teacher + change * _normal(1, *teacher.shape),
        "teacher": teacher,
        "logits": _normal(3, len(teacher), 100),
        "teacher_logits": _normal(4, len(teacher), 100),
        "means": teacher[:8],
        "bases": bases,
    }


def _clustered(count: int, clusters: int, spread: float) -> Arrays:
    labels, rows = np.arange(count) % clusters, _normal(0, count, DIM)
    rows *= spread
    for label, centre in enumerate(_normal(5, clusters, DIM)):
        rows[label::clusters] += centre
    return {"features": rows, "labels": labels}


def _classes() -> Arrays:
    factor = _normal(0, DIM, DIM)
    scales = np.linspace(1, 2, 1000, dtype=np.float32)[:, None, None]
    covariances = scales * (factor @ factor.T / DIM)
    return {"features": _normal(1, 256, DIM), "means": _normal(2, 1000, DIM), "covs": covariances}


# By the title of its row: the work, and its inputs.
PROBLEMS: dict[str, tuple[str, Callable[[], Arrays]]] = {
    "`geometry_loss` and its gradient": ("geometry", lambda: _batch(_normal(0, 4096, DIM))),
    "The same on ten tight clusters": (
        "geometry",
        lambda: _batch(_clustered(4096, 10, 0.03)["features"], 0.01),
    ),
    "`smoothness_loss` and its gradient": ("smoothness", lambda: _batch(_normal(0, 4096, DIM))),
    "`retention_loss` and its gradient": ("retention", lambda: _batch(_normal(0, 4096, DIM))),
    "`fit_charts`": ("charts", lambda: _clustered(100_000, 64, 1.0)),
    "`class_distances`": ("distances", _classes),
    "The same, factored once": ("factored", _classes),
}
_REPEATED_SECONDS = 6


def report(work: Callable[[], Any], resting_bytes: int, **more: float) -> None:
    """Prints the best time of as many calls as fit a few seconds, and what `work` returned."""
    found: list[Any] = []
    times = [seconds(lambda: found.append(work()))]
    while sum(times) < _REPEATED_SECONDS:
        times.append(seconds(work))
    figures = {"seconds": min(times), "bytes": peak_bytes() - resting_bytes, "check": found[0]}
    print(json.dumps(figures | more))
