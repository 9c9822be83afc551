"""The settings that every protocol has. docs/config.md describes each field.

A default is part of the stored format: a workdir that predates a field is taken to have used
that field's default.
"""

import dataclasses
import functools
import hashlib
import keyword
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from spma_jax.config.fields import (
    DISTINCT,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    Rule,
    Seed,
    checked,
    flatten,
    freeze,
    leaves,
    nested,
    one_of,
)
from spma_jax.errors import UsageError, unknown

_OWN = "own"  # the preset of every method that a user has written
_LONGEST_NAME = 200  # bytes, which leaves room for the endings of its folders
# The methods of a workdir share their data, their kind of network and their launch.
_SAME_FOR_ALL = (
    *("protocol", "methods", "seeds", "precision", "checkpoint_seconds", "log_every", "sweep."),
    "steps_per_dispatch",
    *("diagnostics", "data.", "shift.", "num_tasks", "first_task_classes", "model."),
)
_IMAGE_SIZE = Rule(lambda side: side == 0 or 4 <= side <= 1024, "0, or between 4 and 1024")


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
    image_size: Annotated[int, _IMAGE_SIZE] = 0
    min_crop_area: Fraction = 0.0
    trivial_augment: bool = False
    test_share: Fraction = 0.2
    split_seed: Seed = 0
    validation: bool = False
    paper_classes: tuple[str, ...] = ()

    @property
    def stored_side(self) -> int:
        """Random windows come from a larger square, as 224 px come from 256."""
        if self.min_crop_area and not self.image_size:
            raise UsageError("data.min_crop_area needs a data.image_size")
        return self.image_size * 8 // 7 if self.min_crop_area else self.image_size


@dataclass(frozen=True)
class ModelSettings:
    backbone: Annotated[str, one_of("resnet18", "mlp")] = "resnet18"
    stem: Annotated[str, one_of("cifar", "imagenet")] = "cifar"
    width: Count = 64
    feature_dim: Count = 128
    pretrained: str = ""
    factory: str = ""


@dataclass(frozen=True)
class Sweep:
    """`grid`, and each of `variants`, are nested as the config is."""

    grid: dict[str, Any] = dataclasses.field(default_factory=dict)
    variants: dict[str, Any] = dataclasses.field(default_factory=dict)
    jobs: Count = 1
    index: CountOrZero = 0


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
    steps_per_dispatch: CountOrZero = 0
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    sweep: Sweep = Sweep()
    presets: Any = None  # each protocol's dataclass, with a field for each method

    def built_in_methods(self) -> tuple[str, ...]:
        return tuple(field.removesuffix("_") for field in vars(self.presets) if field != _OWN)

    def of(self, name: str) -> Self:
        """The settings that `name` runs with: METHOD, then any @VARIANT or @FIELD=VALUE."""
        method, *changes = name.split("@")
        # The name becomes a folder's, and Orbax reads its path as a pattern.
        if set(name) & set("[\\/"):
            raise UsageError(f"the method {name} must hold no [, / or backslash")
        if len(name.encode()) > _LONGEST_NAME:
            raise UsageError(f"{name} is too long for a folder. Name it in sweep.variants.")
        if method not in (known := self.built_in_methods()) and not is_own(method):
            raise unknown("method", method, known)
        return functools.reduce(lambda now, change: now._changed(name, change), changes, self)

    def preset(self, name: str) -> Any:
        """The settings that only `name`'s method has."""
        return getattr(self.of(name).presets, preset_field(name))

    def changed_by(self, name: str) -> dict[str, Any]:
        """The shared fields to which `name` gives other values."""
        base, changed = flatten(self), flatten(self.of(name))
        return {
            path: value
            for path, (value, _) in changed.items()
            if value != base[path][0] and not path.startswith("presets.")
        }

    def mark(self, name: str, unaffected_by: tuple[str, ...]) -> str:
        """Ends the name of a phase that methods share, if `name` needs one of its own."""
        changes = [c for c in self.changed_by(name).items() if not c[0].startswith(unaffected_by)]
        return f"-{hashlib.sha256(repr(changes).encode()).hexdigest()[:8]}" if changes else ""

    def require_variable(self, path: str) -> None:
        is_width = path == "model.width" and not (self.model.pretrained or self.model.factory)
        if path.startswith(_SAME_FOR_ALL) and not is_width and path != "model.feature_dim":
            raise UsageError(f"{path} must be the same for every method and variant of a workdir")

    def _changed(self, name: str, change: str) -> Self:
        method, at = split_variant(name)[0], preset_field(name)
        field, equals, text = change.partition("=")
        if not equals and change in self.sweep.variants:
            changes = changes_for(method, self.sweep.variants[change])
            return functools.reduce(lambda now, part: now._changed(name, part), changes, self)
        if not equals:
            preset = self.named_variant(method, getattr(self.presets, at), change)
            return replace(self, presets=replace(self.presets, **{at: preset}))
        types = {path: kind for path, (_, kind) in flatten(self).items()}
        paths = {path: path for path in types if not path.startswith("presets.")}
        paths |= {own: f"presets.{at}.{own}" for own in vars(getattr(self.presets, at))}
        if field not in paths:
            raise unknown(f"field of {method}", field, paths)
        self.require_variable(path := paths[field])
        value = checked(f"{field} in {name}", text, types[path], from_text=True)
        return freeze(self, nested({path: value}))

    def named_variant(self, method: str, preset: Any, variant: str) -> Any:
        raise UsageError(f"{method} has no variant {variant!r}. Define it in sweep.variants.")


def is_own(name: str) -> bool:
    """Whether an entry of `methods` is a user's own, as FILE.py:NAME is."""
    return ".py:" in name or name.endswith(".py")


def preset_field(name: str) -> str:
    """The field of `presets` for an entry of `methods`."""
    method = split_variant(name)[0]
    return _OWN if is_own(method) else method + "_" * keyword.iskeyword(method)


def changes_for(method: str, values: Mapping[str, Any]) -> list[str]:
    """Nested config values as FIELD=VALUE, without those of other methods' presets."""
    own, changes = f"presets.{preset_field(method)}.", []
    for path, value in (found := leaves(values)).items():
        # A preset's own field takes the place of a shared one of that name.
        if path.startswith(own) or not (path.startswith("presets.") or own + path in found):
            text = ",".join(map(str, value)) if isinstance(value, tuple | list) else value
            changes.append(f"{path.removeprefix(own)}={text}")
    return changes


def split_variant(name: str) -> tuple[str, str]:
    """The method and the variant of an entry in `methods`, such as gatf@no_anchor."""
    method, _, variant = name.partition("@")
    return method, variant


def join_variant(method: str, variant: str) -> str:
    return f"{method}@{variant}" if variant else method
