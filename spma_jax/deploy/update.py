"""Teaches a model new classes or a new domain."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from spma_jax.config.identity import PATH_FIELDS
from spma_jax.config.loading import override, to_settings
from spma_jax.config.settings import preset_field, split_variant
from spma_jax.data.arrays import Domain, Split, fingerprint
from spma_jax.data.sources import read_more
from spma_jax.deploy.model import Loaded
from spma_jax.deploy.model_file import ModelFile, require_unused
from spma_jax.errors import DivergedError, UsageError, unknown
from spma_jax.models.factory import factory_digest
from spma_jax.plan import MethodPlan, identity_of
from spma_jax.protocols import PROTOCOLS
from spma_jax.training.checkpoints import named_arrays
from spma_jax.training.inference import accuracy
from spma_jax.training.launch import launched
from spma_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)

# Config fields that an update cannot change, since the network was built for them.
_FIXED = (
    *("protocol", "model.", "data.image_size", "data.min_crop_area", "data.mean", "data.std"),
    *("data.central_crop", "data.interpolation"),
    *("classifier.covariance", "classifier.rank", "sweep.", *PATH_FIELDS),
)
# Config fields that an update does not read: they only define a run's tasks and first network.
_UNREAD = (
    *("num_tasks", "first_task_classes", "diagnostics", "holdout", "teacher_", "shift."),
    *("data.num_classes", "data.class_order", "data.paper_"),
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
    """Trains and writes a new model. Scores old and new on `source`'s and `checks`' test sets."""
    folder, old = Workdir(f"{output}.work", "--output"), model.file
    if not folder.path.exists():
        require_unused(output)
    with launched() as launch:
        plan = _plan_of_update(model, list(overrides))
        settings = plan.as_settings()
        domain = model.as_rows(given := read_more(source, settings.data, old.input_shape))
        protocol = PROTOCOLS[settings.protocol]
        job = protocol.update(model.trained, plan, domain, source, launch.devices)
        tests = {source: job.domain.test}
        for name in checks:
            earlier = read_more(name, settings.data, old.input_shape)
            earlier = replace(earlier, train=earlier.train.take(np.arange(0)))
            tests[name] = _known_test_rows(model.as_rows(earlier), job.class_names, name)
        digest = (factory := settings.model.factory) and factory_digest(factory)
        # Features round differently on other hardware, so the images stand for them.
        content = given.matched_to(job.class_names, source, "the model")
        digests = {"--data": fingerprint(content), "--factory": digest}
        digests |= {"--method": plan.digest} if plan.digest else {}
        identity = identity_of(settings, {plan.name: replace(plan, digest="")}, digests)
        identity["shared"]["the model"] = old.stored_checksum
        identity["shared"]["the method and seed"] = [*settings.methods, *settings.seeds]
        with folder.locked():
            data = {"class_names": job.class_names, "input_shape": old.input_shape}
            folder.claim(dataclasses.asdict(settings), identity, data)
            with launch.trainer(folder, settings, job.steps) as trainer:
                arrays = named_arrays(job.learn(trainer))
            arrays |= named_arrays(model.extractor.learner) if model.extractor else {}
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise DivergedError("the updated model is not finite")
            stored = replace(settings, model=old.settings.model)
            new = ModelFile(stored, job.class_names, old.input_shape, digest, arrays, plan.digest)
            new.write(output)
    both = model, Loaded(new, factory, model.own.entry if model.own and plan.digest else None)
    scores = {
        n: [accuracy(m.row_scores(t.inputs), t.labels) for m in both] for n, t in tests.items()
    }
    return new, [Score(name, len(tests[name].labels), *scores[name]) for name in tests]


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
    return model.plan(variant.as_settings(), split_variant(name)[0])
