"""The settings of the class-incremental protocol. The defaults are GATF's, for CIFAR-100."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from spma_jax.settings.data import VIEW, DataSettings
from spma_jax.settings.fields import (
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Role,
    Section,
    Weight,
    rule,
    setting,
)
from spma_jax.settings.run import OF_A_WORKDIR, ModelSettings, Settings

_IS_ORDER = rule(lambda all: sorted(all) == list(range(len(all))), "a shuffle of 0, 1, 2 and so on")
_SPLIT = Role.COMMON | Role.RUN_ONLY | Role.RUNNER  # It cuts the classes into tasks.
Covariance = Literal["full", "shared", "diagonal", "low_rank"]
SampleCount = Annotated[int, rule(lambda value: value >= 2, "at least 2")]


class IncrementalData(DataSettings):
    source = "tfds:cifar100"
    # Of the learning.
    class_order: Literal["paper", "sorted", "seed"] = setting("paper", _SPLIT)
    # What `paper` means; else `paper_classes` if they fit, else sorted.
    paper_order: Annotated[tuple[int, ...], _IS_ORDER] = setting((), _SPLIT)
    num_classes: CountOrZero = setting(0, _SPLIT)  # Learns only the first so many; 0 all.
    whole_photo: bool = setting(False, VIEW)  # Random windows reach past the square, up to 3:2.

    @property
    def margin(self) -> int:
        return self.image_size * 2 // 7 if self.whole_photo and self.crops_a_window else 0


class TransportSettings(Section):
    rho: Weight = 0.01  # The penalty on the anchor's matrix.
    momentum: Fraction = 0.9  # Of the anchor's moving average.
    refreshes: Count = 20  # Solves of the anchor in a task, evenly spread, at most one an epoch.
    max_batches: Count = 50  # The most batches that one solve sees.
    expansion: Count = 32  # Hidden units of the distiller and the residual, for each feature.
    pairwise_rows: Count = 128  # Rows that a pairwise term draws from the batch.
    rate_factor: Rate = 1.0  # The distiller's and the residual's rate, over the network's.
    num_samples: SampleCount = 10_000  # Drawn to move each class's Gaussian.
    finetune_learning_rate: Rate = 0.01  # Of adapter fine-tuning.
    finetune_milestones: tuple[CountOrZero, ...] = (30, 60, 90)  # Epochs at which that rate falls.


class ClassifierSettings(Section):
    shrinkage: NonNegative = 3.0  # Adds so many times the mean variance to each variance.
    normalize: bool = True  # Compares unit vectors, under the correlation matrix.
    covariance: Covariance = setting("full", Role.FIXED)  # In GATF and AdaGauss.
    weigh_diagonal: bool = True  # Under normalize, diagonal variances still weigh the features.
    rank: Count = setting(16, Role.FIXED)  # Of a low_rank covariance.


class MemorySettings(Section):
    size: Count = 2000  # Training examples that each rehearsal method stores, over all classes.


class Holdout(Section):
    """What a run keeps back from a method. Every incremental preset has these fields."""

    holdout: Fraction = setting(0.0, Role.RUN_ONLY)  # The share of each class that is not learned.
    # Held out to calibrate, if nothing else is; at most a tenth.
    holdout_examples: CountOrZero = setting(0, Role.RUN_ONLY)


class IncrementalSettings(Settings):
    protocol = "incremental"
    methods = ("gatf", "gatf_released", "adagauss", "finetune")
    model: ModelSettings = setting(ModelSettings(feature_dim=64), Role.COMMON | Role.FIXED)
    data: IncrementalData = setting(IncrementalData(), Role.COMMON)
    num_tasks: Count = setting(10, _SPLIT)  # If classes are left over, earlier tasks get one more.
    first_task_classes: CountOrZero = setting(0, _SPLIT)  # 0 gives the first task an even share.
    task_sizes: tuple[Count, ...] = setting((), _SPLIT)  # Each task's classes, in place of those.
    first_learning_rate: Rate = 0.1  # SGD's rate in the first task.
    learning_rate: Rate = setting(0.01, Role.LATER)  # Its rate in the others.
    head_rate_factor: Rate = 1.0  # The head's rate, over the network's.
    momentum: Fraction = 0.9  # Of SGD.
    weight_decay: Weight = 5e-4  # On all parameters.
    clip_norm: NonNegative = 1.0  # The greatest length of the whole gradient; 0 for no limit.
    warmup: Fraction = 0.01  # The share of `epochs`, rounded down, that leaves the network still.
    milestones: tuple[Fraction, ...] = (0.3, 0.6, 0.9)  # Shares of `epochs` where the rate falls.
    cosine_decay: bool = False  # Lowers the rate along a cosine to 0, in place of `milestones`.
    # In the first task, each quarter turn of an image is another class.
    rotation: bool = setting(True, Role.IMAGES)
    frozen_statistics: bool = False  # Trains under BatchNorm's running statistics, with no dropout.
    # The classes in the loss of `finetune` and of your methods.
    softmax_over: Literal["task", "seen"] = setting("task", Role.LATER)
    anti_collapse: Weight = 1.0  # The weight of the anti-collapse term.
    anti_collapse_beta: Positive = 1.0  # The spread that this term asks for.
    # Records drift and margins. A run's drift needs them for all tasks.
    diagnostics: bool = setting(True, OF_A_WORKDIR | Role.RUN_ONLY)
    transport: TransportSettings = setting(TransportSettings(), Role.LATER)
    classifier: ClassifierSettings = setting(ClassifierSettings(), Role.LATER)
    memory: MemorySettings = setting(MemorySettings(), Role.LATER)

    def resolved(self) -> Self:
        return replace(self, num_tasks=len(self.task_sizes) or self.num_tasks)
