"""Trains the network on one task's classes. Every incremental method builds on this."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from spma_jax import gaussians, losses
from spma_jax._maths.rows import cross_entropy
from spma_jax.networks.architectures import Embedding, Head
from spma_jax.networks.backbones import ResNet
from spma_jax.networks.layers import Training, folded
from spma_jax.settings.fields import Weight, share_of
from spma_jax.settings.incremental import IncrementalSettings
from spma_jax.training.inference import fresh_variables, map_rows
from spma_jax.training.optimizers import Optimizer
from spma_jax.training.procedure import Learner, Procedure, Report, Step, Task, derive_seed
from spma_jax.training.programs import is_on, jitted

TURNS = 4


class TaskMemory(NamedTuple):
    in_task: Any  # a mask of the task's classes


@dataclass(frozen=True)
class TaskTraining(Procedure):
    """Cross-entropy among the task's own classes with a fresh head, plus any anti-collapse term.

    The head has a column for every class of the protocol, so that all tasks have one shape.
    """

    folder: ClassVar[str] = "network"  # of its checkpoints and logs, within the task's

    network: Embedding
    head: Head
    num_classes: int
    optimizer_settings: Optimizer
    epochs: int
    batch_size: int  # rows, of which each image gives one for each turn
    warmup_epochs: int
    anti_collapse: Weight
    anti_collapse_beta: float
    frozen_statistics: bool
    rotation: bool = False  # each quarter turn of an image counts as another class

    @classmethod
    def of(
        cls, settings: Any, network: Embedding, head: Head, num_classes: int, anti_collapse: float
    ) -> Self:
        """How the config trains a later task."""
        optimizer = Optimizer.of(settings, settings.epochs, settings.momentum)
        schedule = settings.epochs, settings.batch_size, share_of(settings.epochs, settings.warmup)
        terms = anti_collapse, settings.anti_collapse_beta, settings.frozen_statistics
        return cls(network, head, num_classes, optimizer, *schedule, *terms)

    def for_first_task(self, settings: IncrementalSettings, rotation: bool) -> Self:
        optimizer = replace(self.optimizer_settings, learning_rate=settings.first_learning_rate)
        return replace(self, optimizer_settings=optimizer, rotation=rotation)

    def scheduled(self, task: Task) -> Task:
        """The task, with this training's epochs and images in a batch."""
        return replace(task, epochs=self.epochs, batch_size=self.images_per_batch)

    def start_task(self, previous: Learner | None, task: Task) -> Learner:
        seed = task.seed_for("weights")
        if previous is None:
            fresh = fresh_variables(self.network, task.train.first_row(), seed)
            weights, batch_stats = task.starting_variables(fresh)
            previous = Learner({"network": weights}, batch_stats)
        dim, head_seed = self.network.feature_dim, derive_seed(int(seed), "head")
        head = fresh_params(self.head_module, dim, head_seed)
        params = {"network": previous.params["network"], "head": head}
        return Learner(params, previous.batch_stats, TaskMemory(self.classes_of(task)))

    def classes_of(self, task: Task) -> np.ndarray:
        return np.isin(np.arange(self.num_classes), task.labels)

    def optimizer(self) -> optax.GradientTransformation:
        return self.optimizer_settings.build(self.is_frozen)

    def is_frozen(self, name: str, epoch: jax.Array) -> Any:
        return name == "network" and epoch < self.warmup_epochs

    def loss(self, learner: Learner, step: Step) -> tuple[jax.Array, Report]:
        return self.loss_and_features(learner, step)[:2]

    def loss_and_features(self, learner: Learner, step: Step) -> tuple[jax.Array, Report, Any]:
        inputs, labels, mask = self.local_batch(step)
        features, batch_stats = self.training_pass(learner, step, inputs, mask)
        features, labels, mask = step.gather((features, labels, mask))
        in_task = jnp.tile(learner.memory.in_task, self.turns)
        logits = self.head.logits(learner.params["head"], features)
        total = cross_entropy(jnp.where(in_task, logits, -jnp.inf), labels, mask)
        terms = {"cross_entropy": total}
        if is_on(self.anti_collapse):
            terms["anti_collapse"] = self.collapse(features, mask)
            total += self.anti_collapse * terms["anti_collapse"]
        return total, Report(terms, batch_stats), features

    def local_batch(self, step: Step) -> tuple[jax.Array, jax.Array, jax.Array]:
        """This device's inputs, labels and mask."""
        inputs, labels, mask = step.inputs, step.share(step.labels), step.share(step.mask)
        if not self.rotation:
            return inputs, labels, mask
        return *quarter_turns(inputs, labels, self.num_classes), jnp.tile(mask, TURNS)

    def training_pass(
        self, learner: Learner, step: Step, inputs: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, Any]:
        """The features of this device's inputs, and BatchNorm's new statistics."""
        training = None if self.frozen_statistics else Training(mask, step.axis_name)
        features, updated = self.network.apply(
            _variables(learner), inputs, training, rngs=step.rngs, mutable=["batch_stats"]
        )
        warming_up = step.epoch < self.warmup_epochs
        features = jnp.where(warming_up, jax.lax.stop_gradient(features), features)
        return features, updated["batch_stats"]

    def collapse(self, features: jax.Array, mask: jax.Array) -> jax.Array:
        return losses.anti_collapse_loss(features, beta=self.anti_collapse_beta, where=mask)

    @property
    def turns(self) -> int:
        return TURNS if self.rotation else 1

    @property
    def images_per_batch(self) -> int:
        return self.batch_size // self.turns

    @property
    def head_module(self) -> Any:
        return self.head.module(self.num_classes * self.turns)


