"""The losses of SPMA and GATF. The student comes first, and the teacher second."""

from spma_jax.losses._gatf import (
    anti_collapse_loss,
    manifold_anchoring_loss,
    residual_calibration_loss,
)
from spma_jax.losses._pairwise import cosine_gram_loss, geometry_loss, smoothness_loss
from spma_jax.losses._spma import (
    chart_loss,
    continuation_loss,
    distillation_loss,
    parameter_drift_loss,
    retention_loss,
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
