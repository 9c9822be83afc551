"""Class Gaussians: fitting, pooling, transport and distances."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spma_jax import gaussians, transport
from tests.maths.cases import assert_close

# Class 1 has fewer rows than dimensions, class 2 has one row and class 3 has none.
LABELS = np.random.RandomState(0).permutation(np.repeat([0, 1, 2], [36, 3, 1]))
FEATURES = np.round(256 * np.random.RandomState(1).normal(LABELS[:, None], size=(40, 5))) / 256
KEY = jax.random.key(0)
variants = chex.variants(without_jit=True, with_jit=True, with_pmap=True)
fit = jax.jit(functools.partial(gaussians.fit_gaussians, num_classes=4))
push = jax.jit(gaussians.push_gaussians)
distances = jax.jit(gaussians.class_distances, static_argnames="normalize")


class GaussiansTest(chex.TestCase):
    @variants
    def test_merging_equals_fitting_all_rows(self):
        first = np.arange(40) < 15
        a, b = fit(FEATURES, LABELS, where=first), fit(FEATURES, LABELS, where=~first)
        merged = self.variant(gaussians.merge_gaussians)(a, b)
        chex.assert_trees_all_close(merged, fit(FEATURES, LABELS), atol=1e-5)

    @variants
    def test_an_affine_push_gives_the_closed_form(self):
        classes, rng = fit(FEATURES, LABELS), np.random.RandomState(2)
        anchor = transport.AffineMap(rng.normal(size=(5, 3)), rng.normal(size=3))
        pushed = self.variant(gaussians.push_gaussians)(jax.random.PRNGKey(0), classes, anchor)
        assert_close(pushed.means[:3], anchor(classes.means[:3]), 0.02)
        for index in range(2):
            expected = anchor.matrix.T @ classes.covariances[index] @ anchor.matrix
            assert_close(pushed.covariances[index], expected, 0.05)
        assert not pushed.covariances[2:].any()
        assert pushed.counts.tolist() == [36, 3, 1, 0]


def test_the_fit_is_numpys_even_far_from_the_origin():
    classes = fit(FEATURES + 4096, LABELS)
    assert classes.counts.tolist() == [36, 3, 1, 0]
    for index in range(2):
        assert_close(classes.means[index] - 4096, FEATURES[index == LABELS].mean(0), 1e-3)
        assert_close(classes.covariances[index], np.cov(FEATURES[index == LABELS].T))
    assert not classes.covariances[2:].any()


def test_a_mask_equals_a_slice_even_over_nan():
    mask = np.arange(40) % 3 > 0
    masked = fit(np.where(mask[:, None], FEATURES, np.nan), LABELS, where=mask)
    chex.assert_trees_all_close(masked, fit(FEATURES[mask], LABELS[mask]), atol=1e-6)


def test_merging_leaves_a_class_of_one_side_exactly_as_it_was():
    old, new = (fit(FEATURES, LABELS, where=side) for side in (LABELS == 0, LABELS > 0))
    joined = jax.tree.map(lambda a, b: np.concatenate([a[:1], b[1:]]), old, new)
    chex.assert_trees_all_equal(gaussians.merge_gaussians(old, new), joined)


def test_a_nonlinear_push_moves_the_distribution_and_not_just_its_mean():
    classes = fit(FEATURES, LABELS)
    pushed = push(KEY, classes, jax.tree_util.Partial(lambda power, z: z**power, 2))
    assert_close(pushed.means[0], classes.means[0] ** 2 + np.diag(classes.covariances[0]), 0.05)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("shrinkage", [3.0, 0.0])
def test_singular_classes_are_finitely_far_and_unseen_ones_infinitely(shrinkage, normalize):
    rows = np.vstack([FEATURES, np.zeros(5)])
    options = dict(shrinkage=shrinkage, normalize=normalize)
    found = distances(rows, fit(FEATURES, LABELS), **options)
    assert np.isfinite(found[:, :3]).all()
    assert np.isposinf(found[:, 3]).all()
    assert found[:40][LABELS == 2].argmin() == 2
    nearest = lambda z: distances(z, fit(FEATURES, LABELS), **options).min(1).sum()  # noqa: E731
    chex.assert_tree_all_finite(jax.grad(nearest)(rows))


def test_the_whole_cycle_works_under_vmap_and_in_float64():
    def cycle(features):
        old, new = (fit(features, LABELS, where=side) for side in (LABELS == 0, LABELS > 0))
        pushed = gaussians.push_gaussians(KEY, old, jnp.tanh, num_samples=50)
        return distances(features, gaussians.merge_gaussians(pushed, new))[:, :3]

    with jax.enable_x64(True):
        mapped = jax.jit(jax.vmap(cycle))(np.stack([FEATURES, FEATURES[::-1]]))
        assert mapped.dtype == np.float64
        assert_close(mapped[1], jax.jit(cycle)(FEATURES[::-1]), 1e-10)


def test_bad_arguments_are_named():
    classes = fit(FEATURES, LABELS)
    calls = {
        "`labels`": lambda: gaussians.fit_gaussians(FEATURES, LABELS[:5], num_classes=4),
        "`features`": lambda: gaussians.class_distances(FEATURES[:, :3], classes),
        "`a` and `b`": lambda: gaussians.merge_gaussians(classes, fit(FEATURES[:, :3], LABELS)),
        "`adapter_fn": lambda: gaussians.push_gaussians(KEY, classes, jnp.sum),
    }
    for name, call in calls.items():
        with pytest.raises(AssertionError, match=name):
            call()
