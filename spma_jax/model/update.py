"""Teaches a model new classes or a new domain."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from spma_jax.data.arrays import Domain, fingerprint
from spma_jax.data.overview import listed, understood
from spma_jax.data.row_scale import require_same_scale
from spma_jax.experiment.config.loading import override, to_settings
from spma_jax.experiment.plan import MethodPlan, identity_of
from spma_jax.model.calibration import Calibration, as_json
from spma_jax.model.checks import Check
from spma_jax.model.labelled import Labelled, after_known
from spma_jax.model.launch import Launch, launched
from spma_jax.model.lessons import record_after, to_learn
from spma_jax.model.loaded import Loaded
from spma_jax.networks.factory import factory_digest
from spma_jax.protocols import PROTOCOLS
from spma_jax.settings.identity import PATH_FIELDS
from spma_jax.settings.run import Settings, preset_field, split_variant
from spma_jax.storage import checkpoints
from spma_jax.storage.checkpoints import named_arrays
from spma_jax.storage.model_file import ModelFile, read_model_file
from spma_jax.storage.records import read_json, write_json
from spma_jax.storage.workdir import Workdir
from spma_jax.system.environment import versions
from spma_jax.system.errors import DamagedError, DivergedError, UsageError, unknown
from spma_jax.system.files import require_new
from spma_jax.unread import refuse_unread_in_update

logger = logging.getLogger(__name__)

_FINISHED = "output.json"
# Config fields that an update cannot change, since the network was built for them.
_FIXED = (
    *("protocol", "model.", "data.image_size", "data.min_crop_area", "data.mean", "data.std"),
    *("data.central_crop", "data.interpolation", "data.standardize", "data.row_"),
    *("data.pixel_range", "data.whole_photo", "data.fit"),
    *("classifier.covariance", "classifier.rank", "sweep.", *PATH_FIELDS),
)
# Config fields that an update does not read: they only define a run's tasks and first network.
_UNREAD = (
    *("num_tasks", "first_task_classes", "diagnostics", "holdout", "teacher_", "shift."),
    *("task_sizes", "keep_tasks", "wandb_project"),
    *("data.num_classes", "data.class_order", "data.paper_"),
)


def update(
    model: Loaded,
    data: Labelled,
    output: Path,
    overrides: Iterable[tuple[str, str]] = (),
    checks: Sequence[str] = (),
) -> tuple[Loaded, list[Check]]:
    """Trains and writes a new model. Returns it, and `data` and `checks` as read for scoring."""
    folder, old, source = Workdir(f"{output}.work", "--output"), model.file, str(data)
    if not folder.path.exists():
        require_new(output)
    with launched() as launch:
        plan = _plan_of_update(model, list(overrides), folder.stored_record())
        if plan.preset._needs_examples(plan.settings) and not old.stored_examples:
            raise UsageError(
                f"{plan.name} replays stored examples, and the model has none. They lie in "
                f"{old.private_name}, unless its method needed none or --no-anchors was given."
            )
        given = data.domain(model, plan.settings.data)
        shapes = old.input_shape, model.trained.input_shape
        refuse_unread_in_update(plan, model.settings, shapes, given.test_origin)
        domain = _in_models_terms(given, old, plan.settings, source)
        known = [name for name in given.class_names if name in old.class_names]
        added = domain.class_names[len(old.class_names) :]
        logger.info(f"{understood(given)}\nKnown: {listed(known)}. New: {listed(added)}.")
        tests = [Check.read(name, model, domain.class_names) for name in checks]
        lessons = to_learn(domain, model, plan, source)
        if len(lessons.train.labels):
            file = _taught(model, plan, lessons, folder, output, launch)
        else:
            logger.warning(f"{source} holds nothing new, so the model stays as it is")
            (file := old).write(output)
    return model.with_file(file), [Check.of_update(source, domain), *tests]


def _in_models_terms(given: Domain, old: ModelFile, settings: Settings, source: str) -> Domain:
    """Returns the data with the model's labels, and refuses rows that are not on its scale."""
    scaled = old.with_applied_scale()
    if settings.data.check_scale and (usual := scaled.notes["row_size"]):
        require_same_scale(given.train.inputs, scaled.settings.data, usual, source)
    if settings.protocol == "shift":
        return given.matched_to(old.class_names, source, "the model")
    return after_known(given, old.class_names)


