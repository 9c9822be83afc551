"""Merges two models of a closed-form head, or classes of one."""

import logging
from collections.abc import Mapping

import numpy as np

from spma_jax import heads
from spma_jax.data.labels import matched
from spma_jax.data.learned import Learned
from spma_jax.model.loaded import Loaded
from spma_jax.model.sums import Ledger, calibrated_from
from spma_jax.settings.fields import Role, fields_by_path, value_at
from spma_jax.system.errors import UsageError, brief

logger = logging.getLogger(__name__)

# The weights themselves are compared, and the scale that `standardize` has chosen.
_MAY_DIFFER = ("data.source", "data.standardize", "model.pretrained", "model.factory")


def merge(first: Loaded, second: Loaded) -> Loaded:
    """Returns the model of both models' examples. The second's new classes come last."""
    a, b = (Ledger.of(model, "be merged") for model in (first, second))
    _require_alike(first, second)
    theirs = matched(b.names, a.names, first.settings.data.labels, "the other model")
    names = tuple(dict.fromkeys((*a.names, *theirs)))
    index = {name: label for label, name in enumerate(names)}
    updates = (first.file.notes.get("updates") or 0) + 1
    a = a.with_classes(names, updates)
    b = b.regrouped(np.array([index[name] for name in theirs]), names)
    _require_other_examples(first, second, a, b)
    records = [side.record for side in (a, b) if side.record]
    both = a._replace(
        sums=heads.merge(a.sums, b.sums),
        record=Learned.of(*records) if records else None,
        counts=a.counts + b.counts,
    )
    notes = first.file.notes, second.file.notes
    new = both.solved(
        first,
        updates=updates,
        spellings=notes[1].get("spellings", {}) | notes[0].get("spellings", {}),
        integer_labels=all(each.get("integer_labels", True) for each in notes),
        inexact_sums=any(each.get("inexact_sums") for each in notes),
        partial_record=not (first.file.knows_all_learned and second.file.knows_all_learned),
    )
    # The scores of a model of one class say nothing of how far apart classes are.
    sides = ((model, own) for model, own in ((first, a), (second, b)) if model.file.class_names[1:])
    return calibrated_from(new, *sides)


def merge_classes(model: Loaded, targets: Mapping[str, str]) -> Loaded:
    """Returns the model as if the examples of some classes had had their targets' labels."""
    ledger = Ledger.of(model, "merge classes")
    names = [name for name in ledger.names if name not in targets]
    labels = np.array([names.index(targets.get(name, name)) for name in ledger.names])
    merged = ledger.regrouped(labels, names)
    if calibration := merged.calibration:
        # Each may have had the other class for its rival, and which class that was is not stored.
        is_touched = np.bincount(labels) > 1
        others = calibration.take(~is_touched[calibration.labels])
        merged = merged._replace(calibration=others if len(others.labels) else calibration)
    return calibrated_from(merged.solved(model), (model, merged))


def _require_alike(first: Loaded, second: Loaded) -> None:
    def refuse(what: str, *values: object, advice: str = "") -> None:
        shown = f" ({' and '.join(map(brief, values))})" if values else ""
        advice = advice or "Train both with the same settings."
        raise UsageError(f"the models cannot be merged, since {what} differs{shown}. {advice}")

    a, b = first.file.with_applied_scale(), second.file.with_applied_scale()
    if (a.method, a.method_digest) != (b.method, b.method_digest):
        refuse("their method", a.method, b.method)
    backbones = [
        {n: array for n, array in file.arrays.items() if n.startswith("batch_stats.")}
        for file in (a, b)
    ]
    if a.factory_digest != b.factory_digest or not _are_equal(*backbones):
        refuse("their backbone", *(file.summary()["backbone"] for file in (a, b)))
    if a.input_shape != b.input_shape:
        refuse("the shape of their inputs", a.input_shape, b.input_shape)
    for path, field in fields_by_path(type(a.settings)).items():
        is_view = path.startswith(("data.", "model.")) and Role.FIXED in field.roles
        is_idle = Role.IMAGES in field.roles and not first.form.has_images
        values = [value_at(file.settings, path) for file in (a, b)]
        if is_view and not is_idle and path not in _MAY_DIFFER and values[0] != values[1]:
            if Role.ROWS in field.roles:
                advice = "Scale the rows yourself, and train both with data.standardize=never."
                refuse("the scale that each has found for its rows", advice=advice)
            refuse(path, *values)
    for name, value in vars(first.learner.method.settings).items():
        if value != (other := getattr(second.learner.method.settings, name)):
            refuse(f"the method's {name}", value, other)
    layers = ({"": getattr(model.state.memory, "projection", None)} for model in (first, second))
    if not _are_equal(*layers):
        refuse("their random layer", advice="Train both with the same seed.")


def _are_equal(a: Mapping[str, object], b: Mapping[str, object]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)  # type: ignore[arg-type]


def _require_other_examples(first: Loaded, second: Loaded, a: Ledger, b: Ledger) -> None:
    counts_repeats = not (first.settings.data.group_equal or second.settings.data.group_equal)
    if a.record and b.record and not counts_repeats and (is_shared := a.record.has(b.record)).any():
        example = a.names[b.record.labels[is_shared][0]]
        raise UsageError(
            f"both models have learned the same {is_shared.sum():,} example(s), such as one of "
            f"{example!r}, which would count twice. Have one of them forget those first."
        )
    if np.array_equal(a.sums.counts, b.sums.counts) and np.array_equal(a.sums.means, b.sums.means):
        raise UsageError("both models have learned the same examples, which would count twice")
    for model in (first, second):
        if not model.file.knows_all_learned:
            logger.warning(
                f"without all of {model.file.private_name}, an example that both models have "
                "learned goes unnoticed, and that model's examples cannot be forgotten"
            )
