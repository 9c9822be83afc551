"""AdaGauss (Rypeść et al., 2024), which GATF builds on.

It is GATF with no anchor: the network trains with the distiller alone, and an MLP is fitted
afterwards to move the old classes.
"""

from spma_jax.incremental.methods.gatf import GatfSettings

ADAGAUSS = GatfSettings(
    holdout_examples=0,
    solver="none",
    zero_init="none",
    anchoring=10.0,
    calibration=0.0,
    finetune_adapter=True,
)