def _taught(
    model: Loaded, plan: MethodPlan, domain: Domain, folder: Workdir, output: Path, launch: Launch
) -> ModelFile:
    """Learns the domain and writes the model, or finds that this very update has done so."""
    old, settings, names = model.file, plan.as_settings(), domain.class_names
    rows = model.as_rows(domain)
    job = PROTOCOLS[settings.protocol].update(model.trained, plan, rows, launch.devices)
    digest = (factory := settings.model.factory) and factory_digest(factory)
    # Features round differently on other hardware, so the images stand for them.
    digests = {"--data": fingerprint(domain), "--factory": digest}
    digests |= {"--method": plan.digest} if plan.digest else {}
    identity = identity_of(settings, {plan.name: replace(plan, digest="")}, digests)
    identity["shared"]["the model"] = old.stored.get("checksum") or old.checksum()
    identity["shared"]["the method and seed"] = [*settings.methods, *settings.seeds]
    with folder.locked():
        record = {"class_names": names, "input_shape": old.input_shape}
        folder.claim(dataclasses.asdict(settings), identity, record)
        if not (file := _written_before(folder, output, request := [identity, settings.calibrate])):
            with launch.trainer(folder, settings, job.steps) as trainer:
                learner, calibration = job.learn(trainer, old.calibration)
            arrays = named_arrays(learner)
            arrays |= named_arrays(model.extractor.learner) if model.extractor else {}
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise DivergedError("the updated model is not finite")
            arrays |= record_after(old.learned, domain.train).as_arrays()
            stored, notes = (
                _stored_settings(settings, old.settings),
                _notes(old, domain, calibration),
            )
            file = ModelFile(stored, names, old.input_shape, digest, arrays, plan.digest, notes)
            file = file.with_applied_scale()
            write_json(folder.path / _FINISHED, {"checksum": file.checksum(), "for": request})
            file.write(output, repeats=True)
        checkpoints.delete(folder.path / "checkpoints")
    if old.calibration and not file.calibration:
        logger.warning(
            "the network has trained on, so probabilities and rejection now need "
            "`spma-jax edit --calibrate`, with unlearned examples of old and new classes"
        )
    return file


def _written_before(folder: Workdir, output: Path, request: list[Any]) -> ModelFile | None:
    """The output, if this same update has already finished. Any other file there is refused."""
    if (marker := folder.path / _FINISHED).is_file() and output.is_file():
        with contextlib.suppress(DamagedError):
            file, finished = read_model_file(output), read_json(marker, ("checksum", "for"))
            is_same = (file.stored["checksum"], request) == (finished["checksum"], finished["for"])
            if is_same and file.learned:
                return file
        require_new(output)
    return None


def _stored_settings(used: Settings, old: Settings) -> Settings:
    """Later updates start from these, so what was meant for this one's data must not stay."""
    once = ("test_share", "split_seed", "check_scale")
    data = replace(used.data, **{name: getattr(old.data, name) for name in once})
    return replace(used, model=old.model, data=data, epochs=used.epochs or old.epochs)


def _notes(old: ModelFile, learned: Domain, calibration: Calibration | None) -> dict[str, Any]:
    """What the old model does not record stays unknown."""
    known, updates = len(old.class_names), (old.notes.get("updates") or 0) + 1
    added, unknown = len(learned.class_names) - known, [None] * known
    counts = old.notes.get("image_counts", unknown) + [0] * added
    train = learned.train
    fresh = train.labels[~old.learned.has(train)] if old.learned else train.labels
    more = np.bincount(fresh, minlength=len(counts)).tolist()
    return old.with_applied_scale().notes | {
        "updates": updates,
        "added_in_update": old.notes.get("added_in_update", unknown) + [updates] * added,
        "image_counts": [None if a is None else a + b for a, b in zip(counts, more, strict=True)],
        "versions": versions(),
        "calibration": as_json(calibration),
        "partial_record": not old.knows_all_learned,
    }


def _plan_of_update(
    model: Loaded, overrides: list[tuple[str, str]], record: dict[str, Any] | None
) -> MethodPlan:
    """Plans an update from the model's settings, and rejects overrides that it cannot honour.

    `record` is that of an update which is being resumed.
    """
    config = ConfigDict(dataclasses.asdict(settings := model.settings))
    # The first run's caps and validation were for its own data.
    config.data.update(train_per_class=0, test_per_class=0, validation=False)
    override(
        config, "data.test_share", str(record["config"]["data"]["test_share"] if record else 0)
    )
    if record:
        config.data.labels = record["config"]["data"].get("labels", config.data.labels)
    elif model.file.stored.get("format_version") == 1:  # Its new labels are checked like any.
        config.data.labels = "checked"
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
    own = vars(variant.preset).keys() - {"holdout", "holdout_examples"}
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
