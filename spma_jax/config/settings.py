"""The settings that every protocol has. docs/config.md describes each field.

A default is part of the stored format: a workdir that predates a field is taken to have used
that field's default.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from spma_jax.config.fields import DISTINCT, Count, CountOrZero, NonNegative, Positive, Seed, one_of
from spma_jax.errors import unknown


@dataclass(frozen=True)
class DataSettings:
    source: str = "tfds:cifar10"
    train_per_class: CountOrZero = 0
    test_per_class: CountOrZero = 0
    crop_padding: CountOrZero = 0
    flip: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Positive, ...] = (1.0,)
    stream_above_gb: NonNegative = 2.0


@dataclass(frozen=True)
class ModelSettings:
    backbone: Annotated[str, one_of("resnet18", "mlp")] = "resnet18"
    stem: Annotated[str, one_of("cifar", "imagenet")] = "cifar"
    width: Count = 64
    feature_dim: Count = 128


@dataclass(frozen=True)
class Settings:
    protocol: str
    methods: Annotated[tuple[str, ...], DISTINCT]
    seeds: Annotated[tuple[Seed, ...], DISTINCT]
    epochs: Count
    batch_size: Count = 256
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    checkpoint_seconds: NonNegative = 300.0
    log_every: Count = 10
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    presets: Any = None  # each protocol's dataclass, with a field for each method

    def preset(self, name: str) -> Any:
        """The settings that only the method `name` has."""
        if name not in vars(self.presets):
            raise unknown("method", name, vars(self.presets))
        return getattr(self.presets, name)


def split_variant(name: str) -> tuple[str, str]:
    """The method and the variant of an entry in `methods`, such as gatf@no_anchor."""
    method, _, variant = name.partition("@")
    return method, variant


def join_variant(method: str, variant: str) -> str:
    return f"{method}@{variant}" if variant else method
