"""The heads that train nothing, on feature rows, against their formulas."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.covariance import oas
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

import spma_jax
from spma_jax import cli
from spma_jax._maths import linear_algebra
from spma_jax.experiment.config.loading import override
from spma_jax.heads import _solvers
from spma_jax.heads._solvers import oracle_shrinkage
from spma_jax.methods.ridge import Ranpac, best_penalty
from spma_jax.storage.model_file import read_model_file
from tests import rows as heads

pytestmark = pytest.mark.usefixtures("one_device")

_rng = np.random.RandomState(0)
LABELS = np.repeat(np.arange(10), [5, 40, *[12] * 8])
_CENTRES, _MIXING = 2 + _rng.normal(size=(10, 6)), _rng.normal(size=(6, 6))
ROWS = np.float32(_CENTRES[LABELS] + _rng.normal(size=(len(LABELS), 6)) @ _MIXING)
QUERIES = np.float32(2 + _rng.normal(size=(7, 6)))
METHODS = ("ncm", "lda", "ridge", "ranpac", "fecam")
FIXED = {"lda.shrinkage": 0.1, "ridge.penalty": 3, "ranpac.penalty": 30, "ranpac.width": 20}


def source(path, rows):
    np.savez(path, x_train=ROWS[rows], y_train=LABELS[rows], x_test=ROWS[rows], y_test=LABELS[rows])
    return str(path)


def trained(folder, rows=slice(None), num_tasks=1):
    """Writes a model of each method into the folder."""
    config = spma_jax.get_config("photos")
    config.update(methods=METHODS, num_tasks=num_tasks, model={"pretrained": ""})
    config.data.update(source=source(folder / "rows.npz", rows), central_crop=False)
    for field, value in FIXED.items():
        override(config, f"presets.{field}", str(value))
    spma_jax.run(config, folder / "run")
    for method in METHODS:
        spma_jax.export(folder / "run", folder / method, method=method)
    return folder


def scores(path):
    found = np.asarray(spma_jax.load_model(path).predict(QUERIES))
    return found - found.mean(1, keepdims=True) if path.name.startswith("lda") else found


@pytest.fixture(scope="module")
def at_once(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("at_once"))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def test_ncm(at_once):
    means = np.stack([ROWS[label == LABELS].mean(0) for label in range(10)])
    np.testing.assert_allclose(scores(at_once / "ncm"), unit(QUERIES) @ unit(means).T, atol=1e-5)


def test_lda_is_scikit_learns_but_for_a_term_that_favours_small_classes(at_once):
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(ROWS, LABELS)
    expected = theirs.decision_function(QUERIES) - np.log(theirs.priors_)
    added, sizes = scores(at_once / "lda") - expected, np.bincount(LABELS)
    distance = 2 * (added[0, 0] - added[0, 1]) / (1 / sizes[0] - 1 / sizes[1])
    assert 1.5 < distance <= ROWS.shape[1] / 2
    np.testing.assert_allclose(np.ptp(added - 0.5 * distance / sizes, axis=1), 0, atol=2e-3)


def test_lda_reaches_a_class_of_five_and_spares_one_of_hundreds():
    rng, means = np.random.RandomState(0), np.outer([0, 4], np.eye(100)[0])
    labels, tested = np.repeat([0, 1], [5, 300]), np.repeat([0, 1], 500)
    rows, queries = (means[y] + rng.normal(size=(len(y), 100)) for y in (labels, tested))
    sums = spma_jax.heads.add(spma_jax.heads.start(2, 100, on_host=True), rows, labels)
    memory = spma_jax.heads.solve_lda(sums)
    correct = (queries @ memory.weights.T + memory.biases).argmax(1) == tested
    assert correct[:500].mean() > 0.6
    assert correct[500:].mean() > 0.97


def test_the_estimated_shrinkage_is_scikit_learns():
    found = oracle_shrinkage(np.cov(ROWS.T, bias=True), len(ROWS))
    assert found == pytest.approx(oas(np.float64(ROWS))[1])
    assert oracle_shrinkage(np.zeros((3, 3)), 0) == 1


@pytest.mark.parametrize("method", ["ridge", "ranpac"])
def test_ridge_and_ranpac(at_once, method):
    layer = read_model_file(at_once / method).arrays.get("memory.method.projection")
    rows, queries = (x if layer is None else (x @ layer).clip(0) for x in (ROWS, QUERIES))
    theirs = Ridge(FIXED[f"{method}.penalty"], fit_intercept=False)
    sizes = np.bincount(LABELS)
    # Each mean counts as a class of the average size would, and the spread about it as it is.
    means = np.stack([rows[label == LABELS].mean(0) for label in range(10)])
    targets = np.concatenate([np.zeros((len(rows), 10)), np.diag(1 + 1 / sizes)])
    weights = np.repeat([1, sizes.mean()], [len(rows), 10])
    theirs.fit(np.concatenate([rows - means[LABELS], means]), targets, weights)
    assert (layer is None) == (method == "ridge")
    expected = theirs.predict(queries)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(scores(at_once / method), expected, atol=1e-4)


def test_unbalanced_ridge_is_the_published_one(tmp_path):
    config = spma_jax.get_config("photos")
    config.update(methods=("ridge@balanced=False@penalty=3",), model={"pretrained": ""})
    config.data.source = source(tmp_path / "rows.npz", slice(None))
    spma_jax.run(config, tmp_path / "run")
    expected = Ridge(3, fit_intercept=False).fit(ROWS, np.eye(10)[LABELS]).predict(QUERIES)
    np.testing.assert_allclose(
        spma_jax.export(tmp_path / "run").predict(QUERIES), expected, atol=1e-4
    )


@pytest.mark.parametrize("count", [6, 60])
def test_the_penalty_is_the_best_on_the_last_fifth(count):
    order = np.random.RandomState(0).permutation(len(ROWS))[:count]
    rows, targets, cut = np.float64(ROWS[order]), np.eye(10)[LABELS[order]], count * 4 // 5

    def error(penalty):
        fit = Ridge(penalty, fit_intercept=False).fit(rows[:cut], targets[:cut])
        return np.square(fit.predict(rows[cut:]) - targets[cut:]).mean()

    assert best_penalty(rows, targets, 1e-3) == min(10.0 ** np.arange(-3, 9), key=error)


@pytest.mark.parametrize("balanced", [False, True])
def test_fecam_in_its_vit_form(balanced, tmp_path):
    config = heads.config(source(tmp_path / "rows.npz", slice(None)), ("fecam",))
    config.presets.fecam.balanced = balanced
    spma_jax.run(config, tmp_path / "run")
    classes = [unit(np.float64(ROWS[label == LABELS])) for label in range(10)]
    scatters = [len(rows) * np.cov(rows.T, ddof=0) for rows in classes]
    borrowed = balanced * 6 * sum(scatters) / len(ROWS)
    for label, found in enumerate(spma_jax.export(tmp_path / "run").predict(QUERIES).T):
        rows, spread = classes[label], scatters[label] + borrowed
        shrunk = spread + spread.diagonal().mean() * np.eye(6)
        inverse = np.linalg.inv(shrunk / np.sqrt(np.outer(shrunk.diagonal(), shrunk.diagonal())))
        offsets = unit(QUERIES) - rows.mean(0)
        expected = np.sum(offsets @ inverse * offsets, 1) / np.sqrt(1 + balanced / len(rows))
        np.testing.assert_allclose(-found, expected, rtol=1e-4)


@pytest.mark.slow
def test_ten_tasks_equal_one(at_once, tmp_path, trained_phases):
    trained(tmp_path, num_tasks=10)
    assert not trained_phases
    for method in METHODS:
        np.testing.assert_allclose(scores(tmp_path / method), scores(at_once / method), atol=1e-3)


def test_updates_with_known_classes_and_with_a_single_new_one_equal_learning_at_once(
    at_once, tmp_path
):
    is_first = (np.arange(len(ROWS)) % 2 == 0) & (LABELS < 9)
    trained(tmp_path, is_first)
    later = [~is_first & (LABELS < 9), LABELS == 9]
    for method in METHODS:
        model = tmp_path / method
        for number, rows in enumerate(later):
            data, output = source(tmp_path / "more.npz", rows), tmp_path / f"{method}{number}"
            assert cli.main(["update", str(model), f"--data={data}", f"--output={output}"]) == 0
            model = output
        np.testing.assert_allclose(scores(model), scores(at_once / method), atol=1e-3)


def test_an_update_cannot_change_the_width_of_the_random_layer(at_once, tmp_path, capsys):
    np.savez(tmp_path / "more.npz", x_train=QUERIES, y_train=LABELS[:7])
    flags = f"--data={tmp_path / 'more.npz'}", f"--output={tmp_path / 'new'}"
    assert cli.main(["update", str(at_once / "ranpac"), *flags, "--config.presets.ranpac.width=30"])
    assert "cannot go on from what the model holds" in capsys.readouterr().err


def test_a_small_task_does_not_ruin_ridge_when_the_rows_are_as_many_as_the_features(tmp_path):
    rng, labels = np.random.RandomState(0), np.repeat(np.arange(10), 10)
    centres, arrays = 0.6 * rng.normal(size=(10, 100)), {}
    for split in ("train", "test"):
        arrays |= {
            f"x_{split}": centres[labels] + rng.normal(size=(100, 100)),
            f"y_{split}": labels,
        }
    np.savez(tmp_path / "rows.npz", **arrays)
    config = spma_jax.get_config("photos")
    config.update(methods=("ridge",), num_tasks=5, model={"pretrained": ""})
    config.data.update(source=str(tmp_path / "rows.npz"), central_crop=False)
    assert spma_jax.run(config, tmp_path / "run")["runs"][0]["metrics"]["a_last"] > 0.7


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize("where", ["dual", "wide", "accelerator"])
def test_each_way_of_solving_ranpac_gives_the_plain_weights(where, balanced, monkeypatch):
    def memory(*parts):
        method, config = (
            Ranpac(width=600, penalty=30, balanced=balanced, penalty_from="holdout"),
            {"calibrate": False},
        )
        model = spma_jax.fit(method, ROWS[parts[0]], LABELS[parts[0]], config=config)
        for part in parts[1:]:
            model = model.update(ROWS[part], LABELS[part])
        return model._loaded.state.memory

    # An update solves the normal equations, whereas few first rows take the dual form.
    some, others = slice(None, 131, 2), slice(1, 131, 2)
    expected, solved, solve = memory(some, others), [], _solvers.solve_with_penalty
    monkeypatch.setattr(_solvers, "solve_with_penalty", lambda *a: solved.append(a[0]) or solve(*a))
    if where != "dual":
        monkeypatch.setattr(linear_algebra, "_WIDE", 600)
        is_used = where == "accelerator"
        monkeypatch.setattr(
            linear_algebra, "_suits_accelerator", lambda a, _: is_used and a.dtype == "float32"
        )
    found = memory(slice(131)) if where == "dual" else memory(some, others)
    assert (len(solved[-1]) < 600, solved[-1].dtype == "float64") == (where == "dual",) * 2
    rows = (QUERIES @ expected.projection).clip(0)
    np.testing.assert_allclose(rows @ found.weights.T, rows @ expected.weights.T, atol=0.02)
    for name in ("covariance", "means") if balanced else ("gram", "sums"):
        ours, theirs = getattr(found, name), getattr(expected, name)
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * theirs.max())


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_matrix_that_rounding_has_left_indefinite_is_still_solved(xp, monkeypatch):
    monkeypatch.setattr(linear_algebra, "_WIDE", 2)
    matrix = xp.diag(xp.array([3.0, -2]))
    found = linear_algebra.solve_with_penalty(matrix, 1, np.ones((2, 1))).values
    assert found.ravel().tolist() == [0.25, -1]
