"""What the incremental protocol asks of a method."""

import abc
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from spma_jax.methods.new_classes import NewClasses, embed, network_only
from spma_jax.models.embedding import Embedding
from spma_jax.training.inference import map_rows
from spma_jax.training.procedure import Learner, Procedure, Task


class Stage(NamedTuple):
    """One pass through the loop. It starts from the learner that the stage before it trained."""

    name: str
    method: Procedure
    epochs: int
    batch_size: int  # images, before any turns


@dataclass(frozen=True)
class Strategy(abc.ABC):
    """How to train each task, what to keep of it, and how to classify by what is kept.

    What is kept is a `Learner`: the network, with the classifier's state as its memory. Its
    structure and shapes are the same after every task.
    """

    first: NewClasses  # trains the first task, once for all strategies with an equal one
    later: tuple[Stage, ...]  # train each of the others
    revisits_old_tasks: bool = field(default=False, kw_only=True)
    # Names the later tasks' training, if that reads only the network and head from before them.
    shared_training: str = field(default="", kw_only=True)

    @property
    def network(self) -> Embedding:
        """Gives the features in which the classes are kept."""
        return self.first.network

    @abc.abstractmethod
    def conclude(self, trained: Learner, kept: Learner | None, task: Task) -> Learner:
        """What to keep, from the task's last stage and from what was kept before it."""

    @abc.abstractmethod
    def blank_memory(self) -> Any:
        """The classifier's state with no class learned. A class is a place on some axes."""

    @abc.abstractmethod
    def scores(self, kept: Learner, inputs: jax.Array) -> jax.Array:
        """(n, classes) scores. Higher is better, and a class not yet learned gets -inf."""

    def learned_memory(self, kept: Learner) -> Any:
        """What the method stores beyond its network and any head."""
        return kept.memory

    def mean_features(self, kept: Learner, task: Task) -> np.ndarray:
        """What each of the task's images would now add to its class's mean, for the diagnostics."""
        data = task.train.unaugmented()
        features: np.ndarray = map_rows(embed, self.network, network_only(kept), data, task.rows)
        return features
