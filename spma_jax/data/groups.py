"""Keeps equal examples on one side of a split."""

from collections import Counter
from collections.abc import Iterator

import numpy as np


def in_whole_groups(rows: np.ndarray, keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns sorted rows to hold out instead of `rows`, so that no key is on both sides.

    They are `rows` themselves, if those already meet that. Otherwise each class gives as many
    rows as before, as nearly as whole groups allow, and always keeps some.

    Args:
      rows: the sorted indices that were drawn.
      keys: of every example, and equal for equal ones.
      labels: of every example.
    """
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    drawn = np.bincount(groups[rows], minlength=len(sizes))
    if ((drawn == 0) | (drawn == sizes)).all():
        return rows
    totals = np.bincount(labels)
    wanted = np.bincount(labels[rows], minlength=len(totals))
    members, ends = labels[np.argsort(groups, kind="stable")], np.cumsum(sizes)
    held, is_chosen = np.zeros_like(totals), np.zeros(len(sizes), bool)

    def fitting(order: np.ndarray, limits: np.ndarray) -> Iterator[tuple[int, Counter[int]]]:
        for group in order[~is_chosen[order]].tolist():
            counts = Counter(members[ends[group] - sizes[group] : ends[group]].tolist())
            if all(held[label] + count <= limits[label] for label, count in counts.items()):
                yield group, counts

    def hold(group: int, counts: Counter[int]) -> None:
        is_chosen[group] = True
        held[list(counts)] += list(counts.values())

    # Groups are numbered by their keys, and so lie in a random order. The drawn ones go first.
    for group, counts in fitting(np.argsort(drawn == 0, kind="stable"), wanted):
        hold(group, counts)
    # A class whose groups are all too large gives its smallest.
    if (wanted > 0)[held == 0].any():
        for group, counts in fitting(np.argsort(sizes, kind="stable"), totals // 2):
            if any(wanted[label] and not held[label] for label in counts):
                hold(group, counts)
    return np.flatnonzero(is_chosen[groups])
