"""The optimiser of the shift protocol's students."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from spma_jax.config.shift import Preset

_WARMUP = 0.05  # the share of the steps in which a falling rate first rises
_ADAM_RMS = 0.2  # Muon's updates get the usual size of Adam's, so that one rate serves both.


def student_optimizer(
    preset: Preset, learning_rate: float, weight_decay: float, steps: int
) -> optax.GradientTransformation:
    """AdamW, or with `preset.muon` Muon for the convolution kernels and NAdamW for the rest."""
    peak = learning_rate * preset.rate_factor
    rate = _rising_then_falling(peak, steps) if preset.falling_rate else peak
    if not preset.muon:
        return optax.adamw(rate, weight_decay=weight_decay)
    return optax.contrib.muon(
        rate,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=_kernels_as_matrices,
        consistent_rms=_ADAM_RMS,
    )


def _rising_then_falling(peak: float, steps: int) -> optax.Schedule:
    """Linear on both sides of the peak, and above zero in every step."""
    rise = _WARMUP * steps
    return lambda step: peak * jnp.minimum((step + 1) / (rise + 1), (steps - step) / (steps - rise))


def _kernels_as_matrices(params: Any) -> Any:
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    return jax.tree.map(lambda array: axes if array.ndim == 4 else None, params)
