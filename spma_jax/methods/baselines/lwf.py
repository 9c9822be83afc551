"""Learning without Forgetting (Li and Hoiem, 2016). SDC, LDC, ADC and DPCR train by it too."""

from dataclasses import fields

import jax
import jax.numpy as jnp

from spma_jax.config.baselines import LwfPreset
from spma_jax.methods.baselines.baseline import Baseline, Recipe
from spma_jax.methods.contexts import Batch
from spma_jax.models.embedding import Head


class Lwf(Baseline):
    preset: LwfPreset

    @property
    def recipe(self) -> Recipe:
        own = {field.name: getattr(self.preset, field.name) for field in fields(LwfPreset)}
        plain = Lwf(LwfPreset(**own))
        return Recipe(
            Head(self.preset.head), trains_as=plain if type(self).loss is Lwf.loss else None
        )

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        old, temperature = batch.old_classes, self.preset.temperature
        targets = jax.nn.softmax(batch.old_logits / temperature, where=old)
        predicted = jax.nn.log_softmax(batch.logits / temperature, where=old)
        # A cross-entropy, with no factor of the squared temperature, as the published weights need.
        distillation = batch.mean(-jnp.sum(targets * jnp.where(old, predicted, 0), axis=1))
        return super().loss(batch) | {"distillation": self.preset.distillation * distillation}
