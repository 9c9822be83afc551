"""Runs a `Method` in the shift protocol: its loss takes the place of the new data's term."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from spma_jax.experiment.plan import MethodPlan
from spma_jax.method import Batch, Method, Network, Setup, own_params
from spma_jax.networks.architectures import Classifier, Outputs
from spma_jax.shift.methods.spma import Spma, SpmaMemory, StudentStart
from spma_jax.system.errors import UsageError
from spma_jax.training.procedure import Learner, Step, Task, zeros_like
from spma_jax.training.step import Terms

_INCREMENTAL_HOOKS = ("init_memory", "start_epoch", "select_examples", "end_task", "scores")


def check_hooks(plan: MethodPlan) -> None:
    if plan.method and (hooks := list(filter(plan.method._overrides, _INCREMENTAL_HOOKS))):
        raise UsageError(
            f"{plan.name} has {hooks[0]}, but the shift protocol calls only loss and init_params"
        )
    if plan.preset.replay_size:
        raise UsageError(f"{plan.name} has a replay_size, but in a shift it is presets.own.replay")


class _Architecture(NamedTuple):
    model: Classifier

    def features(self, learner: Learner, inputs: jax.Array) -> jax.Array:
        return cast(Outputs, self.model.apply(learner.variables, inputs)).features

    def logits(self, learner: Learner, features: jax.Array) -> jax.Array:
        latent, head = learner.params["latent"], learner.params["head"]
        if self.model.feature_layer == "backbone":
            features = jax.nn.relu(features @ latent["kernel"] + latent["bias"])
        return features @ head["kernel"] + head["bias"]


@dataclass(frozen=True)
class HookedStudent(Spma):
    method: Method

    def start_task(self, previous: StudentStart, task: Task) -> Learner[SpmaMemory]:
        learner = super().start_task(previous, task)
        dim = previous.anchors.teacher.features.shape[1]
        setup = Setup(self.model.num_classes, dim, zeros_like(learner.params))
        params = learner.params | own_params(self.method, setup, {}, task.seed)
        memory = learner.memory._replace(teacher_params=learner.params)
        return Learner(params, learner.batch_stats, memory)

    def new_terms(self, learner: Learner, step: Step, new: Outputs, replayed: Any) -> Terms:
        # The statistics are frozen, and so are still the teacher's.
        teacher = Network(
            learner.memory.teacher_params, learner.batch_stats, _Architecture(self.model)
        )
        every = jnp.ones(new.logits.shape[1], bool)
        make_batch: Any = functools.partial(
            Batch,
            _classes=every,
            old_classes=every,
            new_classes=every,
            network=Network._of(learner, teacher.architecture),
            old_network=teacher,
            memory={},
            params=learner.params.get("method", {}),
            # The anchors' order is drawn from the task's key too.
            key=jax.random.fold_in(jax.random.fold_in(step.task_key, 2**31 - 1), step.index),
            epoch=step.epoch,
        )
        replay = None
        if replayed is not None:
            student, stored, labels, mask = replayed
            replay = make_batch(*student, labels, mask, lambda: stored.features)
        embed_old = lambda: step.gather(teacher.features(step.inputs))  # noqa: E731
        return self.method.loss(make_batch(*new, step.labels, step.mask, embed_old, replay=replay))
