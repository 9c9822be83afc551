"""Class means, and the ways of moving and replaying them that several baselines share."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from spma_jax._maths.rows import cross_entropy
from spma_jax.method import Batch, CurrentTask, Setup

# Features are float32, so a direction with less than this share of the widest spread is rounding.
_RESOLUTION = 1e-5
_DRAWS = 64


def blank_means(setup: Setup) -> np.ndarray:
    return np.zeros((setup.num_classes, setup.feature_dim))


def blank_matrices(setup: Setup) -> np.ndarray:
    return np.zeros((setup.num_classes, setup.feature_dim, setup.feature_dim), np.float32)


def feature_pairs(task: CurrentTask) -> tuple[np.ndarray, np.ndarray]:
    """Returns the old and the new network's features of one augmented pass."""
    return task.features(old=True, augmented=True), task.features(augmented=True)


def covariance(rows: np.ndarray) -> np.ndarray:
    """Returns the unbiased covariance of the rows, which is zero for a single one."""
    centred = rows - rows.mean(0)
    return centred.T @ centred / max(len(rows) - 1, 1)


def weighted_drift(log_weights: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Returns each class's mean of the rows' drift, by its row of (classes, n) weights."""
    return scipy.special.softmax(log_weights, axis=1) @ (new - old)


def linear_map(old: np.ndarray, new: np.ndarray, ridge: float) -> np.ndarray:
    """Returns the least-squares P for old @ P = new. It leaves alone what the rows do not span.

    `ridge` pulls it towards the identity, in units of the mean square of `old`.
    """
    gram, identity = old.T @ old, np.eye(old.shape[1])
    gram += ridge * gram.diagonal().mean() * identity
    return identity + np.linalg.lstsq(gram, old.T @ (new - old), rcond=_RESOLUTION**2)[0]


def draw_old_classes(batch: Batch, means: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns uniform labels among the old classes, and standard normal noise for each."""
    label_key, noise_key = jax.random.split(batch.key)
    # Past the classes come the outputs for their turned images.
    is_old = batch.old_classes[: len(means)]
    ranks = jax.random.randint(label_key, (_DRAWS,), 0, is_old.sum())
    labels = jnp.argsort(~is_old, stable=True)[ranks]
    return labels, jax.random.normal(noise_key, (_DRAWS, means.shape[1]))


def replay_loss(batch: Batch, features: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the head's cross-entropy on made-up features, among all classes so far."""
    logits = jnp.where(batch.seen_classes, batch.network.logits(features), -jnp.inf)
    return cross_entropy(logits, labels, jnp.ones(len(labels), bool))
