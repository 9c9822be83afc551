"""Teaches your own Flax NNX model new classes with GATF's public functions, keeping no old image.

    python examples/new_classes_nnx.py

scikit-learn's digits arrive in three tasks. All that outlives a task is the model, and one
Gaussian for each class.
"""

import jax
import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from spma_jax import gaussians, losses, transport

TASKS = ((0, 1, 2, 3), (4, 5, 6), (7, 8, 9))
NUM_CLASSES = 10
DIM = 16
STEPS = 300
STEPS_BETWEEN_REFRESHES = 15
BATCH_SIZE = 64  # The anti-collapse term needs more rows than DIM.
SGD = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.03, momentum=0.9))

fit_anchor = jax.jit(transport.fit_anchor)
fit_gaussians = jax.jit(gaussians.fit_gaussians, static_argnames="num_classes")


class Mlp(nnx.Module):
    def __init__(self, inputs: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(inputs, 128, rngs=rngs)
        self.last = nnx.Linear(128, DIM, rngs=rngs)

    def __call__(self, rows: ArrayLike) -> jax.Array:
        return self.last(nnx.gelu(self.first(jax.numpy.asarray(rows))))


class Learner(nnx.Module):
    """Your model, which returns features, and the helpers that last for one task."""

    def __init__(self, model: Mlp, rngs: nnx.Rngs) -> None:
        self.model = model
        self.head = nnx.Linear(DIM, NUM_CLASSES, rngs=rngs)
        self.distiller = Mlp(DIM, rngs)  # new features to old
        self.residual = Mlp(DIM, rngs)  # the drift from old to new that the anchor misses
        self.residual.last.kernel[...] *= 0


@nnx.jit
def train_step(
    learner: Learner,
    optimizer: nnx.Optimizer,
    images: ArrayLike,
    labels: ArrayLike,
    old: ArrayLike,
    anchor: transport.AffineMap,
    weight: float,
) -> None:
    def loss(learner: Learner) -> jax.Array:
        new = learner.model(images)
        errors = optax.losses.softmax_cross_entropy_with_integer_labels(learner.head(new), labels)
        anchoring = losses.manifold_anchoring_loss(learner.distiller(new), old)
        calibration = losses.residual_calibration_loss(learner.residual(old), old, new, anchor)
        return errors.mean() + losses.anti_collapse_loss(new) + weight * (anchoring + calibration)

    optimizer.update(learner, nnx.grad(loss)(learner))


def train(
    learner: Learner, images: np.ndarray, labels: np.ndarray, weight: float
) -> transport.AffineMap:
    """Trains on one task's images, and returns the anchor from the old features to the new."""
    optimizer, rng = nnx.Optimizer(learner, SGD, wrt=nnx.Param), np.random.default_rng(0)
    # With augmentation, run a frozen clone of the model on each batch instead.
    old = np.asarray(learner.model(images))
    anchor = fit_anchor(old, old)
    for step in range(1, STEPS + 1):
        rows = rng.choice(len(labels), BATCH_SIZE, replace=False)
        train_step(learner, optimizer, images[rows], labels[rows], old[rows], anchor, weight)
        if step % STEPS_BETWEEN_REFRESHES == 0:
            anchor = transport.update_anchor(anchor, fit_anchor(old, learner.model(images)))
    return anchor


@nnx.jit
def move(
    classes: gaussians.ClassGaussians, learner: Learner, anchor: transport.AffineMap, key: jax.Array
) -> gaussians.ClassGaussians:
    return gaussians.push_gaussians(key, classes, lambda old: anchor(old) + learner.residual(old))


def main() -> dict[str, float]:
    digits = load_digits()
    parts = train_test_split(digits.data / 16, digits.target, random_state=0)
    train_images, test_images, train_labels, test_labels = parts
    rngs = nnx.Rngs(0)
    model = Mlp(64, rngs)

    for index, task in enumerate(TASKS):
        in_task = np.isin(train_labels, task)
        images, labels = train_images[in_task], train_labels[in_task]
        learner = Learner(model, rngs)
        anchor = train(learner, images, labels, weight=5.0 if index else 0.0)
        new_classes = fit_gaussians(model(images), labels, num_classes=NUM_CLASSES)
        if index == 0:
            classes = stale = new_classes
        else:
            classes = gaussians.merge_gaussians(move(classes, learner, anchor, rngs()), new_classes)
            stale = gaussians.merge_gaussians(stale, new_classes)  # only for the comparison

    scores = {}
    for name, memory in {"with transport": classes, "without": stale}.items():
        predictions = gaussians.class_distances(model(test_images), memory).argmin(1)
        scores[name] = float(np.mean(predictions == test_labels))
        print(f"{name:15} accuracy {scores[name]:.3f}")
    return scores


if __name__ == "__main__":
    main()
