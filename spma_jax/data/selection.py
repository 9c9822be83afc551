"""Numbers a source's classes, holds out a test set if it has none, and selects the rows to use."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spma_jax.config import limits
from spma_jax.config.settings import DataSettings
from spma_jax.data.arrays import Domain, Split, first_per_class
from spma_jax.errors import UsageError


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
    values, labels = np.unique(train.labels, return_inverse=True)
    limits.require_within(len(values), limits.CLASSES, f"{origin} has {{}} classes")
    names = tuple(map(str, values.tolist()))
    train = Split(train.inputs, labels.astype(np.int32))
    if test is None:
        return _held_out(train, names, settings, ids or range(len(labels)))
    if settings.validation:  # `selected` later makes the test set from training images
        return Domain(train, train.take(np.arange(0)), names)
    if unmatched := set(test.labels.tolist()) - set(values.tolist()):
        raise UsageError(
            f"in {origin}, the classes {sorted(unmatched, key=str)[:10]} are in only the test set"
        )
    labels = np.searchsorted(values, test.labels).astype(np.int32)
    return Domain(train, Split(test.inputs, labels), names)


def selected(domain: Domain, settings: DataSettings) -> Domain:
    """Keeps the paper's classes, if the source has them all, and then caps each class.

    For validation, a share of the remaining training images replaces the test set.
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
    domain = domain.capped(settings.train_per_class, settings.test_per_class)
    if not settings.validation:
        return domain
    ids = [f"validation {row}" for row in range(len(domain.train.labels))]
    if not len((domain := _held_out(domain.train, domain.class_names, settings, ids)).test.labels):
        raise UsageError(
            "data.validation needs a data.test_share above 0, and a class of two images"
        )
    return domain


def _held_out(
    whole: Split,
    names: tuple[str, ...],
    settings: DataSettings,
    ids: Sequence[object],
) -> Domain:
    sizes = np.bincount(whole.labels)
    # Each class gives at least one image, unless that is its only one.
    counts = np.clip(
        np.round(sizes * settings.test_share), settings.test_share > 0, sizes - 1
    ).astype(int)
    draws = [hashlib.sha256(ascii((settings.split_seed, id_)).encode()).hexdigest() for id_ in ids]
    order = np.argsort(draws, kind="stable")
    test = np.sort(order[first_per_class(whole.labels[order], counts)])
    train = np.setdiff1d(np.arange(len(whole.labels)), test)
    return Domain(whole.take(train), whole.take(test), names, "held-out")
