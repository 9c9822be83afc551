"""The diagnostics of neighbours and margins, where the answer is known."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from spma_jax.data.dataset import Dataset
from spma_jax.experiment.incremental import neighborhoods
from spma_jax.experiment.incremental.neighborhoods import margin_bound, neighbors_kept
from spma_jax.method import Network
from spma_jax.model.learning.state import State
from spma_jax.training.task import Task

ROWS = np.random.RandomState(0).normal(size=(200, 5))


def test_a_rigid_move_keeps_all_neighbours_and_a_shuffle_keeps_them_by_chance():
    turn = np.linalg.qr(ROWS[:5])[0]
    assert neighbors_kept(ROWS, 3 * ROWS @ turn + 1) == 1
    assert neighbors_kept(ROWS, ROWS[::-1]) == pytest.approx(10 / 199, abs=0.02)


def test_a_change_to_only_the_last_images_of_a_class_is_seen(monkeypatch):
    def state(features):
        return State(Network(features, {}, SimpleNamespace(feature_dim=5)), [True], {}, None)

    monkeypatch.setattr(neighborhoods, "features_of", lambda network, _, rows: network.params[rows])
    task = Task(Dataset(ROWS, np.zeros(200, np.int32), 0, None), np.arange(200), 0)
    changed = np.concatenate([ROWS[:100], ROWS[:99:-1]])
    before, after = state(ROWS), state(changed)
    assert neighborhoods.diagnose(None, task, before, after, False)["neighbors_kept"] < 0.7


def test_the_bound_is_sound_and_is_tight_with_no_drift():
    labels = np.arange(200) % 2
    features = ROWS + 4 * np.eye(5)[labels]
    true = np.array([*(features[labels == k].mean(0) for k in (0, 1)), [0, 0, 4, 0, 0]])
    exact = margin_bound(cdist, true, features, labels)
    assert (exact["right_by_the_bound"] == exact["right_by_stored_means"]).all()
    drifted = margin_bound(cdist, true + 0.4 * ROWS[:3] * [[1], [1], [0]], features, labels)
    assert (drifted["right_by_true_means"] == exact["right_by_true_means"]).all()
    certain, right = drifted["right_by_the_bound"], drifted["right_by_stored_means"]
    assert right[certain].all()
    assert 0 < certain.sum() < right.sum()
