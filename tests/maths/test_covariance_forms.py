"""Shared, diagonal and low-rank covariances, against full matrices in float64."""

import functools

import jax
import numpy as np
import pytest

from spma_jax import gaussians, transport
from spma_jax._maths.covariances import as_matrix, of_class
from tests.maths.cases import assert_close

_rng = np.random.RandomState(0)
LABELS = _rng.permutation(np.repeat([0, 1, 2], [30, 9, 1]))
FEATURES = _rng.normal(LABELS[:, None], size=(40, 5)) @ _rng.normal(size=(5, 5))
ANCHOR = transport.AffineMap(_rng.normal(size=(5, 3)), _rng.normal(size=3))
every_form = pytest.mark.parametrize("form", ["full", "shared", "diagonal", "low_rank"])


def fit(form, rank=2, **options):
    options = {"num_classes": 4, "covariance": form, "rank": rank} | options
    return gaussians.fit_gaussians(FEATURES, LABELS, **options)


def matrices(classes):
    return np.array([as_matrix(of_class(classes.covariances, k)) for k in range(3)], np.float64)


def in_form(form, full):
    if form == "shared":
        return np.stack([np.average(full, axis=0, weights=[29, 8, 0])] * 3)
    values, vectors = np.linalg.eigh(full)
    kept = {"full": 5, "diagonal": 0, "low_rank": 2}[form]
    values[:, : max(values.shape[1] - kept, 0)] = 0
    return np.where(np.eye(full.shape[1]), full, vectors * values[:, None] @ vectors.mT)


@every_form
def test_the_fit(form):
    full = np.stack([*(np.cov(FEATURES[k == LABELS].T) for k in range(2)), np.zeros((5, 5))])
    assert_close(matrices(fit(form)), in_form(form, full))
    assert_close(fit(form).means[1], FEATURES[LABELS == 1].mean(0))


@every_form
def test_merging_with_more_classes_equals_fitting_all_rows(form):
    first = (np.arange(40) < 15) & (LABELS < 2)
    a, b = fit(form, rank=5, num_classes=2, where=first), fit(form, rank=5, where=~first)
    merged = gaussians.merge_gaussians(a, b, num_classes=4)
    assert merged.counts.tolist() == [30, 9, 1, 0]
    assert_close(merged.means, fit(form).means)
    assert_close(matrices(merged), matrices(fit(form, rank=5)))
    with pytest.raises(AssertionError, match="num_classes="):
        gaussians.merge_gaussians(a, b)


@every_form
def test_the_exact_push_has_no_sampling_error(form):
    classes = fit(form)
    expected = in_form(form, ANCHOR.matrix.T @ matrices(classes) @ ANCHOR.matrix)
    exact = gaussians.push_gaussians(None, classes, ANCHOR, exact=True)
    sampled = gaussians.push_gaussians(jax.random.key(0), classes, ANCHOR)
    for pushed, tolerance in ((exact, 1e-5), (sampled, 0.05)):
        assert_close(matrices(pushed), expected, tolerance)
        assert_close(pushed.means, np.vstack([ANCHOR(classes.means[:3]), np.zeros(3)]), tolerance)
    with pytest.raises(TypeError, match="AffineMap"):
        gaussians.push_gaussians(None, classes, abs, exact=True)


@every_form
@pytest.mark.parametrize("normalize", [False, True])
def test_distances_equal_those_of_the_full_matrix_factored_or_not(form, normalize):
    classes, rows, expected = fit(form), FEATURES, []
    for mean, matrix in zip(np.float64(classes.means), matrices(classes), strict=False):
        matrix = matrix + (0.1 * np.trace(matrix) / 5 or 1) * np.eye(5)
        if normalize:
            spreads = np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
            matrix /= np.linalg.det(matrix) ** (1 / 5) if form == "diagonal" else spreads
            rows, mean = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (rows, mean))
        expected.append(np.sum((rows - mean) * np.linalg.solve(matrix, (rows - mean).T).T, axis=1))
    options = dict(shrinkage=0.1, normalize=normalize)
    direct = functools.partial(gaussians.class_distances, gaussians=classes, **options)
    for distances in (direct, gaussians.factor_gaussians(classes, **options).distances):
        found = distances(FEATURES)
        assert_close(found[:, :3], np.transpose(expected))
        assert np.isposinf(found[:, 3]).all()


def test_forms_that_differ_or_are_unknown_are_refused():
    with pytest.raises(AssertionError, match="equal forms"):
        gaussians.merge_gaussians(fit("full"), fit("diagonal"))
    with pytest.raises(ValueError, match="`covariance`"):
        fit("tied")


def test_diagonal_variances_weigh_the_features_by_default():
    variances = np.float32([[100, 0.01], [0.01, 100]])
    diagonals = gaussians.DiagonalCovariances(variances)
    classes = gaussians.ClassGaussians(np.ones((2, 2), np.float32), diagonals, np.ones(2))
    rows = np.float32([[1, 0], [0, 1]])
    squared = np.square(rows - 0.5**0.5)
    distances = gaussians.class_distances(rows, classes, shrinkage=0)
    np.testing.assert_allclose(distances, squared @ (1 / variances).T, rtol=0.01)
