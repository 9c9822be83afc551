"""The settings of the shift protocol. The defaults are the SPMA paper's, for CIFAR-10."""

from typing import Annotated

from spma_jax.settings.fields import (
    AT_MOST_EPOCHS,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Role,
    Section,
    Weight,
    setting,
)
from spma_jax.settings.run import DataSettings, Epochs, Settings


class ShiftDataSettings(DataSettings):
    # Real new domains, in order. They replace `shift`.
    new_sources: tuple[str, ...] = setting((), Role.PATH | Role.FIXED | Role.RUNNER)


class ImageShift(Section):
    degrees: float = 12.0  # The synthetic shift's clockwise rotation.
    right: float = 2.0  # Its move to the right, in pixels.
    down: float = -1.0  # Its move down, in pixels.
    scale: Positive = 0.95  # Its scaling about the centre.
    blur_sigma: NonNegative = 0.8  # The width of its 3x3 Gaussian blur; 0 for none.
    noise: NonNegative = 0.03  # The standard deviation of its noise, on pixels in 0..1.


class AnchorSettings(Section):
    per_class: Count = 64  # Stored old images of each class, to which the charts are fitted.
    batch_size: Count = 96  # Anchors replayed in each step.
    num_charts: Count = 8  # K, the number of charts.
    chart_rank: Count = 8  # R, the principal directions of each.
    chart_eps: NonNegative = 0.0  # The least noise variance of a chart; 0 suits it to the anchors.


class LossSettings(Section):
    distillation_temperature: Positive = 2.0  # Softens the logits.
    num_neighbors: Count = 6  # Of the smoothness term, within the anchor batch.
    smoothness_temperature: Positive = 1.0  # Lower gives the nearest neighbours more weight.
    chart_temperature: Positive = 1.5  # Softens the assignment to charts.
    strict_support: bool = False  # Drops the support term's forgiving margin.


class ShiftSettings(Settings):
    protocol = "shift"
    methods = ("plain_ft", "anchor_ce", "er", "spma_og")
    seeds = (7,)
    epochs: Epochs = setting(5, Role.LATER)
    data: ShiftDataSettings = setting(ShiftDataSettings(), Role.COMMON)
    learning_rate: Rate = setting(5e-4, Role.LATER)  # The students' AdamW rate.
    weight_decay: Weight = 1e-4  # On all parameters, of teacher and students.
    teacher_epochs: Annotated[Count, AT_MOST_EPOCHS] = setting(10, Role.RUN_ONLY)  # On old data.
    teacher_learning_rate: Rate = setting(1e-3, Role.RUN_ONLY)  # The teacher's AdamW rate.
    # Keeps its best epoch on this share; 0 keeps the last.
    teacher_holdout: Fraction = setting(0.0, Role.RUN_ONLY | Role.COMMON | Role.PER_METHOD)
    shift: ImageShift = setting(
        ImageShift(), Role.COMMON | Role.RUN_ONLY | Role.RUNNER | Role.IMAGES
    )
    anchors: AnchorSettings = setting(AnchorSettings(), Role.LATER)
    losses: LossSettings = setting(LossSettings(), Role.LATER)

    @property
    def stores_features(self) -> bool:
        # The synthetic shift draws new noise for each seed.
        return super().stores_features and bool(self.data.new_sources)
