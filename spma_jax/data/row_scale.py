"""The offset and scale that bring feature rows to where a network can learn from them."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from spma_jax.config.settings import DataSettings
from spma_jax.errors import UsageError

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096
_LOPSIDED = 100  # times the usual column's spread


def with_row_scale(data: DataSettings, rows: Any, stored: dict[str, Any] | None) -> DataSettings:
    """Fills in `row_mean` and `row_std`. A workdir keeps those that it has `stored`, or none."""
    if data.row_mean or data.row_std:
        if not rows.shape[1:] == (len(data.row_mean),) == (len(data.row_std),):
            raise UsageError("data.row_mean and data.row_std need one value for each feature")
        return data
    if len(rows.shape) != 2 or data.source == "ribbon" or data.standardize == "never":
        return data
    if stored is not None:
        mean, std = (stored.get(f"data.row_{name}", ()) for name in ("mean", "std"))
    else:
        mean, std = (part.astype(np.float32).tolist() for part in _moments(np.asarray(rows)))
    return replace(data, row_mean=tuple(mean), row_std=tuple(std))


def warn_if_lopsided(data: DataSettings, method: str) -> None:
    """For a method that takes the rows as they are."""
    if data.row_mean and data.standardize == "auto":
        sizes = np.hypot(data.row_mean, data.row_std)
        if sizes.max() > _LOPSIDED * np.median(sizes):
            logger.warning(
                f"column {sizes.argmax()} is far larger than most, and {method} takes the rows as "
                "they are. Consider --config.data.standardize=always."
            )


def _moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = rows.mean(0, np.float64)
    parts = [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]
    std = np.sqrt(sum(np.square(part - mean).sum(0) for part in parts) / len(rows))
    # A column that is mostly zero, as a ReLU's is, may come alive in a later class.
    is_sparse = sum((part == 0).sum(0) for part in parts) > len(rows) / 2
    usual = min(np.median(std[std > 0]), 1) if std.any() else 1
    # Nothing is learned of a constant column, so a later change in it must stay small.
    is_constant = std <= 1e-7 * abs(mean) + 1e-30
    return mean, np.where(is_constant, np.maximum(abs(mean), 1), np.maximum(std, usual * is_sparse))