def quarter_turns(images: Any, labels: Any, num_classes: int) -> tuple[jax.Array, jax.Array]:
    """Each image in all four turns. Turn k of class y has the label y + k * num_classes."""
    images = jnp.concatenate([jnp.rot90(images, turn, (1, 2)) for turn in range(TURNS)])
    return images, jnp.concatenate([labels + turn * num_classes for turn in range(TURNS)])


def embed(network: Embedding, learner: Learner, inputs: jax.Array) -> jax.Array:
    """The features, under BatchNorm's running statistics."""
    return cast(jax.Array, network.apply(_variables(learner), inputs))


def task_gaussians(network: Embedding, learner: Learner, task: Task, **form: Any) -> Any:
    """The Gaussians of the task's classes, in the `form` that `fit_gaussians` takes."""
    form = {"covariance": "full", "rank": 16} | form  # An omitted default would compile again.
    data, views = task.train, plain_features(network, learner, task)
    # All of the padded rows keep one shape for every task.
    features = np.zeros((len(views), len(data.labels), network.feature_dim), np.float32)
    labels = np.full(features.shape[:2], -1, np.int32)
    features[:, task.rows] = views
    labels[:, task.rows] = task.labels
    return jitted(_fit, tuple(sorted(form.items())))(np.concatenate(features), labels.ravel())


def _fit(form: Any, features: jax.Array, labels: jax.Array) -> Any:
    return gaussians.fit_gaussians(features, labels, **dict(form))


def plain_features(network: Embedding, learner: Learner, task: Task) -> list[np.ndarray]:
    """The features of the task's images and, if training flips them, those of their mirrors."""
    data, learner = task.train.unaugmented(), network_only(learner)
    mirrored = task.train.view is not None and task.train.view.flip
    views = (False, True) if mirrored else (False,)
    return [map_rows(embed, network, learner, data, task.rows, mirrored=view) for view in views]


def for_prediction(network: Embedding, learner: Learner) -> Learner:
    """A frozen network in the form that `embed` runs fastest."""
    if not isinstance(backbone := network.backbone, ResNet):
        return learner
    weights = folded(learner.params["network"], learner.batch_stats, backbone.dtype)
    return Learner({"network": weights}, {})


def network_only(learner: Learner, memory: Any = None) -> Learner:
    """The learner without its head or any other parameters, and with another memory."""
    return Learner({"network": learner.params["network"]}, learner.batch_stats, memory)


def fresh_params(module: Any, input_dim: int, seed: Any) -> Any:
    return jitted(_initialised, module, input_dim)(seed)


def _initialised(module: Any, input_dim: int, seed: jax.Array) -> Any:
    return module.init(jax.random.key(seed), jnp.zeros((1, input_dim)))["params"]


def _variables(learner: Learner) -> dict[str, Any]:
    return {"params": learner.params["network"], "batch_stats": learner.batch_stats}
