"""The Sylvester solve and the anchor, against SciPy and the paper's objective."""

import functools

import chex
import jax
import numpy as np
import pytest
import scipy.linalg
from absl.testing import parameterized

from spma_jax import transport
from tests.maths.cases import assert_close, finite_differences

RHO = 0.3
solve = jax.jit(transport.solve_psd_sylvester)
fit = jax.jit(transport.fit_anchor, static_argnames="solver")


def covariance(rng, dim, condition):
    axes = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    return axes @ np.diag(np.geomspace(1, 1 / condition, dim)) @ axes.T


def equation(seed, condition=10.0):
    rng = np.random.RandomState(seed)
    return covariance(rng, 12, condition), covariance(rng, 7, condition), rng.normal(size=(12, 7))


def pairs(rows=40):
    """Features that drift nonlinearly, to a space of another width."""
    rng = np.random.RandomState(0)
    old = np.round(256 * rng.normal(size=(rows, 6)) * np.linspace(2, 0.3, 6)) / 256
    return old, np.round(256 * (np.tanh(old) @ rng.normal(size=(6, 5)) + 1)) / 256


class SylvesterTest(chex.TestCase):
    @chex.variants(without_jit=True, with_jit=True, with_pmap=True)
    def test_equals_scipy(self):
        a, b, c = equation(0)
        x = self.variant(functools.partial(transport.solve_psd_sylvester, rho=RHO))(a, b, c)
        assert_close(x, scipy.linalg.solve_sylvester(a, RHO * b, c), 3e-5)

    @parameterized.product(condition=[1e2, 1e4, 1e6], x64=[False, True])
    def test_residual_is_at_rounding_level(self, condition, x64):
        for seed in range(3):
            a, b, c = equation(seed, condition)
            with jax.enable_x64(x64):
                x = np.asarray(solve(a, b, c, rho=0.01))
            assert x.dtype == (np.float64 if x64 else np.float32)
            residual = np.linalg.norm(a @ x + 0.01 * x @ b - c)
            assert residual < 10 * np.finfo(x.dtype).eps * np.linalg.norm(x)
            # A solution that dropped the narrow directions would be far too small.
            exact = scipy.linalg.solve_sylvester(a, 0.01 * b, c)
            assert np.linalg.norm(x - exact) < 0.2 * np.linalg.norm(exact)


def test_solves_under_vmap():
    equations = [equation(seed) for seed in range(3)]
    stacked = map(np.stack, zip(*equations, strict=True))
    solutions = jax.vmap(functools.partial(solve, rho=RHO))(*stacked)
    expected = [scipy.linalg.solve_sylvester(a, RHO * b, c) for a, b, c in equations]
    assert_close(solutions, np.stack(expected), 3e-5)


def test_the_solve_has_a_gradient_even_at_repeated_eigenvalues():
    a, (_, b, c) = np.eye(12), equation(0)
    gradient = jax.grad(lambda a: (solve(a, b, c, rho=RHO) * c).sum())(a)
    exact = lambda a: (scipy.linalg.solve_sylvester(a, RHO * b, c) * c).sum()  # noqa: E731
    assert_close(gradient, finite_differences(exact, a), 1e-4)


@pytest.mark.parametrize("solver", ["sylvester", "ridge"])
def test_the_anchor_minimises_its_objective(solver):
    old, new = pairs()
    weights = np.linalg.inv(np.cov(new.T, bias=True)) if solver == "sylvester" else np.eye(5)

    def objective(parameters):
        errors = old @ parameters[:-1] + parameters[-1] - new
        fit_error = np.einsum("ni,ij,nj->n", errors, weights, errors).mean()
        return fit_error + RHO * np.square(parameters[:-1]).sum()

    def slope(solver):
        with jax.enable_x64(True):
            anchor = np.vstack(fit(old, new, rho=RHO, solver=solver))
        return np.abs(finite_differences(objective, anchor)).max()

    # The objective is convex, so a flat point is its minimum.
    assert slope(solver) < 1e-6 < 0.01 < slope("ridge" if solver == "sylvester" else "sylvester")


