"""Learning without Forgetting (Li and Hoiem, 2016). SDC, LDC, ADC and DPCR train by it too."""

from dataclasses import fields

import jax
import jax.numpy as jnp

from spma_jax.incremental.strategy import HeadKind, OptimizerSettings
from spma_jax.method import Batch, Method
from spma_jax.settings.fields import Positive, Weight


class Lwf(Method):
    class Settings(OptimizerSettings):
        head: HeadKind = "cosine"  # How features become logits.
        distillation: Weight = 10.0  # The weight of the distillation.
        temperature: Positive = 2.0  # Softens its logits.

    @property
    def _training_key(self) -> str:  # type: ignore[override]
        """A subclass with this loss trains the same networks, whatever its further settings."""
        values = [getattr(self.settings, field.name) for field in fields(Lwf.Settings)]
        return repr(values) if type(self).loss is Lwf.loss else ""

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        distillation = distilled(batch, self.settings.temperature)
        return super().loss(batch) | {"distillation": self.settings.distillation * distillation}


def distilled(batch: Batch, temperature: float) -> jax.Array:
    """A cross-entropy, with no factor of the squared temperature, as the published weights need."""
    old = batch.old_classes
    targets = jax.nn.softmax(batch.old_logits / temperature, where=old)
    predicted = jax.nn.log_softmax(batch.logits / temperature, where=old)
    return batch.mean(-jnp.sum(targets * jnp.where(old, predicted, 0), axis=1))
