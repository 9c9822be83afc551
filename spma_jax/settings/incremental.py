"""The settings of the class-incremental protocol. The defaults are GATF's, for CIFAR-100."""

from dataclasses import replace
from typing import Annotated

from spma_jax.settings import fields
from spma_jax.settings.fields import (
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Rule,
    Weight,
    one_of,
)
from spma_jax.settings.run import DataSettings, Settings

_Order = Annotated[
    tuple[int, ...],
    Rule(lambda order: sorted(order) == list(range(len(order))), "a shuffle of 0, 1, 2 and so on"),
]
_SampleCount = Annotated[int, Rule(lambda value: value >= 2, "at least 2")]
_Softmax = Annotated[str, one_of("task", "seen")]
_Covariance = Annotated[str, one_of("full", "shared", "diagonal", "low_rank")]


class IncrementalData(DataSettings):
    source: str = "tfds:cifar100"
    class_order: Annotated[str, one_of("paper", "sorted", "seed")] = "paper"  # Of the learning.
    paper_order: _Order = ()  # What `paper` means; else `paper_classes` if they fit, else sorted.
    num_classes: CountOrZero = 0  # Learns only the first so many classes; 0 learns all.
    whole_photo: bool = False  # Random windows reach past the central square, up to a photo of 3:2.

    @property
    def margin(self) -> int:
        return self.image_size * 2 // 7 if self.whole_photo and self.crops_a_window else 0


class TransportSettings(fields.Section):
    rho: Weight = 0.01  # The penalty on the anchor's matrix.
    momentum: Fraction = 0.9  # Of the anchor's moving average.
    refreshes: Count = 20  # Solves of the anchor in a task, evenly spread, at most one an epoch.
    max_batches: Count = 50  # The most batches that one solve sees.
    expansion: Count = 32  # Hidden units of the distiller and the residual, for each feature.
    pairwise_rows: Count = 128  # Rows that a pairwise term draws from the batch.
    rate_factor: Rate = 1.0  # The distiller's and the residual's rate, over the network's.
    num_samples: _SampleCount = 10_000  # Drawn to move each class's Gaussian.
    finetune_learning_rate: Rate = 0.01  # Of adapter fine-tuning.
    finetune_milestones: tuple[CountOrZero, ...] = (30, 60, 90)  # Epochs at which that rate falls.


class ClassifierSettings(fields.Section):
    shrinkage: NonNegative = 3.0  # Adds so many times the mean variance to each variance.
    normalize: bool = True  # Compares unit vectors, under the correlation matrix.
    covariance: _Covariance = "full"  # In GATF and AdaGauss.
    weigh_diagonal: bool = True  # Under normalize, diagonal variances still weigh the features.
    rank: Count = 16  # Of a low_rank covariance.


class MemorySettings(fields.Section):
    size: Count = 2000  # Training examples that each rehearsal method stores, over all classes.


class IncrementalSettings(Settings):
    data: IncrementalData = IncrementalData()
    num_tasks: Count = 10  # Where the classes do not divide evenly, earlier tasks get one more.
    first_task_classes: CountOrZero = 0  # Classes in the first task; 0 gives it an even share.
    task_sizes: tuple[Count, ...] = ()  # Each task's classes, in place of those two fields.
    first_learning_rate: Rate = 0.1  # SGD's rate in the first task.
    learning_rate: Rate = 0.01  # Its rate in the others.
    head_rate_factor: Rate = 1.0  # The head's rate, over the network's.
    momentum: Fraction = 0.9  # Of SGD.
    weight_decay: Weight = 5e-4  # On all parameters.
    clip_norm: NonNegative = 1.0  # The greatest length of the whole gradient; 0 for no limit.
    warmup: Fraction = 0.01  # The share of `epochs`, rounded down, that leaves the network still.
    milestones: tuple[Fraction, ...] = (0.3, 0.6, 0.9)  # Shares of `epochs` where the rate falls.
    cosine_decay: bool = False  # Lowers the rate along a cosine to 0, in place of `milestones`.
    rotation: bool = True  # In the first task, each quarter turn of an image is another class.
    frozen_statistics: bool = False  # Trains under BatchNorm's running statistics, with no dropout.
    softmax_over: _Softmax = "task"  # The classes in the loss of `finetune` and of your methods.
    anti_collapse: Weight = 1.0  # The weight of the anti-collapse term.
    anti_collapse_beta: Positive = 1.0  # The spread that this term asks for.
    diagnostics: bool = True  # Records drift and margins. A run's drift needs them for all tasks.
    transport: TransportSettings = TransportSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    memory: MemorySettings = MemorySettings()

    def resolved(self) -> "IncrementalSettings":
        return replace(self, num_tasks=len(self.task_sizes) or self.num_tasks)
