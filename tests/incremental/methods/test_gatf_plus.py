"""The statistics that gatf_plus keeps."""

import chex
import numpy as np
import pytest
import scipy.spatial

import spma_jax
from spma_jax.methods import GatfPlus
from spma_jax.methods._shared.pooled import Pooled, moved, with_rows
from spma_jax.storage.model_file import read_model_file
from tests import tiny
from tests.deploy.commands import command, export

pytestmark = pytest.mark.usefixtures("one_device")

RNG = np.random.RandomState(0)
BLANK = Pooled(np.zeros((4, 3)), np.zeros(4, int), np.zeros((3, 3)))
LABELS = np.arange(3000) % 3
ROWS = 4 * np.eye(3)[LABELS] + RNG.normal(size=(3000, 3)) @ RNG.normal(size=(3, 3))
CLASSES = with_rows(BLANK, ROWS, LABELS)
MATRIX, OTHER_ROWS = RNG.normal(size=(3, 3)), RNG.normal(5, 2, (20_000, 3))


def test_rows_give_the_same_statistics_at_once_or_in_parts():
    np.testing.assert_allclose(CLASSES.means[1], ROWS[LABELS == 1].mean(0))
    each = [np.cov(ROWS[label == LABELS].T, bias=True) for label in range(3)]
    np.testing.assert_allclose(CLASSES.covariance, np.mean(each, 0))
    first = with_rows(BLANK, ROWS[:2], LABELS[:2])
    chex.assert_trees_all_close(with_rows(first, ROWS[2:], LABELS[2:]), CLASSES)


def test_other_rows_recover_a_planted_drift_and_its_noise():
    expected = with_rows(BLANK, ROWS @ MATRIX + 7, LABELS)
    expected = expected._replace(covariance=expected.covariance + 4 * np.eye(3))
    noise = np.random.RandomState(1).normal(0, 2, OTHER_ROWS.shape)
    found = moved(CLASSES, OTHER_ROWS, OTHER_ROWS @ MATRIX + 7 + noise, ridge=0)
    chex.assert_trees_all_close(found, expected, rtol=0.03, atol=0.2)


def test_a_strong_ridge_leaves_only_the_mean_drift():
    found = moved(CLASSES, OTHER_ROWS, OTHER_ROWS @ MATRIX, ridge=1e9)
    drift = (OTHER_ROWS @ MATRIX - OTHER_ROWS).mean(0)
    np.testing.assert_allclose(found.means[:3], CLASSES.means[:3] + drift, atol=1e-6)


def test_distances_are_scipys_under_the_shrunk_covariance():
    shrunk = CLASSES.covariance + 0.5 * CLASSES.covariance.diagonal().mean() * np.eye(3)
    expected = scipy.spatial.distance.cdist(
        ROWS[:9], CLASSES.means[:3], "mahalanobis", VI=np.linalg.inv(shrunk)
    )
    found = GatfPlus(shrinkage=0.5).distances(CLASSES, np.float32(ROWS[:9]))
    np.testing.assert_allclose(found[:, :3], expected**2, rtol=1e-4)
    assert np.isposinf(found[:, 3]).all()


@pytest.mark.parametrize("count", [3, 4])
def test_a_singular_covariance_still_tells_classes_apart(count):
    rows, labels = ROWS[:count], LABELS[:count]
    found = GatfPlus(shrinkage=0).distances(with_rows(BLANK, rows, labels), np.float32(rows))
    assert found.argmin(1).tolist() == labels.tolist()


def test_a_run_follows_the_drift(tmp_path):
    (run,) = spma_jax.run(tiny.digits({"methods": "gatf_plus", "num_tasks": 2}), tmp_path)["runs"]
    assert run["metrics"]["drift_after"] < 0.6 * run["metrics"]["drift_before"]


@pytest.mark.slow
def test_a_network_that_stands_still_has_no_drift_with_mirror_images(tmp_path):
    np.savez(tmp_path / "all.npz", **tiny.image_arrays(per_class=20, classes=4))
    changes = {"methods": "gatf_plus", "data.source": tmp_path / "all.npz", "num_tasks": 2}
    changes |= {"data.num_classes": 4, "data.flip": True, "learning_rate": 1e-12}
    (run,) = spma_jax.run(tiny.digits(changes), tmp_path / "run")["runs"]
    assert run["metrics"]["drift_before"] < 1e-4


@pytest.mark.slow
def test_an_update_merges_known_classes_and_counts_each_image_once(tmp_path):
    arrays = tiny.image_arrays(per_class=20, classes=4)
    np.savez(tmp_path / "all.npz", **arrays)
    changes = {"methods": "gatf_plus", "data.source": tmp_path / "all.npz", "num_tasks": 2}
    changes |= {"data.num_classes": 3, "data.validation": True, "epochs": 8}
    spma_jax.run(tiny.digits(changes), tmp_path / "run")
    model, new = export(tmp_path / "run", tmp_path / "model"), tmp_path / "new"
    assert command("update", model, f"--data={tmp_path / 'all.npz'}", f"--output={new}") == 0
    kept = read_model_file(new).arrays
    assert kept["memory.method.counts"].tolist() == [20, 20, 20, 20]
    model, images = spma_jax.load_model(new), arrays["x_test"]
    assert np.mean(model.predict(images).argmax(1) == arrays["y_test"]) > 0.9
    fourth = model.features(arrays["x_train"][arrays["y_train"] == 3])
    np.testing.assert_allclose(fourth.mean(0), kept["memory.method.means"][3], atol=1e-5)
