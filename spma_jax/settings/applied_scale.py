"""The scale of feature rows that a method applies, given the one that was found in the data."""

from dataclasses import replace
from typing import Any

import numpy as np

from spma_jax.settings.run import DataSettings


def applied_scale(data: DataSettings, trains: bool) -> DataSettings:
    """Returns the settings with the `row_mean` and `row_std` that a method applies, if any.

    A head of sums takes rows as they are, so that an update leaves it as one run would. Where they
    need scaling it gets rounded values, since the exact mean would give away a removed class.
    """
    if trains or data.standardize == "always" or not data.row_mean:
        return data
    if data.standardize != "coarse":
        return replace(data, row_mean=(), row_std=())
    std = _power_of_two(np.array(data.row_std))
    mean = np.round(data.row_mean / std) * std
    return replace(data, row_mean=tuple(mean.tolist()), row_std=tuple(std.tolist()))


def usual_size(found: DataSettings, applied: DataSettings) -> float | None:
    """Returns roughly the root mean square of the training rows, under the applied scale."""
    if not found.row_mean:
        return None
    mean, std = np.array(found.row_mean), np.array(found.row_std)
    sizes = np.hypot(mean - (applied.row_mean or 0), std) / (applied.row_std or 1)
    return float(_power_of_two(np.sqrt(np.square(sizes).mean())))


def _power_of_two(values: Any) -> Any:
    return 2 ** np.round(np.log2(values))
