"""Teaches a model new classes or a new domain."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from spma_jax.config.identity import PATH_FIELDS
from spma_jax.config.loading import override, to_settings
from spma_jax.config.settings import Settings, preset_field, split_variant
from spma_jax.data.arrays import Domain, Split, fingerprint
from spma_jax.data.overview import listed, understood
from spma_jax.data.sources import read_more
from spma_jax.deploy.labelled import Labelled
from spma_jax.deploy.loaded import Loaded
from spma_jax.deploy.model_file import ModelFile, read_model_file, require_unused
from spma_jax.errors import DamagedError, DivergedError, UsageError, unknown
from spma_jax.models.factory import factory_digest
from spma_jax.plan import MethodPlan, identity_of
from spma_jax.protocols import PROTOCOLS
from spma_jax.training import checkpoints
from spma_jax.training.calibration import Calibration, as_json, joined
from spma_jax.training.checkpoints import named_arrays
from spma_jax.training.environment import versions
from spma_jax.training.inference import accuracy
from spma_jax.training.launch import launched
from spma_jax.training.storage import read_json, write_json
from spma_jax.training.workdir import Workdir
from spma_jax.unread import warn_of_unread_in_update

logger = logging.getLogger(__name__)

_FINISHED = "output.json"
# Config fields that an update cannot change, since the network was built for them.
_FIXED = (
    *("protocol", "model.", "data.image_size", "data.min_crop_area", "data.mean", "data.std"),
    *("data.central_crop", "data.interpolation", "data.standardize", "data.row_"),
    *("data.pixel_range", "data.whole_photo"),
    *("classifier.covariance", "classifier.rank", "sweep.", *PATH_FIELDS),
)
# Config fields that an update does not read: they only define a run's tasks and first network.
_UNREAD = (
    *("num_tasks", "first_task_classes", "diagnostics", "holdout", "teacher_", "shift."),
    *("task_sizes", "keep_tasks", "wandb_project"),
    *("data.num_classes", "data.class_order", "data.paper_"),
)


class Score(NamedTuple):
    source: str
    images: int
    before: float | None  # None if there is no test image
    after: float | None


def update(
    model: Loaded,
    data: Labelled,
    output: Path,
    overrides: Iterable[tuple[str, str]] = (),
    checks: Sequence[str] = (),
) -> tuple[Loaded, list[Score]]:
    """Trains and writes a new model. Scores old and new on `data`'s and `checks`' test sets."""
    folder, old, source = Workdir(f"{output}.work", "--output"), model.file, str(data)
    if not folder.path.exists():
        require_unused(output)
    with launched() as launch:
        plan = _plan_of_update(model, list(overrides))
        settings = plan.as_settings()
        domain = model.as_rows(given := data.domain(model, settings.data))
        job = PROTOCOLS[settings.protocol].update(
            model.trained, plan, domain, source, launch.devices
        )
        known = [name for name in given.class_names if name in old.class_names]
        added = job.class_names[len(old.class_names) :]
        logger.info(f"{understood(given)}\nKnown: {listed(known)}. New: {listed(added)}.")
        shapes = old.input_shape, model.trained.input_shape
        warn_of_unread_in_update(plan, model.settings, shapes, given.test_origin)
        tests = {source: job.domain.test}
        tests |= {name: _checked(model, name, settings, job.class_names) for name in checks}
        digest = (factory := settings.model.factory) and factory_digest(factory)
        # Features round differently on other hardware, so the images stand for them.
        content = given.matched_to(job.class_names, source, "the model")
        digests = {"--data": fingerprint(content), "--factory": digest}
        digests |= {"--method": plan.digest} if plan.digest else {}
        identity = identity_of(settings, {plan.name: replace(plan, digest="")}, digests)
        identity["shared"]["the model"] = old.stored_checksum or old.checksum()
        identity["shared"]["the method and seed"] = [*settings.methods, *settings.seeds]
        with folder.locked():
            record = {"class_names": job.class_names, "input_shape": old.input_shape}
            folder.claim(dataclasses.asdict(settings), identity, record)
            if not (
                file := _written_before(folder, output, request := [identity, settings.calibrate])
            ):
                with launch.trainer(folder, settings, job.steps) as trainer:
                    learner, calibration = job.learn(trainer)
                arrays = named_arrays(learner)
                arrays |= named_arrays(model.extractor.learner) if model.extractor else {}
                if not all(np.isfinite(array).all() for array in arrays.values()):
                    raise DivergedError("the updated model is not finite")
                stored = _stored_settings(settings, old.settings)
                file = ModelFile(
                    stored, job.class_names, old.input_shape, digest, arrays, plan.digest
                )
                file = replace(file, notes=_notes(old, job.domain, calibration))
                write_json(folder.path / _FINISHED, {"checksum": file.checksum(), "for": request})
                file.write(output, repeats=True)
            checkpoints.delete(folder.path / "checkpoints")
    both = model, model.with_file(file)
    return both[1], [
        Score(name, len(test.labels), *(_accuracy(each, test) for each in both))
        for name, test in tests.items()
    ]


def _accuracy(model: Loaded, test: Split) -> float | None:
    return accuracy(model.row_scores(test.inputs), test.labels) if len(test.labels) else None


def _written_before(folder: Workdir, output: Path, request: list[Any]) -> ModelFile | None:
    """The output, if this same update has already finished. Any other file there is refused."""
    if (marker := folder.path / _FINISHED).is_file() and output.is_file():
        with contextlib.suppress(DamagedError):
            file, finished = read_model_file(output), read_json(marker, ("checksum", "for"))
            if (file.stored_checksum, request) == (finished["checksum"], finished["for"]):
                return file
        require_unused(output)
    return None


def _stored_settings(used: Settings, old: Settings) -> Settings:
    """Later updates start from these, so `epochs=0` and one source's hold-out must not stay."""
    data = replace(used.data, test_share=old.data.test_share)
    return replace(used, model=old.model, data=data, epochs=used.epochs or old.epochs)


