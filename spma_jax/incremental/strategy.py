"""What the incremental protocol asks of a method."""

import abc
import time
from dataclasses import dataclass, replace
from typing import Annotated, Any

import jax
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.incremental.task_training import TaskTraining, embed, network_only
from spma_jax.networks.architectures import Embedding, Head
from spma_jax.settings.fields import (
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Rule,
    Weight,
    one_of,
    share_of,
)
from spma_jax.settings.run import MethodSettings, Settings, preset_field, split_variant
from spma_jax.system.errors import UsageError
from spma_jax.system.memory import require_memory
from spma_jax.training.devices import Devices
from spma_jax.training.inference import Predictor, map_rows, variable_shapes
from spma_jax.training.loop import Phase, Trained, Trainer
from spma_jax.training.optimizers import Optimizer
from spma_jax.training.procedure import Learner, Task

HeadKind = Annotated[str, one_of("linear", "cosine")]
_Share = Annotated[Positive, Rule(lambda share: share <= 100, "at most 100")]
# The stored float32, its copies on the device and in a checkpoint, and the float64 of a solve.
_BYTES_FOR_A_VALUE = 32
_LESS_MEMORY = {
    "ranpac": "Lower presets.ranpac.width.",
    **dict.fromkeys(("fecam", "slca"), "methods=lda keeps one covariance for all classes."),
    **dict.fromkeys(
        ("gatf", "gatf_released", "adagauss"),
        "Lower model.feature_dim, or set classifier.covariance=low_rank.",
    ),
}


class IncrementalMethodSettings(MethodSettings):
    """What every incremental method has. Attributes with no annotation are not config fields."""

    holdout: Fraction = 0.0  # The share of each class, rounded down, that is never learned from.
    holdout_examples: CountOrZero = 0  # Held out to calibrate, if nothing else is; at most a tenth.

    # How a `Method`'s network is trained. "Frozen" means after the first task.
    head = "linear"
    rotates_first_task = False
    rotates_later_tasks = False
    frozen_backbone = False
    frozen_norms = False  # BatchNorm's statistics, scales and offsets
    revisits_old_tasks = False  # Each task trains on all images so far, as a first task does.
    resets_last_norm = False  # of a pretrained transformer, before the first task
    keeps_sums = False  # so that an update can add images to a class that it knows
    fixed_fields = tuple[str, ...]()  # that an update cannot change
    scores_by_head = False  # although it overrides `scores`
    counters_drift = False  # and so has nothing to do on a frozen backbone
    stores_logits = False  # beside each example that it replays
    keeps_its_softmax = False  # as published, whatever `softmax_over` says

    @property
    def trains_backbone(self) -> bool:
        """If not, it is frozen from the start, whatever `model.trainable` says."""
        return True

    @property
    def adds_to_known_classes(self) -> bool:
        return self.keeps_sums

    def _demands(self, settings: Settings) -> dict[str, Any]:
        is_frozen = settings.model.trainable == "none" or not self.trains_backbone
        if not (self.frozen_backbone and is_frozen):
            return {}
        # Nothing trains, so nothing is augmented, and the features can be stored.
        plain = dict(crop_padding=0, flip=False, trivial_augment=False, min_crop_area=0.0)
        plain["central_crop"] = settings.data.has_border
        return {"model.trainable": "none"} | {f"data.{name}": v for name, v in plain.items()}

    def make_head(self) -> Head:
        return Head(self.head)

    def _replay_size(self, settings: Any) -> int:
        return self.replay_size

    def _needs_examples(self, settings: Settings) -> bool:
        return bool(self._replay_size(settings))

    def _first_training(self, training: TaskTraining) -> TaskTraining:
        """How the first task of a `Method` trains, given how the config would train it."""
        return training

    def for_later_tasks(self, training: TaskTraining) -> TaskTraining:
        """How the later tasks of a `Method` train, given how the config would train them."""
        optimizer = replace(training.optimizer_settings, frozen_norms=self.frozen_norms)
        return replace(
            training,
            optimizer_settings=replace(optimizer, spares_idle_heads=True),
            frozen_statistics=training.frozen_statistics or self.frozen_norms,
        )


class OptimizerSettings(IncrementalMethodSettings):
    """For a method that trains its later tasks by an optimizer of its own, with no warm-up."""

    optimizer: Annotated[str, one_of("sgd", "adam")] = "sgd"  # For all tasks but the first.
    learning_rate: Rate = 0.05  # In those tasks.
    head_rate_factor: Rate = 1.0  # The head's rate, over the network's.
    weight_decay: Weight = 2e-4  # On all parameters that get a gradient.
    clip_norm: NonNegative = 1.0  # The greatest length of the gradient; 0 for no limit.
    epoch_share: _Share = 0.5  # Those tasks' epochs, as a share of `epochs`.
    batch_share: Positive = 0.5  # Their batch with any turns, as a share of `batch_size`.
    milestones: tuple[Fraction, ...] = (0.45, 0.9)  # Shares of their epochs where the rate falls.

    counters_drift = keeps_its_softmax = True

    def for_later_tasks(self, training: TaskTraining) -> TaskTraining:
        epochs = max(share_of(training.epochs, self.epoch_share), 1)
        batch_size = max(share_of(training.batch_size, self.batch_share), 1)
        optimizer = Optimizer.of(self, epochs, training.optimizer_settings.momentum)
        optimizer = replace(optimizer, adam=self.optimizer == "adam")
        training = replace(training, epochs=epochs, batch_size=batch_size, warmup_epochs=0)
        return super().for_later_tasks(replace(training, optimizer_settings=optimizer))


