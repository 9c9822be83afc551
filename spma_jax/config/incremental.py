"""The settings of the class-incremental protocol. The defaults are GATF's, for CIFAR-100."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from spma_jax.config import baselines
from spma_jax.config.baselines import Preset
from spma_jax.config.fields import (
    DISTINCT,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Rule,
    Seed,
    one_of,
)
from spma_jax.config.settings import DataSettings, ModelSettings, Settings
from spma_jax.errors import UsageError, unknown

_PERMUTATION = Rule(
    lambda order: sorted(order) == list(range(len(order))), "a shuffle of 0, 1, 2 and so on"
)


@dataclass(frozen=True)
class IncrementalData(DataSettings):
    source: str = "tfds:cifar100"
    class_order: Annotated[str, one_of("paper", "sorted", "seed")] = "paper"
    paper_order: Annotated[tuple[int, ...], _PERMUTATION] = ()
    num_classes: CountOrZero = 0


@dataclass(frozen=True)
class TransportSettings:
    rho: NonNegative = 0.01
    momentum: Fraction = 0.9
    refreshes: Count = 20
    max_batches: Count = 50
    expansion: Count = 32
    pairwise_rows: Count = 128
    rate_factor: Positive = 1.0
    num_samples: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] = 10_000
    finetune_learning_rate: Positive = 0.01
    finetune_milestones: tuple[CountOrZero, ...] = (30, 60, 90)


@dataclass(frozen=True)
class ClassifierSettings:
    shrinkage: NonNegative = 3.0
    normalize: bool = True
    covariance: Annotated[str, one_of("full", "shared", "diagonal", "low_rank")] = "full"
    rank: Count = 16


@dataclass(frozen=True)
class TransportPreset(Preset):
    """The choices that make GATF, its released code and AdaGauss of one implementation."""

    holdout: Fraction = 0.1
    solver: Annotated[str, one_of("sylvester", "ridge", "none")] = "sylvester"
    zero_init: Annotated[str, one_of("last", "both", "none")] = "last"
    anchoring: NonNegative = 5.0
    calibration: NonNegative = 5.0
    cycle: NonNegative = 0.0
    pairwise: NonNegative = 0.0
    finetune_adapter: bool = False

    @property
    def trains_residual(self) -> bool:
        """Together with the network."""
        return bool(self.calibration or self.cycle or self.pairwise)

    def require_an_adapter(self, name: str) -> None:
        """Refuses the choices that would move old classes through a random or constant map."""
        if self.solver == "none" and self.zero_init == "both":
            raise UsageError(
                f"{name} has solver=none and zero_init=both, so its adapter is constant"
            )
        if "none" in (self.solver, self.zero_init) and not (
            self.trains_residual or self.finetune_adapter
        ):
            raise UsageError(
                f"{name} has solver or zero_init 'none', so its residual must be trained: set "
                "its calibration or finetune_adapter"
            )


@dataclass(frozen=True)
class PlusPreset(Preset):
    holdout: Fraction = 0.1
    anchoring: NonNegative = 5.0
    map_ridge: NonNegative = 0.01
    shrinkage: NonNegative = 0.03


@dataclass(frozen=True)
class Presets:
    gatf: TransportPreset = TransportPreset()
    gatf_released: TransportPreset = TransportPreset(
        solver="ridge", zero_init="both", cycle=2.0, pairwise=0.05
    )
    gatf_plus: PlusPreset = PlusPreset()
    adagauss: TransportPreset = TransportPreset(
        holdout=0.0,
        solver="none",
        zero_init="none",
        anchoring=10.0,
        calibration=0.0,
        finetune_adapter=True,
    )
    finetune: Preset = Preset()
    joint: Preset = Preset()
    ewc: baselines.EwcPreset = baselines.EwcPreset()
    lwf: baselines.LwfPreset = baselines.LwfPreset()
    sdc: baselines.SdcPreset = baselines.SdcPreset()
    pass_: baselines.PassPreset = baselines.PassPreset()
    fetril: baselines.FetrilPreset = baselines.FetrilPreset()
    fecam: baselines.FecamPreset = baselines.FecamPreset()
    efc: baselines.EfcPreset = baselines.EfcPreset()
    adc: baselines.AdcPreset = baselines.AdcPreset()
    ldc: baselines.LdcPreset = baselines.LdcPreset()
    dpcr: baselines.DpcrPreset = baselines.DpcrPreset()
    own: Preset = Preset()


@dataclass(frozen=True)
class IncrementalSettings(Settings):
    protocol: str = "incremental"
    methods: Annotated[tuple[str, ...], DISTINCT] = (
        "gatf",
        "gatf_released",
        "adagauss",
        "finetune",
    )
    seeds: Annotated[tuple[Seed, ...], DISTINCT] = (1,)
    epochs: Count = 200
    data: IncrementalData = IncrementalData()
    model: ModelSettings = ModelSettings(feature_dim=64)
    num_tasks: Count = 10
    first_task_classes: CountOrZero = 0
    first_learning_rate: Positive = 0.1
    learning_rate: Positive = 0.01
    head_rate_factor: Positive = 1.0
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 5e-4
    clip_norm: Positive = 1.0
    warmup: Fraction = 0.01
    milestones: tuple[Fraction, ...] = (0.3, 0.6, 0.9)
    rotation: bool = True
    frozen_statistics: bool = False
    anti_collapse: NonNegative = 1.0
    anti_collapse_beta: Positive = 1.0
    diagnostics: bool = True
    transport: TransportSettings = TransportSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    presets: Presets = Presets()

    def named_variant(self, method: str, preset: Any, variant: str) -> Any:
        """The rows of the paper's ablation."""
        if not isinstance(preset, TransportPreset):
            return super().named_variant(method, preset, variant)
        variants = {
            "decoupled": replace(self.presets.adagauss, holdout=preset.holdout),
            "no_anchor": replace(preset, solver="none", zero_init="none", finetune_adapter=True),
            "finetuned": replace(preset, finetune_adapter=True),
            "full": preset,
        }
        if variant not in variants:
            raise unknown("variant", variant, [*variants, *self.sweep.variants])
        return variants[variant]