def _notes(old: ModelFile, learned: Domain, calibration: Calibration | None) -> dict[str, Any]:
    """What the old model does not record stays unknown."""
    known, updates = len(old.class_names), (old.notes.get("updates") or 0) + 1
    added, unknown = len(learned.class_names) - known, [None] * known
    counts = old.notes.get("image_counts", unknown) + [0] * added
    more = np.bincount(learned.train.labels, minlength=len(counts)).tolist()
    # The examples of some classes cannot speak for the others.
    covers_all = old.calibration is not None or all(more)
    return {
        "updates": updates,
        "added_in_update": old.notes.get("added_in_update", unknown) + [updates] * added,
        "image_counts": [None if a is None else a + b for a, b in zip(counts, more, strict=True)],
        "versions": versions(),
        "calibration": as_json(joined(old.calibration, calibration)) if covers_all else None,
    }


def _checked(model: Loaded, source: str, settings: Settings, names: tuple[str, ...]) -> Split:
    """The test rows of earlier data, under the hold-out that the model was first trained with."""
    data = replace(settings.data, test_share=model.settings.data.test_share)
    domain = read_more(source, data, model.file.input_shape).scorable()
    if domain.test_origin == "training":
        logger.warning(
            f"{source}: nothing was held out, so it is scored on images that were learned"
        )
    test = _known_test_rows(domain, names, source)
    return Split(model.rows(test.inputs), test.labels)


def _known_test_rows(domain: Domain, known: tuple[str, ...], source: str) -> Split:
    """Returns the test images of the classes that the model knows, and warns of any others."""
    strangers = tuple(name for name in domain.class_names if name not in known)
    test = domain.matched_to(known + strangers, source, "the model").test
    if not len(rows := np.flatnonzero(test.labels < len(known))):
        raise UsageError(f"{source} has only classes that the model lacks: {list(strangers[:10])}")
    if strangers:
        logger.warning(f"{source}: left out {len(strangers)} classes that the model lacks")
    return test.take(rows)


def _plan_of_update(model: Loaded, overrides: list[tuple[str, str]]) -> MethodPlan:
    """Plans an update from the model's settings, and rejects overrides that it cannot honour."""
    config = ConfigDict(dataclasses.asdict(settings := model.settings))
    # The first run's caps and validation were for its own data.
    config.data.update(train_per_class=0, test_per_class=0, validation=False)
    for path, text in overrides:
        if path.startswith(_FIXED):
            raise UsageError(f"an update cannot change {path}")
        override(config, path, text)
    if len(config.methods) > 1 or len(config.seeds) > 1:
        raise UsageError("an update takes one method and one seed")
    if config.precision == "auto":
        config.precision = settings.precision
    (name,) = config.methods
    read = f"presets.{preset_field(name)}."
    variant = model.plan(to_settings(config), name, dict(overrides))
    unread = _UNREAD if getattr(variant.preset, "revisits_old_tasks", 0) else (*_UNREAD, "first_")
    own = vars(variant.preset).keys() - {"holdout"}
    in_name = [change.partition("=")[0] for change in name.split("@") if "=" in change]
    for path in (*dict(overrides), *in_name):
        if (field := path.removeprefix(read)).startswith(unread) and field not in own:
            raise UsageError(f"an update does not read {path}")
        if path.startswith("presets.") and not path.startswith(read):
            raise UsageError(f"this update trains {name}, which does not read {path}")
    known = [read + field for field in vars(variant.preset)]
    if strangers := {path for path, _ in overrides if path.startswith(read)} - set(known):
        raise unknown("config field", min(strangers), known)
    if variant.settings.model != settings.model:
        raise UsageError(f"an update cannot change the model, as {name} does")
    if variant.settings.stores_features != settings.stores_features:
        raise UsageError("on a frozen backbone, an update cannot switch augmentation on or off")
    return replace(model.plan(variant.as_settings(), split_variant(name)[0]), asked=variant.asked)
