"""SLCA, a slow learner with classifier alignment (Zhang et al., 2023)."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax._maths.rows import cross_entropy, product, safe_sqrt
from spma_jax.method import (
    CurrentTask,
    Layers,
    Method,
    MethodSettings,
    Params,
    Phase,
    Query,
    Setup,
    jitted,
)
from spma_jax.methods._shared.prototypes import blank_matrices, blank_means, covariance
from spma_jax.settings.fields import CountOrZero, Fraction, Rate, Values
from spma_jax.settings.run import Settings as Config

_SAMPLES = 256  # of each class in an epoch of the alignment, and in each of its batches
_JITTER, _TEMPERATURE = 1e-4, 0.1
_SGD = optax.chain(optax.add_decayed_weights(5e-4), optax.trace(0.9))


class Aligned(NamedTuple):
    weights: chex.Array  # of the aligned head
    biases: chex.Array
    means: chex.Array
    roots: chex.Array  # of the covariances
    tasks: chex.Array  # of each class, from 1; 0 for one still to come


class Slca(Method[Aligned]):
    """Fine-tunes a pretrained backbone slowly, and aligns the head on a Gaussian of each class.

    Paper:
      Zhang et al., 2023.

    Stores:
      Class Gaussians: about Cd².

    Departures:
      - It takes the config's augmentation and clipping, our usual head, and the backbone's epsilon,
        so that all methods share one protocol.
      - The last norm is reset only if all weights train.

    Example:
      model = spma_jax.fit(Slca(), x, y).update(x_new, y_new)
    """

    class Settings(MethodSettings):
        learning_rate: Rate = 1e-4  # The backbone's learning rate, in every task.
        # The head's learning rate, in training and in the alignment.
        head_learning_rate: Rate = 0.01
        # The fractions of `epochs` at which both fall tenfold.
        milestones: tuple[Fraction, ...] = (0.9,)
        # The head's epochs of alignment, after each task but the first.
        alignment_epochs: CountOrZero = 5

    settings: Settings
    needs_training = True

    def config_changes(self, config: Config) -> Values:
        rate, head_rate = self.settings.learning_rate, self.settings.head_learning_rate
        rates = {"first_learning_rate": rate, "learning_rate": rate}
        schedule = {"milestones": self.settings.milestones, "cosine_decay": False, "warmup": 0.0}
        return rates | schedule | {"head_rate_factor": head_rate / rate}

    def layers(self) -> Layers:
        return Layers(resets_last_norm=True)

    def later_phases(self, phase: Phase) -> list[Phase]:
        return [phase.replace(softmax_over="task")]

    def init_memory(self, setup: Setup) -> Aligned:
        means, each = blank_means(setup), np.zeros(setup.num_classes)
        return Aligned(means, each, means, blank_matrices(setup), each.astype(int))

    def end_task(self, task: CurrentTask[Aligned]) -> Aligned:
        memory, features, trained = task.memory, task.features(), task.network.params["head"]
        memory.means[:] += task.class_means(features)
        memory.tasks[task.new_classes] = memory.tasks.max() + 1
        for label in np.flatnonzero(task.new_classes):
            spread = covariance(features[task.labels == label])
            memory.roots[label] = np.linalg.cholesky(spread + _JITTER * np.eye(len(spread))).T
        # A copy is aligned, and the next task trains on from the unaligned head.
        head = {"weights": np.transpose(trained["kernel"]), "biases": trained["bias"]}
        if task.old_classes.any():
            head = self._aligned(head, memory, task.rng)
        return memory._replace(**head)

    def scores(self, query: Query[Aligned]) -> jax.Array:
        return product(query.features, query.memory.weights.T) + query.memory.biases

    def _aligned(self, head: Params, memory: Aligned, rng: np.random.RandomState) -> Params:
        tasks, epochs, state = memory.tasks, self.settings.alignment_epochs, _SGD.init(head)
        seen, members = np.flatnonzero(tasks), tasks == np.arange(1, tasks.max() + 1)[:, None]
        means = memory.means * (0.9 + 0.1 * tasks / tasks.max())[:, None]
        step = jitted(_step)
        for epoch in range(epochs):
            noise = rng.standard_normal((len(seen), _SAMPLES, means.shape[1])).astype(np.float32)
            rows = np.concatenate(means[seen, None] + noise @ memory.roots[seen], dtype="f")
            rate = self.settings.head_learning_rate * (1 + np.cos(np.pi * epoch / epochs)) / 2
            for batch in rng.permutation(len(rows)).reshape(-1, _SAMPLES):
                labels = seen[batch // _SAMPLES]
                head, state = step(head, state, rate, rows[batch], labels, members)
        return head


def alignment_loss(
    head: Params, rows: jax.Array, labels: jax.Array, members: jax.Array
) -> jax.Array:
    """Returns the cross-entropy of normalised logits. `members` is a (tasks, classes) mask."""
    logits = product(rows, head["weights"].T) + head["biases"]
    lengths = safe_sqrt(product(jnp.square(logits), members.T.astype(logits.dtype))) + 1e-7
    scaled = logits / (_TEMPERATURE * lengths.mean(1, keepdims=True))
    every_row = jnp.ones(len(rows), bool)
    return cross_entropy(jnp.where(members.any(0), scaled, -jnp.inf), labels, every_row)


def _step(
    head: Params, state: optax.OptState, rate: float, *batch: jax.Array
) -> tuple[Params, optax.OptState]:
    updates, state = _SGD.update(jax.grad(alignment_loss)(head, *batch), state, head)
    return optax.tree.add_scale(head, -rate, updates), state
