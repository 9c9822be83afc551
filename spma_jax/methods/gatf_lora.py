"""A method of ours: a closed-form head on a backbone that goes on learning."""

import jax.numpy as jnp

from spma_jax import heads, losses
from spma_jax.method import Batch, CurrentTask, Head, HeadKind, Layers, Terms, is_on
from spma_jax.methods._shared.pooled import moved
from spma_jax.methods.lda import Discriminant, LdaHead
from spma_jax.settings.fields import Values, Weight
from spma_jax.settings.run import Settings as Config


class GatfLora(LdaHead):
    """Trains LoRA on every task, and carries `Lda`'s statistics along by a fitted affine map.

    Paper:
      Ours.

    Stores:
      Class means and one covariance: d² + 2C(d + 1).

    Example:
      model = spma_jax.fit(GatfLora(), photos, y, backbone="facebook/dinov2-small")
    """

    class Settings(LdaHead.Settings):
        anchoring: Weight = 1.0  # The weight of the features' drift, over their mean square.
        map_ridge: Weight = 1.0  # Pulls the map to the identity; relative to the mean square.
        head: HeadKind = "cosine"  # The head that trains each task. It does not classify.

    settings: Settings
    adds_to_known_classes = True

    def config_changes(self, config: Config) -> Values:
        return {} if config.model.trainable == "adapter" else {"model.trainable": "lora"}

    def layers(self) -> Layers:
        return Layers(Head(self.settings.head))

    def loss(self, batch: Batch) -> Terms:
        if not is_on(self.settings.anchoring):
            return super().loss(batch)
        old = batch.old_features
        drift = losses.manifold_anchoring_loss(batch.features, old, where=batch.mask)
        size = losses.manifold_anchoring_loss(jnp.zeros_like(old), old, where=batch.mask)
        return super().loss(batch) | {"anchoring": self.settings.anchoring * drift / size}

    def end_task(self, task: CurrentTask[Discriminant]) -> Discriminant:
        classes, features = task.memory.classes, task.features()
        if task.old_network is not None:
            classes = moved(classes, task.features(old=True), features, self.settings.map_ridge)
        sums = heads.add(classes.sums, features, task.labels)
        return self.solved(self.with_sums(task.memory, sums), sums)
