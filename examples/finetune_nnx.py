"""Fine-tunes your own Flax NNX model on shifted data with SPMA-OG's public functions.

    python examples/finetune_nnx.py

The old data are scikit-learn's digits, and the new data are the same digits moved sideways.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from spma_jax import charts, losses, metrics

STEPS = 300
BATCH_SIZE = 64


class Net(nnx.Module):
    """Any model will do, if it returns its features beside its logits."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.latent = nnx.Linear(128, 32, rngs=rngs)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden = nnx.relu(self.norm(self.hidden(images.reshape(len(images), -1))))
        features = nnx.relu(self.latent(hidden))
        return features, self.head(features)


class Batch(NamedTuple):
    images: jax.Array
    labels: jax.Array


class Anchors(NamedTuple):
    """Old examples, with what the teacher made of them."""

    images: jax.Array
    labels: jax.Array
    features: jax.Array
    logits: jax.Array


Rows = TypeVar("Rows", Batch, Anchors)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def sample(data: Rows, rng: np.random.Generator) -> Rows:
    rows = rng.choice(len(data.labels), BATCH_SIZE, replace=False)
    return jax.tree.map(lambda array: array[rows], data)


@nnx.jit
def plain_step(model: Net, optimizer: nnx.Optimizer, batch: Batch) -> None:
    gradients = nnx.grad(lambda model: cross_entropy(model(batch.images)[1], batch.labels))(model)
    optimizer.update(model, gradients)


@nnx.jit
def spma_step(
    model: Net,
    optimizer: nnx.Optimizer,
    batch: Batch,
    anchors: Anchors,
    memory: charts.ChartMemory,
    teacher_params: nnx.State,
) -> None:
    # The hold on the old geometry loosens as the fine-tuning goes on.
    alpha = optax.linear_schedule(1.0, 0.1, STEPS)(optimizer.step[...])
    beta = optax.linear_schedule(1.0, 0.25, STEPS)(optimizer.step[...])

    def loss(model: Net) -> jax.Array:
        features, logits = model(anchors.images)
        retention = losses.retention_loss(
            features, anchors.features, logits, anchors.logits, memory
        )
        drift = losses.parameter_drift_loss(nnx.state(model, nnx.Param), teacher_params)
        return (
            cross_entropy(model(batch.images)[1], batch.labels)
            + beta * cross_entropy(logits, anchors.labels)
            + alpha * (retention + 0.0015 * drift)
        )

    optimizer.update(model, nnx.grad(loss)(model))


def train_plainly(model: Net, data: Batch) -> Net:
    optimizer, rng = (
        nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.Param),
        np.random.default_rng(0),
    )
    for _ in range(STEPS):
        plain_step(model, optimizer, sample(data, rng))
    return model


def train_with_spma(teacher: Net, old: Batch, new: Batch) -> Net:
    features, logits = teacher(old.images)
    memory = charts.build_chart_memory(features)
    rows = charts.select_anchors(features, memory, budget=256)
    anchors = Anchors(old.images[rows], old.labels[rows], features[rows], logits[rows])

    model, teacher_params = nnx.clone(teacher), nnx.state(teacher, nnx.Param)
    optimizer, rng = (
        nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.Param),
        np.random.default_rng(0),
    )
    for _ in range(STEPS):
        spma_step(model, optimizer, sample(new, rng), sample(anchors, rng), memory, teacher_params)
    return model


def moved(data: Batch) -> Batch:
    return Batch(jnp.roll(data.images, 2, axis=2), data.labels)


def main() -> dict[str, dict[str, float]]:
    digits = load_digits()
    parts = train_test_split(digits.images / 16, digits.target, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, parts)
    train, test = Batch(train_images, train_labels), Batch(test_images, test_labels)

    teacher = train_plainly(Net(nnx.Rngs(0)), train)
    teacher.eval()  # Freezes BatchNorm's statistics, in the teacher and in its clones.
    models = {
        "teacher": teacher,
        "plain fine-tuning": train_plainly(nnx.clone(teacher), moved(train)),
        "SPMA-OG": train_with_spma(teacher, train, moved(train)),
    }
    scores = {}
    for name, model in models.items():
        features, logits = model(test.images)
        scores[name] = {
            "old": float(jnp.mean(logits.argmax(1) == test.labels)),
            "new": float(jnp.mean(model(moved(test).images)[1].argmax(1) == test.labels)),
            "cka": float(metrics.linear_cka(features, teacher(test.images)[0])),
        }
        print(f"{name:18}", *(f"{key} {value:.3f} " for key, value in scores[name].items()))
    return scores


if __name__ == "__main__":
    main()
