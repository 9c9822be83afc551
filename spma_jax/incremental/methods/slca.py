"""SLCA (Zhang et al., 2023): a slowly learning backbone, and a head aligned on stored Gaussians."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax._maths.rows import cross_entropy, product, safe_sqrt
from spma_jax.incremental.methods.closed_form import linear_scores
from spma_jax.incremental.methods.prototypes import blank_matrices, blank_means, covariance
from spma_jax.incremental.strategy import IncrementalMethodSettings
from spma_jax.method import Arrays, CurrentTask, Method, Query, Setup
from spma_jax.settings.fields import CountOrZero, Fraction, Rate
from spma_jax.settings.run import Settings as RunSettings
from spma_jax.training.programs import jitted

_SAMPLES = 256  # of each class in an epoch of the alignment, and in each of its batches
_JITTER, _TEMPERATURE = 1e-4, 0.1
_SGD = optax.chain(optax.add_decayed_weights(5e-4), optax.trace(0.9))


class Slca(Method):
    class Settings(IncrementalMethodSettings):
        learning_rate: Rate = 1e-4  # The backbone's, in every task.
        head_learning_rate: Rate = 0.01  # The head's, in training and in the alignment.
        milestones: tuple[Fraction, ...] = (0.9,)  # Shares of `epochs` where the rates fall.
        alignment_epochs: CountOrZero = 5  # After each task but the first.

        resets_last_norm = scores_by_head = keeps_its_softmax = True

        def _demands(self, settings: RunSettings) -> dict[str, Any]:
            rate, head_rate = self.learning_rate, self.head_learning_rate
            rates = {"first_learning_rate": rate, "learning_rate": rate}
            schedule = {"milestones": self.milestones, "cosine_decay": False, "warmup": 0.0}
            return rates | schedule | {"head_rate_factor": head_rate / rate}

    def init_memory(self, setup: Setup) -> Arrays:
        head = {"weights": blank_means(setup), "biases": np.zeros(setup.num_classes)}
        tasks = np.zeros(setup.num_classes, int)  # from 1; 0 for a class still to come
        return head | {"means": blank_means(setup), "roots": blank_matrices(setup), "tasks": tasks}

    def end_task(self, task: CurrentTask) -> Arrays:
        memory, features, trained = task.memory, task.features(), task.network.params["head"]
        memory["means"] += task.class_means(features)
        memory["tasks"][task.new_classes] = memory["tasks"].max() + 1
        for label in np.flatnonzero(task.new_classes):
            spread = covariance(features[task.labels == label])
            memory["roots"][label] = np.linalg.cholesky(spread + _JITTER * np.eye(len(spread))).T
        # A copy is aligned, and the next task trains on from the unaligned head.
        head = {"weights": np.transpose(trained["kernel"]), "biases": trained["bias"]}
        if task.old_classes.any():
            head = self._aligned(head, memory, task.rng)
        return memory | head

    def scores(self, query: Query) -> jax.Array:
        return linear_scores(query.features, query)

    def _aligned(self, head: Arrays, memory: Arrays, rng: np.random.RandomState) -> Arrays:
        tasks, epochs, state = memory["tasks"], self.settings.alignment_epochs, _SGD.init(head)
        seen, members = np.flatnonzero(tasks), tasks == np.arange(1, tasks.max() + 1)[:, None]
        means = memory["means"] * (0.9 + 0.1 * tasks / tasks.max())[:, None]
        step = jitted(_step)
        for epoch in range(epochs):
            noise = rng.standard_normal((len(seen), _SAMPLES, means.shape[1])).astype(np.float32)
            rows = np.concatenate(means[seen, None] + noise @ memory["roots"][seen], dtype="f")
            rate = self.settings.head_learning_rate * (1 + np.cos(np.pi * epoch / epochs)) / 2
            for batch in rng.permutation(len(rows)).reshape(-1, _SAMPLES):
                labels = seen[batch // _SAMPLES]
                head, state = step(head, state, rows[batch], labels, members, rate)
        return head


def alignment_loss(head: Arrays, rows: Any, labels: Any, members: Any) -> jax.Array:
    """The cross-entropy of normalised logits. `members` is a (tasks, classes) mask."""
    logits = product(rows, head["weights"].T) + head["biases"]
    lengths = safe_sqrt(product(jnp.square(logits), members.T.astype(logits.dtype))) + 1e-7
    scaled = logits / (_TEMPERATURE * lengths.mean(1, keepdims=True))
    every_row = jnp.ones(len(rows), bool)
    return cross_entropy(jnp.where(members.any(0), scaled, -jnp.inf), labels, every_row)


def _step(head: Arrays, state: Any, rows: Any, labels: Any, members: Any, rate: Any) -> Any:
    updates, state = _SGD.update(jax.grad(alignment_loss)(head, rows, labels, members), state, head)
    return optax.tree.add_scale(head, -rate, updates), state
