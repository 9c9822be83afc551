"""Weight aligning (Zhao et al., 2020)."""

import numpy as np

from spma_jax.method import (
    Batch,
    CurrentTask,
    Network,
    Terms,
)
from spma_jax.methods.lwf import distilled
from spma_jax.methods.replay import Replay, cross_entropy_over_both, over_both
from spma_jax.settings.fields import Positive


class Wa(Replay):
    """Replays and distils, and then gives the new classes' weights the old ones' mean length.

    Paper:
      Zhao et al., 2020; G-U-N/PyCIL.

    Stores:
      Exemplars.

    Departures:
      - As for `replay`.

    Example:
      model = spma_jax.fit(Wa(replay_size=200), x, y).update(x_new, y_new)
    """

    class Settings(Replay.Settings):
        epoch_share = 0.85
        milestones = (0.353, 0.59, 0.824)
        temperature: Positive = 2.0  # Softens the logits of the distillation.

    settings: Settings

    def loss(self, batch: Batch) -> Terms:
        old_share = batch.old_classes.sum() / batch.seen_classes.sum()
        distillation = over_both(batch, lambda part: distilled(part, self.settings.temperature))
        return {
            "cross_entropy": (1 - old_share) * cross_entropy_over_both(batch),
            "distillation": old_share * distillation,
        }

    def final_network(self, task: CurrentTask) -> Network:
        head = task.network.params["head"]
        lengths = np.linalg.norm(kernel := np.array(head["kernel"]), axis=0)
        factor = lengths[task.old_classes].mean() / lengths[task.new_classes].mean()
        kernel[:, task.new_classes] *= factor
        return task.network.replace(
            params=task.network.params | {"head": head | {"kernel": kernel}}
        )
