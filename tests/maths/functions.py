"""Every public function of the maths, behind one signature."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax import charts, gaussians, losses, metrics, transport

DIM = 4
_rng = np.random.RandomState(0)
TEACHER = _rng.normal(size=(16, DIM)).astype(np.float32)
STUDENT = (TEACHER + _rng.normal(size=TEACHER.shape)).astype(np.float32)
LABELS = np.arange(16, dtype=np.int32) % 2
# The devices keep unequal numbers of rows.
MASK = ~np.isin(np.arange(16), [1, 2, 3, 5, 12])
ANCHOR = transport.AffineMap(*(_rng.normal(size=s).astype(np.float32) for s in [(DIM, DIM), DIM]))


class Batch(NamedTuple):
    z: Any = STUDENT
    teacher: Any = TEACHER
    labels: Any = LABELS
    mask: Any = MASK


class Fitted(NamedTuple):
    memory: charts.ChartMemory
    classes: gaussians.ClassGaussians
    anchor: transport.AffineMap


def fitted():
    memory = charts.fit_charts(TEACHER, LABELS, num_charts=2, rank=2)
    classes = gaussians.fit_gaussians(TEACHER, LABELS, num_classes=2)
    return jax.device_get(Fitted(memory, classes, ANCHOR))


def _fit_charts(b, f, **options):
    # The sign of a direction is arbitrary.
    memory = charts.fit_charts(b.z, b.labels, num_charts=2, rank=2, **options)
    return memory._replace(bases=jnp.abs(memory.bases))


def _pair(function, **given):
    return lambda b, f, **options: function(b.z, b.teacher, **given, **options)


def _charted(function):
    return lambda b, f, **options: function(b.z, f.memory, **options)


# These reduce a batch, and take `where` and `axis_name`.
REDUCTIONS = {
    "anti_collapse_loss": lambda b, f, **k: losses.anti_collapse_loss(b.z, beta=9.0, **k),
    "chart_loss": lambda b, f, **k: losses.chart_loss(b.z, b.teacher, f.memory, **k),
    "continuation_loss": _charted(losses.continuation_loss),
    "cosine_gram_loss": _pair(losses.cosine_gram_loss),
    "distillation_loss": _pair(losses.distillation_loss),
    "geometry_loss": _pair(losses.geometry_loss),
    "manifold_anchoring_loss": _pair(losses.manifold_anchoring_loss),
    "residual_calibration_loss": lambda b, f, **k: losses.residual_calibration_loss(
        b.z, b.teacher, b.teacher**2, f.anchor, **k
    ),
    "retention_loss": lambda b, f, **k: losses.retention_loss(
        b.z, b.teacher, b.z**2, b.teacher**2, f.memory, **k
    ),
    "smoothness_loss": _pair(losses.smoothness_loss),
    "support_loss": _charted(losses.support_loss),
    "linear_cka": _pair(metrics.linear_cka),
    "pairwise_distance_correlation": _pair(metrics.pairwise_distance_correlation),
    "support_inclusion": _charted(metrics.support_inclusion),
    "fit_charts": _fit_charts,
    "fit_anchor": _pair(transport.fit_anchor),
    "fit_gaussians": lambda b, f, **k: gaussians.fit_gaussians(b.z, b.labels, num_classes=2, **k),
}
BY_ROW = {
    "chart_scores": _charted(charts.chart_scores),
    "chart_probabilities": _charted(charts.chart_probabilities),
    "class_distances": lambda b, f: gaussians.class_distances(b.z, f.classes),
    "factor_gaussians": lambda b, f: gaussians.factor_gaussians(f.classes).distances(b.z),
    "AffineMap": lambda b, f: f.anchor(b.z),
}
OTHERS = {
    "parameter_drift_loss": lambda b, f: losses.parameter_drift_loss([b.z], [b.teacher]),
    "solve_psd_sylvester": lambda b, f: transport.solve_psd_sylvester(
        np.eye(16) + 1, np.eye(DIM) + 1, b.z, rho=0.5
    ),
    "update_anchor": lambda b, f: transport.update_anchor(f.anchor, ANCHOR),
    "merge_gaussians": lambda b, f: gaussians.merge_gaussians(f.classes, f.classes, num_classes=3),
    "push_gaussians": lambda b, f: (
        gaussians.push_gaussians(None, f.classes, f.anchor, exact=True),
        gaussians.push_gaussians(
            jax.random.key(0), f.classes, lambda z: f.anchor(z), num_samples=8
        ),
    ),
}
ON_THE_HOST = {
    "build_chart_memory": lambda b, f: (
        charts.build_chart_memory(b.z, num_charts=2, rank=2, where=b.mask).score_quantiles
    ),
    "select_anchors": lambda b, f: charts.select_anchors(b.z, f.memory, budget=5, where=b.mask),
}
WITHIN = {
    "geometry_loss within": _pair(losses.geometry_loss, pairs="within"),
    "smoothness_loss within": _pair(losses.smoothness_loss, pairs="within"),
    "cosine_gram_loss within": _pair(losses.cosine_gram_loss, pairs="within"),
}
TRACEABLE = REDUCTIONS | BY_ROW | OTHERS | WITHIN


def call(name, batch, fitted, **options):
    if name in REDUCTIONS | WITHIN:
        options["where"] = batch.mask
    return (TRACEABLE | ON_THE_HOST)[name](batch, fitted, **options)


def as_tokens(batch):
    """The same rows, as four examples of four tokens."""
    return jax.tree.map(lambda array: array.reshape(4, 4, *array.shape[1:]), batch)


def total(result):
    """A scalar that depends on every float of a result."""
    floats = [a for a in jax.tree.leaves(result) if jnp.issubdtype(a.dtype, jnp.floating)]
    return sum(jnp.sin(array).sum() for array in floats)
