"""Parts of the shift methods' optimizers."""

import jax
import jax.numpy as jnp
import optax

from spma_jax.method import Params

_WARMUP = 0.05  # the share of the steps in which a falling rate first rises
_ADAM_RMS = 0.2  # Muon's updates get the usual size of Adam's, so that one rate serves both.


def rising_then_falling(peak: float, steps: int) -> optax.Schedule:
    """Returns a rate that is linear on both sides of the peak, and above zero in every step."""
    rise = _WARMUP * steps
    return lambda step: peak * jnp.minimum((step + 1) / (rise + 1), (steps - step) / (steps - rise))


def muon(rate: optax.ScalarOrSchedule, weight_decay: float) -> optax.GradientTransformation:
    """Returns Muon for the convolution kernels, and NAdamW for the rest."""

    def as_matrices(params: Params) -> Params:
        axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
        return jax.tree.map(lambda array: axes if array.ndim == 4 else None, params)

    return optax.contrib.muon(
        rate,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=as_matrices,
        consistent_rms=_ADAM_RMS,
    )


def head_first(steps: int, head_factor: float) -> optax.GradientTransformation:
    """Holds all but the head still at first. It follows Adam, whose moments so stay warm."""

    def scaled_by(factor: float) -> optax.GradientTransformation:
        return optax.scale_by_schedule(lambda step: jnp.where(step < steps, factor, 1.0))

    def labels(params: Params) -> dict[str, str]:
        return {name: "head" if name == "head" else "rest" for name in params}

    return optax.partition({"head": scaled_by(head_factor), "rest": scaled_by(0.0)}, labels)
