"""Weight aligning (Zhao et al., 2020): the new classes' weights get the old ones' mean length."""

import jax
import numpy as np

from spma_jax.incremental.methods.lwf import distilled
from spma_jax.incremental.methods.rehearsal import RehearsalSettings, Replay, over_both
from spma_jax.method import Arrays, Batch, CurrentTask
from spma_jax.settings.fields import Positive


class Wa(Replay):
    class Settings(RehearsalSettings):
        epoch_share = 0.85
        milestones = (0.353, 0.59, 0.824)
        temperature: Positive = 2.0  # Softens the logits of the distillation.

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        old_share = batch.old_classes.sum() / (batch.old_classes | batch.new_classes).sum()
        distillation = over_both(batch, lambda part: distilled(part, self.settings.temperature))
        return {
            "cross_entropy": (1 - old_share) * super().loss(batch)["cross_entropy"],
            "distillation": old_share * distillation,
        }

    def _final_head(self, task: CurrentTask) -> Arrays:
        head = task.network.params["head"]
        lengths = np.linalg.norm(kernel := np.array(head["kernel"]), axis=0)
        factor = lengths[task.old_classes].mean() / lengths[task.new_classes].mean()
        kernel[:, task.new_classes] *= factor
        return head | {"kernel": kernel}
