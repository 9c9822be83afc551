"""Plain replay of herded examples, on which the other rehearsal methods build."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import numpy as np

from spma_jax._maths.linear_algebra import unit_rows
from spma_jax.method import (
    Batch,
    CurrentTask,
    Setup,
    Terms,
)
from spma_jax.methods._shared.own_optimizer import Rehearsal


class Mixture(NamedTuple):
    stored_share: chex.Array  # of the stored and the new examples together
    directions: chex.Array = None  # iCaRL's, of each class's mean


class Replay(Rehearsal[Mixture]):
    """Learns from new and stored examples as from one shuffled set.

    Paper:
      Rebuffi et al., 2017; G-U-N/PyCIL.

    Stores:
      Exemplars.

    Departures:
      - Each step draws new examples and exemplars apart, and weighs each part by its number. That
        is the loss of one shuffled set on average, with fixed shapes.

    Example:
      model = spma_jax.fit(Replay(replay_size=200), x, y).update(x_new, y_new)
    """

    def init_memory(self, setup: Setup) -> Mixture:
        return Mixture(np.zeros(()))

    def start_epoch(self, task: CurrentTask[Mixture]) -> Mixture:
        stored = len(task.replay.labels) if task.replay else 0
        return task.memory._replace(stored_share=stored / (stored + len(task.labels)))

    def loss(self, batch: Batch[Mixture]) -> Terms:
        return {"cross_entropy": cross_entropy_over_both(batch)}

    def select_examples(self, task: CurrentTask) -> np.ndarray:
        features, chosen = unit_rows(task.features()), []
        for label in np.flatnonzero(task.new_classes):
            rows = np.flatnonzero(task.labels == label)
            chosen.append(rows[herded(features[rows], self.settings.replay_size)])
        return np.concatenate(chosen)


def cross_entropy_over_both(batch: Batch[Mixture]) -> jax.Array:
    return over_both(batch, lambda part: part.cross_entropy(batch.seen_classes))


def over_both(batch: Batch[Mixture], mean_of: Callable[[Batch], jax.Array]) -> jax.Array:
    """Returns a mean in which every example counts equally, whether it is new or stored."""
    assert batch.replay is not None
    share = batch.memory.stored_share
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
