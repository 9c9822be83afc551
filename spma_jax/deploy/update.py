"""Teaches a model new classes or a new domain."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from spma_jax.config.identity import PATH_FIELDS, identity_of
from spma_jax.config.loading import override, to_settings
from spma_jax.config.settings import preset_field, split_variant
from spma_jax.config.shift import ShiftSettings
from spma_jax.data.arrays import fingerprint
from spma_jax.data.sources import read_more
from spma_jax.deploy.lessons import NewClasses, NewDomain
from spma_jax.deploy.model import Loaded
from spma_jax.deploy.model_file import ModelFile, require_unused
from spma_jax.errors import DivergedError, UsageError
from spma_jax.models.factory import factory_digest
from spma_jax.training.checkpoints import named_arrays
from spma_jax.training.inference import accuracy
from spma_jax.training.launch import launched
from spma_jax.training.workdir import Workdir

# The network was built for these.
_FIXED = (
    *("protocol", "model.", "data.image_size", "data.min_crop_area", "data.mean", "data.std"),
    *("sweep.", *PATH_FIELDS),
)


class Score(NamedTuple):
    source: str
    images: int
    before: float
    after: float


def update(
    model: Loaded,
    source: str,
    output: Path,
    overrides: Iterable[tuple[str, str]] = (),
    checks: Sequence[str] = (),
) -> tuple[ModelFile, list[Score]]:
    """Writes the new model, and scores both on the test sets of `source` and of `checks`."""
    folder, old = Workdir(f"{output}.work"), model.file
    if not folder.path.exists():
        require_unused(output)
    with launched() as launch:
        settings = _overridden(model.settings, overrides)
        domain = read_more(source, settings.data, old.input_shape)
        kind = NewDomain if isinstance(settings, ShiftSettings) else NewClasses
        lesson = kind(model, settings, domain, source, launch.devices)
        tests = {source: lesson.domain.test}
        for name in checks:
            earlier = read_more(name, settings.data, old.input_shape)
            tests[name] = earlier.matched_to(lesson.class_names, name, "the model").test
        identity = identity_of(settings, settings.methods)
        factory = settings.model.factory
        identity["shared"] |= {
            "the model": old.stored_checksum,
            "the content of --data": fingerprint(lesson.domain),
            "the content of --factory": (digest := factory and factory_digest(factory)),
            "the method and seed": [*settings.methods, *settings.seeds],
        }
        own = model.require_own(settings.methods[0]).get(settings.methods[0])
        own_digest = own.digest if own else ""
        identity["shared"] |= {"the content of --method": own_digest} if own else {}
        with folder.locked():
            data = {"class_names": lesson.class_names, "input_shape": old.input_shape}
            folder.claim(dataclasses.asdict(settings), identity, data)
            with launch.trainer(folder, settings, lesson.steps) as trainer:
                arrays = named_arrays(lesson.learn(trainer))
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise DivergedError("the updated model is not finite")
            stored = replace(settings, model=old.settings.model)
            new = ModelFile(stored, lesson.class_names, old.input_shape, digest, arrays, own_digest)
            new.write(output)
        both = model, Loaded(new, factory, own.entry if own else None)
        return new, [
            Score(
                name,
                len(test.labels),
                *(accuracy(m.scores(test.inputs), test.labels) for m in both),
            )
            for name, test in tests.items()
        ]


def _overridden(settings: Any, overrides: Iterable[tuple[str, str]]) -> Any:
    config = ConfigDict(dataclasses.asdict(settings))
    # The first run's caps and validation were for its own data.
    config.data.update(train_per_class=0, test_per_class=0, validation=False)
    for path, text in (overrides := list(overrides)):
        if path.startswith(_FIXED):
            raise UsageError(f"an update cannot change {path}")
        override(config, path, text)
    if len(config.methods) > 1 or len(config.seeds) > 1:
        raise UsageError("an update takes one method and one seed")
    if config.precision == "auto":
        config.precision = settings.precision
    (name,) = config.methods
    read = f"presets.{preset_field(name)}."
    for path, _ in overrides:
        if path.startswith("presets.") and not path.startswith(read):
            raise UsageError(f"this update trains {name}, which does not read {path}")
    changed = to_settings(config).of(name)
    if changed.model != settings.model:
        raise UsageError(f"an update cannot change the model, as {name} does")
    return replace(changed, methods=(split_variant(name)[0],))
