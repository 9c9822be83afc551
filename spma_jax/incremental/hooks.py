"""Runs a `Method` as a strategy of the incremental protocol."""

from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.data.dataset import Dataset, View
from spma_jax.experiment.plan import MethodPlan
from spma_jax.incremental import hooked_training
from spma_jax.incremental.hooked_training import HookedTraining, SavedMemory, TrainingMemory
from spma_jax.incremental.strategy import Strategy
from spma_jax.incremental.task_training import TaskTraining, network_only
from spma_jax.method import Arrays, CurrentTask, Method, Query
from spma_jax.networks.architectures import Embedding
from spma_jax.networks.backbones import build_backbone, viewed_shape
from spma_jax.networks.layers import HE_FAN_OUT
from spma_jax.system import hosts
from spma_jax.system.errors import UsageError
from spma_jax.training.devices import Devices
from spma_jax.training.procedure import Learner, Step, Task
from spma_jax.training.replay import StoredExamples


@dataclass(frozen=True)
class Hooked(Strategy):
    training: HookedTraining  # which is in `later` too, unless the backbone is frozen
    preset: Any
    stored_shape: tuple[int, ...]
    replay_size: int

    @classmethod
    def build(cls, plan: MethodPlan, shape: tuple[int, ...], num_classes: int) -> "Hooked":
        settings, preset = plan.settings, plan.preset
        viewed, rotation = viewed_shape(settings.data, shape), settings.rotation and len(shape) > 1
        network = Embedding.unprojected(build_backbone(settings, shape, HE_FAN_OUT), viewed)
        plain = TaskTraining.of(settings, network, preset.make_head(), num_classes, 0.0)
        first = plain.for_first_task(settings, rotation and preset.rotates_first_task)
        if preset.frozen_backbone and settings.model.trainable == "none":
            first = replace(first, epochs=0, rotation=False)
        later = preset.for_later_tasks(first if preset.revisits_old_tasks else plain)
        among_seen = settings.softmax_over == "seen" and not preset.keeps_its_softmax
        training = HookedTraining(
            **vars(replace(later, rotation=rotation and preset.rotates_later_tasks)),
            method=cast(Method, plan.method),
            input_shape=viewed,
            view=View.for_training(settings.data, shape),
            replay_batch_size=preset.replay_batch_size,
            softmax_over_seen=among_seen,
        )
        phases = () if preset.frozen_backbone else (training,)
        first, places = preset._first_training(first), preset._replay_size(settings)
        strategy = cls(first, phases, network, training, preset, shape, places)
        if plan.digest:
            strategy.rehearse()
        return strategy

    def end_task(self, trained: Learner, before: Learner | None, task: Task) -> Learner:
        training, method = self.training, self.training.method
        memory: SavedMemory = self.blank_memory() if before is None else before.memory
        if trained is not before:  # With a frozen backbone, nothing has trained.
            memory = memory._replace(head=self._by_turn(trained.params["head"]))
        if isinstance(trained.memory, TrainingMemory):  # `start_epoch` may have changed it.
            memory = memory._replace(method=trained.memory.method)
        now = hooked_training.with_head(trained.replace(memory=memory))
        if "method" not in now.params:
            now = now.replace(params=now.params | training.own_params(memory.method, task.seed))
        old = before and hooked_training.with_head(before)
        if old and method._overrides("_final_head"):
            head = method._final_head(training.context(now, old, memory, task, None))
            memory = memory._replace(head=self._by_turn(head))
            now = now.replace(params=now.params | {"head": head})
        if (stored := memory.replay) is not None:
            current = training.context(now, old, memory, task, None)
            chosen = method.select_examples(current)
            order = hosts.from_leader(lambda: chosen)
            logits = _logits_so_far(current)[order] if self.preset.stores_logits else None
            memory = memory._replace(replay=stored.renewed(task.train, task.rows[order], logits))
        own = method.end_task(training.context(now, old, memory, task, None))
        memory = memory._replace(method=hooked_training.typed_like(memory.method, own))
        return network_only(trained, memory._replace(seen=memory.seen | training.classes_of(task)))

    def scores(self, model: Learner[SavedMemory], inputs: jax.Array) -> jax.Array:
        scores = self.training.method.scores(self._query(model, inputs))
        return jnp.where(model.memory.seen, scores, -jnp.inf)

    def familiarity(self, model: Learner[SavedMemory], inputs: jax.Array) -> jax.Array:
        return self.training.method._familiarity(self._query(model, inputs))

    @property
    def measures_familiarity(self) -> bool:
        return self.training.method._overrides("_familiarity")

    def drawn_scores(self, model: Learner[SavedMemory]) -> tuple[np.ndarray, np.ndarray] | None:
        return self.training.method._drawn_scores(model.memory.method)

    def after_removal(self, model: Learner[SavedMemory]) -> Learner:
        own = self.training.method._after_removal(dict(model.memory.method))
        own = hooked_training.typed_like(model.memory.method, own)
        return model.replace(memory=model.memory._replace(method=own))

    def memory_size(self) -> int:
        own = self.training.method.init_memory(self.training.setup())
        return sum(map(np.size, jax.tree.leaves(own)))

    @property
    def adds_classes_untrained(self) -> bool:
        return self.training.method._overrides("scores") and not self.preset.scores_by_head

    def _query(self, model: Learner[SavedMemory], inputs: jax.Array) -> Query:
        network = self.training.as_network(hooked_training.with_head(model))
        features, classes = network.features(inputs), len(model.memory.seen)
        return Query(features, network.logits(features)[:, :classes], model.memory.method)

    def blank_memory(self) -> SavedMemory:
        setup, size = self.training.setup(), self.replay_size
        own = jax.tree.map(_as_a_device_holds, self.training.method.init_memory(setup))
        logits = setup.num_classes * self.preset.stores_logits
        replay = StoredExamples.blank(size, self.stored_shape, logits) if size else None
        seen = np.zeros(setup.num_classes, bool)
        return SavedMemory(seen, self._by_turn(setup.params["head"]), own, replay)

    def blank_model(self, row: Dataset, stored_examples: int) -> Learner:
        model = super().blank_model(row, stored_examples)
        replay = model.memory.replay if stored_examples else None
        return model.replace(memory=model.memory._replace(replay=replay))

    def rehearse(self) -> None:
        """Traces `loss` and `scores`, so that a mistake in them shows before any training."""
        training, labels = self.training, np.zeros(self.training.images_per_batch, np.int32)
        inputs = np.zeros((len(labels), *training.input_shape), np.float32)
        model = super().blank_model(Dataset(inputs, None, 0, None), 0)

        def trace(model: Learner, own: Arrays, inputs: jax.Array, labels: jax.Array) -> None:
            old, (seen, _, *stored) = hooked_training.with_head(model), model.memory
            memory = TrainingMemory(seen, old, jnp.tile(seen, training.turns), *stored)
            step = Step(inputs, labels, labels == 0, labels[0], labels[0], jax.random.key(0), None)
            training.loss(Learner(old.params | own, old.batch_stats, memory), step)
            self.scores(model, inputs)

        jax.eval_shape(trace, model, training.own_params(model.memory.method, 0), inputs, labels)

    def check_batches(self, name: str, devices: Devices) -> None:
        super().check_batches(name, devices)
        if self.replay_size:
            devices.require_shareable(f"replay_batch_size of {name}", self.preset.replay_batch_size)

    def check_classes(self, name: str, known: tuple[str, ...], given: tuple[str, ...]) -> None:
        if self.preset.revisits_old_tasks:
            if missing := [label for label in known if label not in given]:
                raise UsageError(f"{name} trains on every class, but --data lacks {missing[:10]}")
        elif (again := sorted({*known} & {*given})) and not self.preset.keeps_sums:
            raise UsageError(f"{name} learns only new classes, but the model knows {again[:10]}")

    def layout(self, memory: Any) -> Any:
        fixed = [getattr(self.preset, name) for name in self.preset.fixed_fields]
        return super().layout(memory), self.training.head, self.training.turns, fixed

    def learned_memory(self, model: Learner[SavedMemory]) -> Any:
        return model.memory.method, model.memory.replay

    def class_means(self, model: Learner[SavedMemory]) -> Any:
        means, dim = model.memory.method.get("means", ()), self.network.feature_dim
        return means if np.shape(means) == (self.first.num_classes, dim) else None

    def _by_turn(self, head: Arrays) -> Arrays:
        """Splits the head's outputs into (turns, classes), with the turns that later tasks use."""

        def split(array: Any) -> Any:
            turns = np.reshape(array, (*array.shape[:-1], -1, self.first.num_classes))
            return turns[..., : self.training.turns, :]

        return {name: split(array) if array.ndim else array for name, array in head.items()}


def _logits_so_far(task: CurrentTask) -> np.ndarray:
    logits = task.network.logits(jnp.asarray(task.features(), jnp.float32))
    return np.where(task.old_classes | task.new_classes, logits, 0)


def _as_a_device_holds(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
