"""The settings of the shift protocol. The defaults are the SPMA paper's, for CIFAR-10."""

from dataclasses import dataclass, replace
from typing import Annotated

from spma_jax.config.fields import (
    DISTINCT,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Seed,
)
from spma_jax.config.settings import DataSettings, Settings


@dataclass(frozen=True)
class ShiftDataSettings(DataSettings):
    new_sources: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImageShift:
    degrees: float = 12.0
    right: float = 2.0
    down: float = -1.0
    scale: Positive = 0.95
    blur_sigma: NonNegative = 0.8
    noise: NonNegative = 0.03


@dataclass(frozen=True)
class AnchorSettings:
    per_class: Count = 64
    batch_size: Count = 96
    num_charts: Count = 8
    chart_rank: Count = 8


@dataclass(frozen=True)
class LossSettings:
    distillation_temperature: Positive = 2.0
    num_neighbors: Count = 6
    smoothness_temperature: Positive = 1.0
    chart_temperature: Positive = 1.5
    strict_support: bool = False


@dataclass(frozen=True)
class Preset:
    """The replay, loss weights, schedules and optimiser that make one method of the objective."""

    replay: CountOrZero = 0
    anchor: NonNegative = 0.0
    distillation: NonNegative = 0.0
    logit_matching: NonNegative = 0.0
    geometry: NonNegative = 0.0
    smoothness: NonNegative = 0.0
    chart: NonNegative = 0.0
    drift: NonNegative = 0.0
    continuation: NonNegative = 0.0
    support: NonNegative = 0.0
    final_alpha: NonNegative = 1.0
    final_beta: NonNegative = 1.0
    rate_factor: Positive = 1.0
    falling_rate: bool = False
    muon: bool = False
    anchor_jitter: Fraction = 0.0


_SPMA_OG = Preset(
    replay=512,
    anchor=1.0,
    distillation=0.9,
    geometry=0.1,
    smoothness=0.05,
    chart=0.0875,
    drift=0.0015,
    final_alpha=0.1,
    final_beta=0.25,
)
_SPMA = replace(
    _SPMA_OG,
    distillation=1.0,
    geometry=0.05,
    drift=0.002,
    continuation=0.75,
    support=0.0025,
    final_alpha=0.2,
    final_beta=0.4,
)
_SPMA_PLUS = replace(
    _SPMA_OG,
    anchor=0.25,
    final_alpha=1.0,
    final_beta=1.0,
    rate_factor=4.0,
    falling_rate=True,
    muon=True,
    anchor_jitter=0.125,
)
_OLD_GEOMETRY = replace(_SPMA_OG, smoothness=0.0, chart=0.0)


@dataclass(frozen=True)
class Presets:
    plain_ft: Preset = Preset()
    anchor_ce: Preset = Preset(replay=256, anchor=1.0)
    er: Preset = Preset(replay=512, anchor=1.0)
    er_kd: Preset = replace(_OLD_GEOMETRY, geometry=0.0, drift=0.0)
    der_pp: Preset = Preset(replay=512, anchor=0.5, logit_matching=0.2)
    old_geometry: Preset = _OLD_GEOMETRY
    spma_og: Preset = _SPMA_OG
    spma: Preset = _SPMA
    spma_plus: Preset = _SPMA_PLUS
    own: Preset = Preset(replay=512, anchor=1.0)


@dataclass(frozen=True)
class ShiftSettings(Settings):
    protocol: str = "shift"
    methods: Annotated[tuple[str, ...], DISTINCT] = ("plain_ft", "anchor_ce", "er", "spma_og")
    seeds: Annotated[tuple[Seed, ...], DISTINCT] = (7,)
    epochs: Count = 5
    data: ShiftDataSettings = ShiftDataSettings()
    learning_rate: Positive = 5e-4
    weight_decay: NonNegative = 1e-4
    teacher_epochs: Count = 10
    teacher_learning_rate: Positive = 1e-3
    teacher_holdout: Fraction = 0.0
    shift: ImageShift = ImageShift()
    anchors: AnchorSettings = AnchorSettings()
    losses: LossSettings = LossSettings()
    presets: Presets = Presets()
