"""GATF's losses against float64 formulas, and on masked, shared and degenerate batches."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from spma_jax import losses, transport
from tests.maths.cases import assert_close, finite_differences

_rng = np.random.RandomState(0)
NEW, OLD = np.round(256 * _rng.normal(size=(2, 12, 4)) * [2, 1.5, 0.6, 0.3]) / 256
ANCHOR = transport.AffineMap(_rng.normal(size=(4, 4)), _rng.normal(size=4))
MASK = np.array([0, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 1], bool)


def dense_anti_collapse(z, _):
    factor = np.linalg.cholesky(np.cov(z.T) + 1e-6 * np.eye(z.shape[1]))
    return -np.minimum(np.diag(factor), 1).mean()


def cosines(z):
    return np.array([[a @ b / np.linalg.norm(a) / np.linalg.norm(b) for b in z] for a in z])


# Ours, and the dense formula.
CASES = {
    "anti_collapse": (lambda z, t, **k: losses.anti_collapse_loss(z, **k), dense_anti_collapse),
    "cosine_gram": (losses.cosine_gram_loss, lambda z, t: np.mean((cosines(z) - cosines(t)) ** 2)),
    "anchoring": (losses.manifold_anchoring_loss, lambda z, t: np.mean((z - t) ** 2)),
    "calibration": (
        lambda z, t, **k: losses.residual_calibration_loss(z, t, t**2, ANCHOR, **k),
        lambda z, t: np.mean((t @ ANCHOR.matrix + ANCHOR.bias + z - t**2) ** 2),
    ),
}
COMPILED = {name: jax.jit(jax.value_and_grad(ours, (0, 1))) for name, (ours, _) in CASES.items()}


class GatfLossesTest(chex.TestCase):
    @chex.variants(without_jit=True, with_jit=True, with_pmap=True)
    @parameterized.parameters(*CASES)
    def test_value_and_gradients(self, name):
        ours, dense = CASES[name]
        value, (gradient, old_gradient) = self.variant(jax.value_and_grad(ours, (0, 1)))(NEW, OLD)
        assert_close(value, dense(NEW, OLD))
        assert_close(gradient, finite_differences(lambda z: dense(z, OLD), NEW), 1e-4)
        assert not old_gradient.any()


@pytest.mark.parametrize("name", CASES)
def test_a_mask_equals_a_slice_even_over_nan(name):
    new, old = (np.where(MASK[:, None], rows, np.nan) for rows in (NEW, OLD))
    masked, (gradient, _) = COMPILED[name](new, old, where=MASK)
    sliced, (sliced_gradient, _) = COMPILED[name](NEW[MASK], OLD[MASK])
    assert_close(masked, sliced)
    assert_close(gradient[MASK], sliced_gradient)
    assert not gradient[~MASK].any()


@pytest.mark.parametrize("name", CASES)
def test_finite_on_degenerate_batches(name):
    batches = [0 * NEW, 0 * NEW + 7, NEW[[0, 1] * 6], NEW[:, [0, 0, 1, 1]], NEW[:1], NEW[:3]]
    for batch in batches:
        for scale in (1, 1e4):
            chex.assert_tree_all_finite(COMPILED[name](scale * batch, OLD[: len(batch)]))


@pytest.mark.parametrize("name", CASES)
def test_works_under_vmap_and_in_float64(name):
    ours, dense = CASES[name]
    with jax.enable_x64(True):
        values = jax.jit(jax.vmap(ours))(np.stack([NEW, OLD]), np.stack([OLD, NEW]))
    assert_close(values, [dense(NEW, OLD), dense(OLD, NEW)], 1e-11)


def test_anti_collapse_is_accurate_far_from_the_origin_and_reads_beta():
    assert_close(losses.anti_collapse_loss(NEW + 4096), dense_anti_collapse(NEW, None))
    assert_close(losses.anti_collapse_loss(NEW, beta=0.01), -0.01)


def test_anti_collapse_has_the_second_derivatives_of_its_formula_and_no_overflow():
    rows = np.random.RandomState(0).normal(0, 0.5, (8, 3)).astype(np.float32)

    def formula(rows):
        return -jnp.linalg.cholesky(jnp.cov(rows.T) + 1e-6 * jnp.eye(3)).diagonal().mean()

    with jax.default_matmul_precision("highest"):
        found, expected = (jax.hessian(f)(rows) for f in (losses.anti_collapse_loss, formula))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert losses.anti_collapse_loss(1e25 * rows) == -1
