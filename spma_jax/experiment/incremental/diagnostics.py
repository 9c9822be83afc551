"""Why an incremental run forgets. These need old images, so nothing here may reach learning."""

from collections.abc import Sequence

import chex
import jax
import numpy as np

from spma_jax._maths.covariances import as_matrix, of_class
from spma_jax.gaussians import ClassGaussians
from spma_jax.model.learning.state import State
from spma_jax.storage.records import Json

# Features are float32, so a variance below this share of the largest is rounding.
_RESOLUTION = 1e-6


def stored_means(state: State) -> np.ndarray | None:
    """Returns the memory's `means`, if it has one for each class among the network's features."""
    memory = state.memory
    means = memory.get("means") if isinstance(memory, dict) else getattr(memory, "means", None)
    is_each = getattr(means, "shape", ()) == (
        len(state.seen),
        state.network.architecture.feature_dim,
    )
    return means if is_each else None


def old_against_new(
    guessed: np.ndarray, margins: np.ndarray, labels: np.ndarray, is_new_class: np.ndarray
) -> Json:
    """Returns the margins of old classes' test images, and how often old and new are confused."""
    is_new, called_new = is_new_class[labels], is_new_class[guessed]
    margins = margins[~is_new]
    return {
        "margin_mean": float(margins.mean()),
        "margin_median": float(np.median(margins)),
        "margin_quantiles": np.quantile(margins, np.arange(1, 20) / 20).tolist(),
        "old_as_new": float(called_new[~is_new].mean()),
        "new_as_old": float(1 - called_new[is_new].mean()),
    }


def covariance_health(classes: ClassGaussians) -> dict[str, float]:
    """Returns the classes' median rank and condition number, which is 1e6 if singular."""
    values, _ = _spectra(classes, np.asarray(classes.counts) > 0)
    ranks = np.sum(values > _RESOLUTION * values[:, :1], axis=1)
    is_full = ranks == values.shape[1]
    conditions = np.where(is_full, values[:, 0] / _floored(values)[:, -1], 1 / _RESOLUTION)
    return {"rank": float(np.median(ranks)), "condition_number": float(np.median(conditions))}


def transport_errors(
    before: ClassGaussians, after: ClassGaussians, truths: Sequence[ClassGaussians]
) -> Json:
    """Returns how far the stored classes lie from each old task's fit under the current network."""
    errors: Json = {"covariance_drift": []}
    tails, means = [], []
    for truth in truths:
        old = np.asarray(truth.counts) > 0
        means.append((old, np.asarray(truth.means)[old]))
        offsets = (np.asarray(after.means) - np.asarray(truth.means))[old]
        gaps = _matrices(after, old) - _matrices(truth, old)
        errors["covariance_drift"].append(float(np.linalg.norm(gaps, axis=(1, 2)).mean()))
        values, vectors = _spectra(truth, old)
        along_axes = np.einsum("cd,cdk->ck", offsets, vectors)
        tails.append(np.square(along_axes) / _floored(values))
    errors["tail_error"] = np.concatenate(tails).mean(0).tolist()
    return mean_drift(before.means, after.means, means) | errors


def mean_drift(
    before: chex.Array, after: chex.Array, truths: Sequence[tuple[np.ndarray, np.ndarray]]
) -> dict[str, list[float]]:
    """Returns how far the stored means lie from `truths`: each old task's classes and means."""
    return {
        name: [
            float(np.linalg.norm(np.asarray(stored)[classes] - means, axis=1).mean())
            for classes, means in truths
        ]
        for name, stored in (("drift_before", before), ("drift_after", after))
    }


def _matrices(classes: ClassGaussians, chosen: np.ndarray) -> np.ndarray:
    stored = jax.device_get(classes.covariances)
    return np.array([as_matrix(of_class(stored, k)) for k in np.flatnonzero(chosen)], np.float64)


def _spectra(classes: ClassGaussians, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues in falling order, and their vectors."""
    values, vectors = np.linalg.eigh(_matrices(classes, chosen))
    return values[:, ::-1], vectors[:, :, ::-1]


def _floored(values: np.ndarray) -> np.ndarray:
    """Returns eigenvalues that are safe to divide by. No spread at all counts as the identity."""
    largest = values[:, :1]
    return np.where(largest > 0, np.maximum(values, _RESOLUTION * largest), 1)