@pytest.mark.parametrize("solver", ["sylvester", "ridge"])
def test_fewer_rows_than_dimensions_give_the_smallest_map_that_fits(solver):
    old, new = pairs(rows=4)
    anchor = fit(old, new, rho=0.0, solver=solver)
    assert_close(anchor(old), new, 1e-4)
    assert_close(anchor.matrix, np.linalg.pinv(old - old.mean(0), 1e-9) @ (new - new.mean(0)), 1e-4)


def test_fewer_rows_than_dimensions_with_a_penalty():
    old, new = pairs(rows=4)
    x, y = old - old.mean(0), new - new.mean(0)
    system = np.kron(x.T @ x, np.eye(5)) + 0.01 * np.kron(np.eye(6), y.T @ y)
    smallest = np.linalg.pinv(system, 1e-9) @ (x.T @ y).ravel()
    assert_close(fit(old, new).matrix, smallest.reshape(6, 5), 1e-3)


@pytest.mark.parametrize("solver", ["sylvester", "ridge"])
def test_degenerate_features_stay_finite_and_keep_the_mean(solver):
    old, new = pairs()
    flat_old, flat_new = np.full_like(old, 3.0), np.full_like(new, -2.0)
    repeated = old[:, [0, 0, 1, 1, 2, 2]], new[:, [0, 0, 0, 1, 1]]
    for x, y in [(flat_old, new), (old, flat_new), (flat_old, flat_new), repeated]:
        anchor = fit(x, y, solver=solver)
        assert np.abs(anchor.matrix).max() < 10
        assert_close(anchor(x).mean(0), y.mean(0), 1e-4)
    assert_close(fit(old[:1], new[:1], solver=solver)(old), np.tile(new[0], (40, 1)))


def test_a_mask_equals_a_slice_even_over_nan():
    (old, new), mask = pairs(), np.arange(40) % 3 > 0
    masked = fit(*(np.where(mask[:, None], rows, np.nan) for rows in (old, new)), where=mask)
    chex.assert_trees_all_close(masked, fit(old[mask], new[mask]), atol=1e-5)


def test_accurate_in_float32_far_from_the_origin():
    old, new = pairs()
    assert_close(fit(old + 4096, new - 4096).matrix, fit(old, new).matrix)


def test_the_fit_passes_no_gradient():
    gradients = jax.grad(lambda pair: fit(*pair)(pairs()[0]).sum())(pairs())
    assert not any(gradient.any() for gradient in gradients)


def test_bad_arguments_are_named():
    old, new = pairs()
    with pytest.raises(AssertionError, match="`new_features`"):
        transport.fit_anchor(old, new[:5])
    with pytest.raises(AssertionError, match="`b`"):
        transport.solve_psd_sylvester(np.eye(6), np.eye(6), old[:6, :5], rho=1)
    with pytest.raises(ValueError, match="`solver`"):
        transport.fit_anchor(old, new, solver="lasso")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="runs a TPU's lowering on a CPU")
def test_a_tpus_eigenvalues_are_trusted_less():
    def as_on_a_tpu(*arguments):
        unchecked = [jax.export.DisabledSafetyCheck.platform()]
        function = jax.jit(functools.partial(solve, rho=0.0))
        exported = jax.export.export(function, platforms=["tpu"], disabled_checks=unchecked)
        return exported(*arguments).call(*arguments)

    # The last is the size of its solver's error at d = 256, and so may really be zero.
    a, b, c = np.diag(np.float32([1, 1e-4, 3e-6])), np.eye(2, dtype="f"), np.ones((3, 2), "f")
    np.testing.assert_allclose(as_on_a_tpu(a, b, c)[:, 0], [1, 1e4, 0], rtol=1e-5)
    np.testing.assert_allclose(solve(a, b, c, rho=0.0)[:, 0], [1, 1e4, 1 / 3e-6], rtol=1e-5)


@pytest.mark.parametrize("solver", ["sylvester", "ridge"])
def test_an_anchor_from_few_rows_leaves_what_did_not_drift(solver):
    old, others = np.float32(np.random.RandomState(0).normal(size=(2, 32, 128)))
    anchor = transport.fit_anchor(old, old, solver=solver)
    np.testing.assert_allclose(anchor(others), others, atol=1e-4)
