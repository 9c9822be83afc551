"""Trains a later task on the loss of a `Method`, and makes the contexts that its hooks get."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.data.dataset import View
from spma_jax.incremental.task_training import TaskTraining, embed
from spma_jax.method import Arrays, Batch, CurrentTask, Method, Network, Setup, own_params
from spma_jax.networks.architectures import Embedding, Head
from spma_jax.training.procedure import Learner, Report, Step, Task, zeros_like
from spma_jax.training.replay import StoredExamples


class SavedMemory(NamedTuple):
    """What a model holds beside its backbone."""

    seen: Any  # a mask of the classes so far
    head: Arrays  # with an axis for the turns, so that an update can add classes along the last
    method: Arrays
    replay: StoredExamples | None


class TrainingMemory(NamedTuple):
    in_task: Any
    old: Learner  # the backbone and head as the task began
    seen: Any  # a mask of the old classes, repeated for each turn
    method: Arrays
    replay: StoredExamples | None


class _Architecture(NamedTuple):
    network: Embedding
    head: Head

    def features(self, learner: Learner, inputs: jax.Array) -> jax.Array:
        return embed(self.network, learner, inputs)

    def logits(self, learner: Learner, features: jax.Array) -> jax.Array:
        return self.head.logits(learner.params["head"], features)


@dataclass(frozen=True, kw_only=True)
class HookedTraining(TaskTraining):
    """The old classes keep their columns of the head."""

    method: Method
    input_shape: tuple[int, ...]  # as the network sees it
    view: View | None
    replay_batch_size: int
    softmax_over_seen: bool

    def start_task(self, previous: Any, task: Task) -> Learner[TrainingMemory]:
        learner, old = super().start_task(previous, task), with_head(previous)
        saved: SavedMemory = previous.memory
        seen, heads = np.tile(saved.seen, self.turns), (old.params["head"], learner.params["head"])
        head = jax.tree.map(lambda a, b: np.where(seen, a, b) if np.ndim(a) else a, *heads)
        params = learner.params | {"head": head} | self.own_params(saved.method, task.seed)
        memory = TrainingMemory(learner.memory.in_task, old, seen, saved.method, saved.replay)
        return Learner(params, old.batch_stats, memory)

    def acts_before(self, epoch: int, task: Task) -> bool:
        return self.method._overrides("start_epoch")

    def start_epoch(self, learner: Learner[TrainingMemory], task: Task, epoch: int) -> Learner:
        memory = learner.memory
        own = self.method.start_epoch(self.context(learner, memory.old, memory, task, epoch))
        return learner.replace(memory=memory._replace(method=typed_like(memory.method, own)))

    def loss(self, learner: Learner[TrainingMemory], step: Step) -> tuple[jax.Array, Report]:
        memory, parts = learner.memory, [self.local_batch(step)]
        if memory.replay is not None:
            parts.append(memory.replay.local_batch(step, self.view, self.replay_batch_size))
        # In one pass, so that BatchNorm sees the replayed examples beside the new ones.
        inputs, labels, mask = map(jnp.concatenate, zip(*parts, strict=True))
        features, batch_stats = self.training_pass(learner, step, inputs, mask)
        network, old = self.as_network(learner), self.as_network(memory.old)
        new_classes, count = jnp.tile(memory.in_task, self.turns), len(parts[0][0])
        make_batch = functools.partial(
            Batch,
            old_classes=memory.seen,
            new_classes=new_classes,
            network=network,
            old_network=old,
            memory=memory.method,
            params=learner.params.get("method", {}),
            key=jax.random.fold_in(step.task_key, step.index),
            epoch=step.epoch,
            _epochs=self.epochs,
        )

        def batch_of(rows: slice, classes: jax.Array) -> Batch:
            z, y, is_real = step.gather((features[rows], labels[rows], mask[rows]))
            embed_old = lambda: step.gather(old.features(inputs[rows]))  # noqa: E731
            return make_batch(z, network.logits(z), y, is_real, embed_old, classes)

        seen = memory.seen | new_classes
        batch = batch_of(slice(count), seen if self.softmax_over_seen else new_classes)
        if (stored := memory.replay) is not None:
            replay = batch_of(slice(count, None), seen)
            if stored.logits is not None:
                logits = stored.logits[stored.drawn(step, self.replay_batch_size)]
                replay = replace(replay, _stored_logits=logits)
            batch = replace(batch, replay=replay)
        terms = self.method.loss(batch)
        return jnp.asarray(sum(terms.values())), Report(terms, batch_stats)

    def setup(self) -> Setup:
        def zeros(module: Any, *shape: int) -> Any:
            variables = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, *shape), "f"))
            return zeros_like(variables.get("params", {}))

        network, dim = zeros(self.network, *self.input_shape), self.network.feature_dim
        params = {"network": network, "head": zeros(self.head_module, dim)}
        return Setup(self.num_classes, dim, params)

    def own_params(self, memory: Arrays, seed: Any) -> Arrays:
        has_params = self.method._overrides("init_params")
        return own_params(self.method, self.setup(), memory, seed) if has_params else {}

    def as_network(self, learner: Learner) -> Network:
        return Network._of(learner, _Architecture(self.network, self.head))

    def context(self, now: Learner, old: Any, memory: Any, task: Task, epoch: Any) -> CurrentTask:
        """What the hooks on the host are given. They may change its arrays, which are copies."""
        networks = self.as_network(now), old and self.as_network(old)
        own, params = jax.tree.map(np.array, (memory.method, now.params.get("method", {})))
        classes = np.array(memory.seen[: self.num_classes]), self.classes_of(task)
        current, stored = CurrentTask(*networks, own, params, *classes, task, epoch), memory.replay
        current = replace(current, _places=0 if stored is None else len(stored.labels))
        if stored is None or not stored.count:
            return current
        replayed = replace(task, train=stored.data(self.view), rows=np.arange(stored.count))
        return replace(current, replay=replace(current, _task=replayed))


def with_head(model: Learner[SavedMemory]) -> Learner:
    """The model's network, with its head among the params as in training."""
    head = jax.tree.map(lambda a: a.reshape(*a.shape[:-2], -1) if a.ndim else a, model.memory.head)
    return Learner(model.params | {"head": head}, model.batch_stats)


def typed_like(blank: Arrays, memory: Arrays) -> Arrays:
    return jax.tree.map(lambda old, new: np.asarray(new, old.dtype), blank, memory)
