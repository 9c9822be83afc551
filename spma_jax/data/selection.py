"""Numbers a source's classes, holds out a test set if it has none, and selects the rows to use."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from spma_jax.data.arrays import Domain, Split, first_per_class, row_digests
from spma_jax.data.groups import in_whole_groups
from spma_jax.data.labels import cleaned
from spma_jax.settings.run import DataSettings
from spma_jax.system import limits
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

# Under `test_share=None`, the reserve is a tenth of the examples, within these bounds. The lower
# gives calibration a 5% quantile, and the upper an accuracy with a standard error of .022 at most.
_FEWEST_RESERVED, _MOST_RESERVED = 30, 500
_FIFTH = 0.2  # of the examples: the most that the lower bound may take, and what validation takes


def labelled_domain(
    train: Split,
    test: Split | None,
    settings: DataSettings,
    origin: object,
    ids: Sequence[str] = (),
) -> Domain:
    """Builds a domain from splits with numeric or text labels. Classes are in sorted order.

    A row's id, or else its index, decides whether it is held out. So a folder that grows keeps
    nearly the same hold-out.
    """
    splits = [train] if test is None or settings.validation else [train, test]
    given = cleaned([split.labels for split in splits], settings.labels, origin)
    values, labels = np.unique(given[0], return_inverse=True)
    limits.require_within(
        len(values), limits.CLASSES, f"{origin} has {{}} classes", "Check its labels."
    )
    names = tuple(map(str, values.tolist()))
    train = replace(train, labels=labels.astype(np.int32))
    if test is None:
        rows = _test_rows(train.labels, settings, ids or range(len(labels)))
        return Domain(*train.divided(rows), names, "held-out")
    if settings.validation:  # `separated` later makes the test set from training images
        return Domain(train, train.take(np.arange(0)), names)
    if unmatched := set(given[1].tolist()) - set(values.tolist()):
        raise UsageError(
            f"in {origin}, the classes {sorted(unmatched, key=str)[:10]} are in only the test "
            "set. Give them training examples, or leave them out."
        )
    labels = np.searchsorted(values, given[1]).astype(np.int32)
    return Domain(train, replace(test, labels=labels), names)


def selected(domain: Domain, settings: DataSettings) -> Domain:
    """Applies `sampled` and then `separated`, for inputs that need no decoding in between."""
    return separated(sampled(domain, settings), settings)


def sampled(domain: Domain, settings: DataSettings) -> Domain:
    """Keeps the paper's classes, if the source has them all, and then caps each class.

    It reads no input, so the inputs may be paths or record numbers.
    """
    if (wanted := set(settings.paper_classes)) and wanted < set(domain.class_names):
        kept = np.flatnonzero([name in wanted for name in domain.class_names])

        def keep(split: Split) -> Split:
            split = split.take(np.flatnonzero(np.isin(split.labels, kept)))
            return replace(split, labels=np.searchsorted(kept, split.labels).astype(np.int32))

        names = tuple(domain.class_names[index] for index in kept)
        domain = replace(
            domain, train=keep(domain.train), test=keep(domain.test), class_names=names
        )
    train = _capped(domain.train, settings.train_per_class, settings)
    test = _capped(domain.test, settings.test_per_class, settings)
    # Validation needs no test row, except to stay clear of the copies of held-out ones.
    if settings.validation and not (settings.group_equal and domain.test_origin == "held-out"):
        test = test.take(np.arange(0))
    return replace(domain, train=train, test=test)


def separated(domain: Domain, settings: DataSettings) -> Domain:
    """Returns the domain with its final test set, which under `group_equal` repeats no example.

    For validation, a share of the training examples replaces the test set.
    """
    if settings.group_equal and len(domain.test.labels):
        is_drawn = domain.test_origin == "held-out"
        domain = _regrouped(domain, settings) if is_drawn else _without_repeats(domain, settings)
    if settings.validation:
        return _for_validation(domain, settings)
    if settings.test_share is None and domain.test_origin == "held-out":
        # Where the cap leaves no class room for more, no method loses by a real hold-out.
        cap = settings.train_per_class
        has_room = not cap or np.bincount(domain.train.labels).min() < cap
        return replace(domain, is_reserve=bool(has_room), train_cap=cap)
    return domain


def unlearned(test: Split, learned: np.ndarray, source: str) -> Split:
    """Returns the test examples whose digests are not among `learned`, and logs how many are."""
    is_repeat = np.isin(row_digests(test.inputs), learned)
    if not is_repeat.any():
        return test
    logger.warning(
        f"{source}: left out {is_repeat.sum()} of {len(is_repeat)} test examples, which are "
        "training examples too. --config.data.group_equal=False keeps them."
    )
    return test.take(np.flatnonzero(~is_repeat))


def _regrouped(domain: Domain, settings: DataSettings) -> Domain:
    """Moves rows between a hold-out and the training set, until equal ones lie on one side."""
    whole = domain.train.joined(domain.test)
    drawn = np.arange(len(domain.train.labels), len(whole.labels))
    rows = in_whole_groups(drawn, row_digests(whole.inputs), whole.labels)
    if np.array_equal(rows, drawn):
        return domain
    train, test = whole.divided(rows)
    return replace(domain, train=_capped(train, settings.train_per_class, settings), test=test)


def _without_repeats(domain: Domain, settings: DataSettings) -> Domain:
    """Leaves the training examples out of a source's own test set."""
    train = domain.train
    test = unlearned(domain.test, row_digests(train.inputs), settings.source)
    if len(test.labels):
        return replace(domain, test=test)
    # A copy of the training set is no test set, so one is held out.
    train, test = train.divided(_test_rows(train.labels, settings, range(len(train.labels))))
    return _regrouped(replace(domain, train=train, test=test, test_origin="held-out"), settings)


