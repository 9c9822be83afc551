"""Takes examples out of a closed-form head, or moves them to their right classes."""

import logging
from dataclasses import replace

import numpy as np

from spma_jax.data.arrays import Domain, Split
from spma_jax.data.learned import Learned
from spma_jax.data.overview import listed
from spma_jax.data.row_scale import require_same_scale
from spma_jax.model.labelled import Labelled, after_known, are_integers, cannot_tell, spellings
from spma_jax.model.loaded import Loaded
from spma_jax.model.sums import Ledger, calibrated_from
from spma_jax.system.errors import UsageError, brief

logger = logging.getLogger(__name__)

_WEIGHT_STEP, _MOST_WEIGHT = 3, 81


def forget(model: Loaded, data: Labelled) -> Loaded:
    """Returns the model as if it had never learned the data's examples."""
    ledger = Ledger.of(model, "forget")
    if not ledger.record:
        raise UsageError(
            f"without {model.file.private_name}, the model cannot tell which examples it has "
            "learned, and so cannot forget any. Put that file beside the model."
        )
    domain = _read(model, data)
    given, record = domain.train, ledger.record
    if len(lacking := np.flatnonzero(~record.has(given))):
        raise UsageError(
            f"the model has not learned {len(lacking):,} of the {len(given.labels):,} examples in "
            f"{data}, such as {_name(given, lacking[0])}. Give only examples that it has learned."
        )
    for row in np.flatnonzero(~record.has_as_labelled(given))[:1]:
        old = ledger.names[record.label_of(np.asarray(given.digests)[row])]
        raise UsageError(
            f"{_name(given, row)} is labelled {domain.class_names[given.labels[row]]!r}, but the "
            f"model has learned it as {old!r}. Give that label to forget it, or `correct` it."
        )
    if model.settings.data.group_equal:  # Equal examples are then one.
        is_gone = Learned.of(given).has_as_labelled(record)
    else:
        is_gone = record.latest_copies(given)
    left = ledger.removing(model, is_gone, _as_features(model, data, given))
    left = left.without_scores_of(record.digests[is_gone]).without_empty_classes()
    if model.file.with_applied_scale().settings.data.row_mean:
        logger.warning(
            "the model keeps the scale that its first rows gave it, and a model trained anew may "
            "choose another. For the very same model, scale the rows yourself, and train with "
            "data.standardize=never."
        )
    _log_removed(ledger, left)
    return calibrated_from(left.solved(model), (model, left))


def correct(model: Loaded, data: Labelled) -> tuple[Loaded, np.ndarray]:
    """Returns the model with these examples under these labels, and those that it still misses.

    Each weighs as little as will do. One that no weight puts right is learned like any other.
    """
    ledger, domain = Ledger.of(model, "be corrected"), _read(model, data)
    if not model.file.knows_all_learned:
        logger.warning(cannot_tell(model))
    given, notes = domain.train, model.file.notes
    if model.settings.data.check_scale and notes.get("row_size"):
        require_same_scale(given.inputs, model.settings.data, notes["row_size"], str(data))
    _, firsts, groups = np.unique(np.asarray(given.digests), return_index=True, return_inverse=True)
    for row in np.flatnonzero(given.labels != given.labels[firsts][groups])[:1]:
        raise UsageError(
            f"{_name(given, row)} is given twice, under two labels. Give it only the right one."
        )
    examples = _as_features(model, data, given.take(firsts))
    updates = (notes.get("updates") or 0) + 1
    base, least = ledger.with_classes(domain.class_names, updates), np.ones(len(firsts), "f")
    if ledger.record:
        least = np.where(ledger.record.has(examples), ledger.record.weight_of(examples), least)
        is_given = Learned.of(examples).has(ledger.record)
        is_moved = is_given & ~Learned.of(examples).has_as_labelled(ledger.record)
        base = base.removing(model, is_given, examples)
        base = base.without_scores_of(ledger.record.digests[is_moved])
    labels = data.labels or ()
    changes = {
        "updates": updates,
        "spellings": spellings(labels, model.settings.data) | notes.get("spellings", {}),
        "integer_labels": notes.get("integer_labels", True) and are_integers(labels),
        "partial_record": not model.file.knows_all_learned,
    }

    def tried(weights: np.ndarray) -> tuple[Ledger, Loaded, np.ndarray]:
        whole = base.adding(model, replace(examples, weights=weights)).without_empty_classes()
        new = whole.solved(model, **changes)
        guessed = np.array(whole.names)[new.guesses_of_features(np.asarray(examples.inputs))]
        return whole, new, guessed != np.array(domain.class_names)[examples.labels]

    whole, new, is_wrong = tried(weights := least)
    while (is_raised := is_wrong & (weights < _MOST_WEIGHT)).any():
        raised = np.clip(weights * _WEIGHT_STEP, 1, _MOST_WEIGHT)
        whole, new, is_wrong = tried(weights := np.where(is_raised, raised, weights))
    if (is_wrong & (weights > least)).any():
        whole, new, is_wrong = tried(np.where(is_wrong, least, weights))
    _log_removed(ledger, whole)
    if len(missed := np.flatnonzero(is_wrong[groups])):
        logger.warning(
            f"{len(missed):,} of {len(groups):,} examples are learned, but still come out wrong: "
            f"{listed([_name(given, row) for row in missed], None)}"
        )
    return calibrated_from(new, (model, whole)), missed


def _read(model: Loaded, data: Labelled) -> Domain:
    """Returns the data with digests, under the model's labels and then any new ones.

    Its training set takes in those test examples that the model has learned.
    """
    domain, record = after_known(data.whole(model), model.file.class_names), model.file.learned
    train, test = domain.train.digested(), domain.test.digested()
    learned = np.flatnonzero(record.has(test)) if record else np.arange(0)
    if others := len(test.labels) - len(learned):
        logger.warning(f"{data}: skipped {others:,} examples of its test set")
    return replace(domain, train=train.joined(test.take(learned)) if len(learned) else train)


def _as_features(model: Loaded, data: Labelled, examples: Split) -> Split:
    return replace(examples, inputs=model.features(examples.inputs, cached=data.labels is None))


def _name(examples: Split, row: int | np.integer) -> str:
    place = f"example {row}" if examples.paths is None else examples.paths[row]
    return place if examples.texts is None else f"{place} ({brief(examples.texts[row])})"


def _log_removed(before: Ledger, after: Ledger) -> None:
    if gone := sorted({*before.names} - {*after.names}):
        logger.info(f"These classes have no example left, and are removed: {listed(gone)}")