@dataclass(frozen=True)
class Strategy(Predictor):
    """How to train each task, what to save of it, and how to classify by that.

    What is saved is the *model*: a `Learner` of the network, with the classifier's state as its
    memory. Its structure and shapes are the same after every task.
    """

    first: TaskTraining  # trains the first task, once for all strategies with an equal one
    later: tuple[TaskTraining, ...]  # train each of the others, in turn
    network: Embedding  # gives the features in which the classes are stored

    @abc.abstractmethod
    def end_task(self, trained: Learner, before: Learner | None, task: Task) -> Learner:
        """The new model, from the task's last phase and the model before the task."""

    @abc.abstractmethod
    def blank_memory(self) -> Any:
        """The classifier's state with no class learned. An update pads it for more classes."""

    def check_classes(self, name: str, known: tuple[str, ...], given: tuple[str, ...]) -> None:
        """Refuses an update whose `given` classes the method cannot learn."""

    @property
    def adds_classes_untrained(self) -> bool:
        """Whether `end_task` alone can learn a class, with the network left as it is."""
        return True

    def layout(self, memory: Any) -> Any:
        """What must be equal for one strategy to go on from the memory of another."""
        return jax.tree.structure(memory)

    def memory_size(self) -> int:
        return sum(map(np.size, jax.tree.leaves(self.blank_memory())))

    def learned_memory(self, model: Learner) -> Any:
        """What the method stores beyond its network and any head."""
        return model.memory

    def class_means(self, model: Learner) -> Any:
        """The stored (classes, d) means, whose drift the diagnostics measure, or None."""
        return model.memory.means

    def mean_features(self, model: Learner, task: Task) -> np.ndarray:
        """What each of the task's images would now add to its class's mean."""
        data = task.train.unaugmented()
        return map_rows(embed, self.network, network_only(model), data, task.rows)

    def features(self, model: Learner, inputs: jax.Array) -> jax.Array:
        return embed(self.network, model, inputs)

    def blank_model(self, row: Dataset, stored_examples: int) -> Learner:
        variables = variable_shapes(self.first.network, row)
        params, batch_stats = (
            {"network": variables.get("params", {})},
            variables.get("batch_stats", {}),
        )
        return Learner(params, batch_stats, self.blank_memory())

    def later_phases(self, folder: str, title: str, task: Task) -> list[Phase]:
        phases = []
        for index, training in enumerate(self.later):
            own = replace(training.scheduled(task), seed=task.seed_for(name := training.folder))
            title += f", {name}" if index else ""
            phases.append(Phase(f"{folder}/{name}", title, training, own))
        return phases

    def finish(self, trained: Trained, before: Learner | None, task: Task) -> Trained:
        """`end_task`, with its time added to the training's."""
        started = time.monotonic()
        model = jax.device_get(self.end_task(trained.learner, before, task.on_device()))
        return Trained(model, trained.seconds + time.monotonic() - started)

    def check_memory(self, name: str) -> None:
        """Refuses a classifier that this host could not fit."""
        classes, dim = self.first.num_classes, self.network.feature_dim
        what = f"{name} on {classes:,} classes of {dim:,} features"
        advice = _LESS_MEMORY.get(split_variant(name)[0], "Use fewer features, or methods=ncm.")
        try:
            values = self.memory_size()
        except MemoryError as error:  # The system refused even blanks that are never touched.
            raise UsageError(f"{what} needs more memory than there is. {advice}") from error
        require_memory(_BYTES_FOR_A_VALUE * values, what, advice)

    def check_batches(self, name: str, devices: Devices) -> None:
        """Refuses later tasks' batches that the devices cannot share."""
        devices.require_shareable("batch_size", self.first.batch_size)
        for images in (training.images_per_batch for training in self.later):
            if not images or images % devices.size:
                raise UsageError(
                    f"batch_size and presets.{preset_field(name)}.batch_share give {name} batches "
                    f"of {images} images, which {devices.size} device(s) cannot share"
                )


def train_phases(trainer: Trainer, phases: list[Phase], learner: Any) -> Trained:
    """Trains each phase from the learner that the one before it gave."""
    seconds = 0.0
    for phase in phases:
        on_device = phase._replace(task=phase.task.on_device())
        learner, spent = trainer.fit(on_device, jax.device_put(learner))
        seconds += spent
    return Trained(learner, seconds)