def _for_validation(domain: Domain, settings: DataSettings) -> Domain:
    whole, share = domain.train, _FIFTH if settings.test_share is None else settings.test_share
    ids = (f"validation {row}" for row in range(len(whole.labels)))
    rows = _drawn(whole.labels, _counts(whole.labels, share), settings.split_seed, ids)
    if settings.group_equal:
        rows = in_whole_groups(rows, row_digests(whole.inputs), whole.labels)
    if not len(rows):
        raise UsageError(
            "data.validation needs a data.test_share above 0, and a class with at least two "
            "different examples"
        )
    train, test = whole.divided(rows)
    return replace(domain, train=train, test=test, test_origin="held-out")


def _capped(split: Split, per_class: int, settings: DataSettings) -> Split:
    return split.capped(per_class, settings.split_seed if settings.sample == "random" else None)


def _test_rows(labels: np.ndarray, settings: DataSettings, ids: Iterable[object]) -> np.ndarray:
    """Draws the rows to hold out of a source that has no test set."""
    if settings.test_share is not None:
        return _drawn(labels, _counts(labels, settings.test_share), settings.split_seed, ids)
    reserved = np.clip(len(labels) / 10, _FEWEST_RESERVED, _MOST_RESERVED)
    counts = _counts(labels, min(reserved / len(labels), _FIFTH))
    if settings.test_per_class:  # Rows that the cap then dropped would be lost to every method.
        counts = np.minimum(counts, settings.test_per_class)
    return _drawn(labels, counts, settings.split_seed, ids)


def _counts(labels: np.ndarray, share: float) -> np.ndarray:
    """Returns how many rows are that share of each class: at least one, but never all of them."""
    sizes = np.bincount(labels)
    return np.clip(np.round(sizes * share), 1 if share else 0, sizes - 1).astype(int)


def _drawn(labels: np.ndarray, counts: np.ndarray, seed: int, ids: Iterable[object]) -> np.ndarray:
    """Returns the sorted indices of `counts` rows of each class, drawn by the rows' ids."""
    if not counts.any():
        return np.arange(0)
    draws = (hashlib.sha256(ascii((seed, id_)).encode()).digest() for id_ in ids)
    order = np.argsort(np.fromiter(draws, "S32", len(labels)), kind="stable")
    return np.sort(order[first_per_class(labels[order], counts)])
