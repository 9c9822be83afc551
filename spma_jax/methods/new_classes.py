"""Learns one task's classes with a fresh head. Every incremental method builds on it."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax import losses
from spma_jax.methods.classifying import cross_entropy
from spma_jax.methods.optimizer import Descent
from spma_jax.models.backbones import ResNet18
from spma_jax.models.embedding import Embedding, Head
from spma_jax.models.layers import Training, folded
from spma_jax.training.inference import fresh_variables
from spma_jax.training.procedure import Learner, Procedure, Report, Step, Task, derive_seed

TURNS = 4


class Forward(NamedTuple):
    """A training pass. `inputs` is this device's share, and the rest is of the whole batch."""

    inputs: jax.Array
    features: jax.Array
    labels: jax.Array
    mask: jax.Array
    batch_stats: Any


@dataclass(frozen=True)
class NewClasses(Procedure):
    """Cross-entropy among the task's own classes, plus the anti-collapse term.

    The head has a column for every class of the protocol, so that all tasks have one shape.
    """

    network: Embedding
    head: Head
    num_classes: int
    descent: Descent
    warmup_epochs: int
    anti_collapse: float
    anti_collapse_beta: float
    rotation: bool  # each quarter turn of an image counts as another class
    frozen_statistics: bool

    def start_task(self, previous: Learner | None, task: Task) -> Learner:
        seed = derive_seed(int(task.seed), "weights")
        if previous is None:
            fresh = fresh_variables(self.network, task.train.first_row(), seed)
            weights, batch_stats = task.starting_variables(fresh)
            previous = Learner({"network": weights}, batch_stats)
        head = fresh_params(self._head, self.network.feature_dim, derive_seed(int(seed), "head"))
        params = {"network": previous.params["network"], "head": head}
        return Learner(params, previous.batch_stats, {"in_task": self.classes_of(task)})

    def classes_of(self, task: Task) -> np.ndarray:
        return np.isin(np.arange(self.num_classes), np.asarray(task.train.labels)[task.rows])

    def parameter_shapes(self, input_shape: tuple[int, ...]) -> dict[str, Any]:
        def init(module: Any, *shape: int) -> Any:
            inputs = np.zeros((1, *shape), np.float32)
            return jax.eval_shape(module.init, jax.random.key(0), inputs).get("params", {})

        head = init(self._head, self.network.feature_dim)
        return {"network": init(self.network, *input_shape), "head": head}

    def optimizer(self) -> optax.GradientTransformation:
        return self.descent.build(self.is_frozen)

    def is_frozen(self, name: str, epoch: jax.Array) -> Any:
        return name == "network" and epoch < self.warmup_epochs

    def loss(self, learner: Learner, step: Step) -> tuple[jax.Array, Report]:
        total, report, _ = self.loss_and_features(learner, step)
        return total, report

    def forward(self, learner: Learner, step: Step) -> Forward:
        inputs, labels, mask = step.inputs, step.share(step.labels), step.share(step.mask)
        if self.rotation:
            inputs, labels = quarter_turns(inputs, labels, self.num_classes)
            mask = jnp.tile(mask, TURNS)
        training = None if self.frozen_statistics else Training(mask, step.axis_name)
        features, updated = self.network.apply(
            _variables(learner), inputs, training, rngs=step.rngs, mutable=["batch_stats"]
        )
        warming_up = step.epoch < self.warmup_epochs
        features = jnp.where(warming_up, jax.lax.stop_gradient(features), features)
        features, labels, mask = step.gather((features, labels, mask))
        return Forward(inputs, features, labels, mask, updated["batch_stats"])

    def loss_and_features(self, learner: Learner, step: Step) -> tuple[jax.Array, Report, Any]:
        _, features, labels, mask, batch_stats = self.forward(learner, step)
        in_task = jnp.tile(learner.memory["in_task"], self.turns)
        logits = self.logits(learner, features)
        total = cross_entropy(jnp.where(in_task, logits, -jnp.inf), labels, mask)
        terms = {"cross_entropy": total}
        if self.anti_collapse:
            terms["anti_collapse"] = self.collapse(features, mask)
            total += self.anti_collapse * terms["anti_collapse"]
        return total, Report(terms, batch_stats), features

    def collapse(self, features: jax.Array, mask: jax.Array) -> jax.Array:
        return losses.anti_collapse_loss(features, beta=self.anti_collapse_beta, where=mask)

    def predict(self, learner: Learner, inputs: jax.Array) -> jax.Array:
        return embed(self.network, learner, inputs)

    features = predict

    def logits(self, learner: Learner, features: jax.Array) -> jax.Array:
        return self.head.logits(learner.params["head"], features)

    @property
    def turns(self) -> int:
        return TURNS if self.rotation else 1

    @property
    def _head(self) -> Any:
        return self.head.module(self.num_classes * self.turns)


def embed(network: Embedding, learner: Learner, inputs: jax.Array) -> jax.Array:
    """The features, under BatchNorm's running statistics."""
    return cast(jax.Array, network.apply(_variables(learner), inputs))


@functools.partial(jax.jit, static_argnums=0)
def for_prediction(network: Embedding, learner: Learner) -> Learner:
    """A frozen network in the form that `embed` runs fastest."""
    if not isinstance(backbone := network.backbone, ResNet18):
        return learner
    weights = folded(learner.params["network"], learner.batch_stats, backbone.dtype)
    return Learner({"network": weights}, {})


def quarter_turns(
    images: jax.Array, labels: jax.Array, num_classes: int
) -> tuple[jax.Array, jax.Array]:
    """Stacks the four anticlockwise turns of NHWC images. Turn k of class y is y + k * classes."""
    return (
        jnp.concatenate([jnp.rot90(images, turn, (1, 2)) for turn in range(TURNS)]),
        jnp.concatenate([labels + turn * num_classes for turn in range(TURNS)]),
    )


def network_only(learner: Learner, memory: Any = None) -> Learner:
    return Learner({"network": learner.params["network"]}, learner.batch_stats, memory)


@functools.partial(jax.jit, static_argnums=(0, 1))
def fresh_params(module: Any, input_dim: int, seed: jax.Array) -> Any:
    return module.init(jax.random.key(seed), jnp.zeros((1, input_dim)))["params"]


def _variables(learner: Learner) -> dict[str, Any]:
    return {"params": learner.params["network"], "batch_stats": learner.batch_stats}
