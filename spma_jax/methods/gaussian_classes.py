"""What GATF and AdaGauss keep of a task: class Gaussians, moved along as the network changes."""

import functools
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np

from spma_jax import gaussians
from spma_jax.config.incremental import ClassifierSettings
from spma_jax.methods.gatf import Gatf
from spma_jax.methods.new_classes import NewClasses, embed, network_only
from spma_jax.methods.strategy import Strategy
from spma_jax.models.embedding import Embedding
from spma_jax.training.inference import map_rows
from spma_jax.training.procedure import Learner, Task, derive_seed

_fit = jax.jit(gaussians.fit_gaussians, static_argnames=("num_classes", "covariance", "rank"))


@dataclass(frozen=True)
class GaussianClasses(Strategy):
    classifier: ClassifierSettings

    def conclude(self, trained: Learner, kept: Learner | None, task: Task) -> Learner:
        classes = task_gaussians(self.first, trained, task, **self._form)
        if kept is not None:
            method, seed = cast(Gatf, self.later[-1].method), derive_seed(int(task.seed), "push")
            classes = gaussians.merge_gaussians(_push(method, trained, kept.memory, seed), classes)
        return network_only(trained, classes)

    def blank_memory(self) -> gaussians.ClassGaussians:
        fit = functools.partial(_fit, num_classes=self.first.num_classes, **self._form)
        row = np.zeros((1, self.first.network.feature_dim), np.float32)
        shapes = jax.eval_shape(fit, row, np.zeros(1, np.int32))
        return jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shapes)

    @property
    def _form(self) -> dict[str, Any]:
        return {"covariance": self.classifier.covariance, "rank": self.classifier.rank}

    def scores(self, kept: Learner, inputs: jax.Array) -> jax.Array:
        return -gaussians.class_distances(
            self.first.predict(kept, inputs),
            kept.memory,
            shrinkage=self.classifier.shrinkage,
            normalize=self.classifier.normalize,
        )


def task_gaussians(
    method: NewClasses, learner: Learner, task: Task, **form: Any
) -> gaussians.ClassGaussians:
    data, views = task.train, plain_features(method.network, learner, task)
    # All of the padded rows keep one shape for every task.
    features = np.zeros((len(views), len(data.labels), method.network.feature_dim), np.float32)
    labels = np.full(features.shape[:2], -1, np.int32)
    features[:, task.rows] = views
    labels[:, task.rows] = np.asarray(data.labels)[task.rows]
    return _fit(np.concatenate(features), labels.ravel(), num_classes=method.num_classes, **form)


def plain_features(network: Embedding, learner: Learner, task: Task) -> list[np.ndarray]:
    """Of the task's plain training images and, if training flips them, of their mirrors."""
    data, learner = task.train.unaugmented(), network_only(learner)
    mirrored = task.train.view is not None and task.train.view.flip
    views = (False, True) if mirrored else (False,)
    return [map_rows(embed, network, learner, data, task.rows, mirrored=view) for view in views]


@functools.partial(jax.jit, static_argnums=0)
def _push(
    method: Gatf, trained: Learner, classes: gaussians.ClassGaussians, seed: jax.Array
) -> gaussians.ClassGaussians:
    adapter, samples = functools.partial(method.adapt, trained), method.settings.num_samples
    return gaussians.push_gaussians(jax.random.key(seed), classes, adapter, num_samples=samples)
