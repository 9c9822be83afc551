"""The losses of SPMA and GATF.

The student comes first and the teacher second; teacher arguments, charts and anchors get no
gradient. Every loss is a scalar in the input's float type, float32 at least.

`where` is an (n,) row mask that gives the same value as slicing. With `axis_name`, a pairwise or
covariance loss sees the rows of all devices and returns the same value on each: `pmean` the
gradients.

>>> import jax
>>> teacher = jax.random.normal(jax.random.key(0), (32, 16))
>>> bool(geometry_loss(3 * teacher + 1, teacher) < 1e-10)
True
>>> jax.grad(geometry_loss)(teacher**2, teacher).shape
(32, 16)
"""

from spma_jax.losses._gatf import (
    anti_collapse_loss,
    cosine_gram_loss,
    manifold_anchoring_loss,
    residual_calibration_loss,
)
from spma_jax.losses._spma import (
    chart_loss,
    continuation_loss,
    distillation_loss,
    geometry_loss,
    parameter_drift_loss,
    retention_loss,
    smoothness_loss,
    support_loss,
)

__all__ = [
    "anti_collapse_loss",
    "chart_loss",
    "continuation_loss",
    "cosine_gram_loss",
    "distillation_loss",
    "geometry_loss",
    "manifold_anchoring_loss",
    "parameter_drift_loss",
    "residual_calibration_loss",
    "retention_loss",
    "smoothness_loss",
    "support_loss",
]
