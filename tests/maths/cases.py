"""One seeded problem, and every batch loss and metric behind the same signature."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from spma_jax import charts, losses, metrics
from tests.maths import dense

DIM, RANK = 10, 3
_rng = np.random.RandomState(0)
# Multiples of 1/256 stay exact in float32 when they are moved far from the origin.
_on_grid = lambda values: np.round(values * 256) / 256  # noqa: E731
_CENTRES = _rng.normal(size=(3, DIM))
ASSIGNMENTS = np.repeat([0, 1, 2], [30, 20, 7])
BUFFER = _on_grid(_CENTRES[ASSIGNMENTS] + _rng.normal(size=(57, DIM)) * np.linspace(1.5, 0.4, DIM))
TEACHER = BUFFER[::5]
STUDENT = _on_grid(TEACHER + _rng.normal(size=TEACHER.shape) * np.linspace(0.1, 2, 12)[:, None])
ATLAS = dense.Atlas(BUFFER, ASSIGNMENTS, RANK)

fit = jax.jit(functools.partial(charts.fit_charts, num_charts=3, rank=RANK, eps=1e-3))


class Case(NamedTuple):
    ours: Any  # (student, teacher, memory, **options)
    dense: Any  # (student, teacher)


LOSSES = {
    "distillation": Case(
        lambda z, t, m, **k: losses.distillation_loss(z, t, **k), dense.distillation
    ),
    "geometry": Case(lambda z, t, m, **k: losses.geometry_loss(z, t, **k), dense.geometry),
    "smoothness": Case(lambda z, t, m, **k: losses.smoothness_loss(z, t, **k), dense.smoothness),
    "chart": Case(losses.chart_loss, lambda z, t: dense.chart(z, t, ATLAS)),
    "continuation": Case(
        lambda z, t, m, **k: losses.continuation_loss(z, m, **k),
        lambda z, t: dense.continuation(z, ATLAS),
    ),
    "support": Case(
        lambda z, t, m, **k: losses.support_loss(z, m, **k), lambda z, t: dense.support(z, ATLAS)
    ),
    "strict_support": Case(
        lambda z, t, m, **k: losses.support_loss(z, m, strict=True, **k),
        lambda z, t: dense.support(z, ATLAS, strict=True),
    ),
    "retention": Case(
        lambda z, t, m, **k: losses.retention_loss(z, t, z[:, :4], t[:, :4], m, **k),
        lambda z, t: dense.retention(z, t, ATLAS),
    ),
}
METRICS = {
    "cka": Case(lambda z, t, m, **k: metrics.linear_cka(z, t, **k), dense.cka),
    "correlation": Case(
        lambda z, t, m, **k: metrics.pairwise_distance_correlation(z, t, **k), dense.correlation
    ),
    "inclusion": Case(
        lambda z, t, m, **k: metrics.support_inclusion(z, m, **k),
        lambda z, t: dense.inclusion(z, ATLAS),
    ),
}
CASES = LOSSES | METRICS


@functools.cache
def value_and_gradient(name):
    return jax.jit(jax.value_and_grad(CASES[name].ours))


def finite_differences(function, point, step=1e-6):
    nudges = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [(function(point + nudge) - function(point - nudge)) / (2 * step) for nudge in nudges]
    return np.reshape(slopes, point.shape)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected entry."""
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
