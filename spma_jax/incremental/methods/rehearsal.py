"""Plain replay of herded examples, on which the other rehearsal methods build."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from spma_jax.incremental.methods.prototypes import unit
from spma_jax.incremental.strategy import OptimizerSettings
from spma_jax.method import Arrays, Batch, CurrentTask, Method, Setup
from spma_jax.settings.fields import Count


class RehearsalSettings(OptimizerSettings):
    learning_rate = 0.1
    epoch_share = 0.35
    batch_share = 0.375
    milestones = (0.43, 0.72)
    replay_batch_size: Count = 32  # Stored examples in each step, beside the new ones.

    counters_drift = False  # The head needs them too.

    def _replay_size(self, settings: Any) -> int:
        return settings.memory.size


class Replay(Method):
    """Learns from the new and the stored examples as from one shuffled set."""

    Settings: Any = RehearsalSettings

    def init_memory(self, setup: Setup) -> Arrays:
        return {"stored_share": np.zeros(())}

    def start_epoch(self, task: CurrentTask) -> Arrays:
        stored = len(task.replay.labels) if task.replay else 0
        return task.memory | {"stored_share": stored / (stored + len(task.labels))}

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        seen = batch.old_classes | batch.new_classes
        return {"cross_entropy": over_both(batch, lambda part: part.cross_entropy(seen))}

    def select_examples(self, task: CurrentTask) -> np.ndarray:
        features, chosen = unit(task.features()), []
        for label in np.flatnonzero(task.new_classes):
            rows = np.flatnonzero(task.labels == label)
            chosen.append(rows[herded(features[rows], task._places)])
        return np.concatenate(chosen)


def over_both(batch: Batch, mean_of: Callable[[Batch], jax.Array]) -> jax.Array:
    """A mean in which every example counts equally, whether it is new or stored."""
    assert batch.replay is not None
    share = batch.memory["stored_share"]
    return (1 - share) * mean_of(batch) + share * mean_of(batch.replay)


def herded(rows: np.ndarray, count: int) -> list[int]:
    """Picks rows one by one, so that their mean is always as near as it can be to that of all."""
    mean, lengths = rows.mean(0), np.square(rows).sum(1)
    picks: list[int] = []
    missing = np.zeros_like(mean)  # from the sum of the picks, against that many means
    for _ in range(min(count, len(rows))):
        missing += mean
        picks.append(pick := int(np.argmin(lengths - 2 * (rows @ missing))))
        missing -= rows[pick]
        lengths[pick] = np.inf
    return picks
