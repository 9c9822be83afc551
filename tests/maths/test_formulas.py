"""The maths against independent float64 formulas and their finite differences."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from spma_jax import losses, metrics
from tests.maths import dense
from tests.maths.cases import (
    ASSIGNMENTS,
    ATLAS,
    BUFFER,
    CASES,
    LOSSES,
    STUDENT,
    TEACHER,
    assert_close,
    finite_differences,
    fit,
    value_and_gradient,
)


@functools.cache
def dense_gradient(name):
    return finite_differences(lambda z: CASES[name].dense(z, TEACHER), STUDENT)


class FormulasTest(chex.TestCase):
    @chex.variants(without_jit=True, with_jit=True, with_pmap=True)
    @parameterized.parameters(*CASES)
    def test_value_and_gradient_in_float32(self, name):
        function = self.variant(jax.value_and_grad(CASES[name].ours))
        value, gradient = function(STUDENT, TEACHER, fit(BUFFER, ASSIGNMENTS))
        assert (value.shape, value.dtype) == ((), jnp.float32)
        assert value > 0
        assert_close(value, CASES[name].dense(STUDENT, TEACHER), 3e-5)
        assert_close(gradient, dense_gradient(name), 1e-4)

    @chex.variants(without_jit=True, with_jit=True, with_pmap=True)
    def test_drift_weighs_each_tensor_equally(self):
        params = {"kernel": np.full((2, 3), 2.0), "bias": np.array([1.0])}
        teacher = {"kernel": np.zeros((2, 3)), "bias": np.array([4.0])}
        function = self.variant(jax.value_and_grad(losses.parameter_drift_loss, argnums=(0, 1)))
        value, (gradient, teacher_gradient) = function(params, teacher)
        assert_close(value, (4 + 9) / 2)
        assert_close(gradient["kernel"], np.full((2, 3), 2 / 6))
        assert_close(gradient["bias"], [-3])
        assert not any(leaf.any() for leaf in teacher_gradient.values())


@pytest.mark.parametrize("name", CASES)
def test_follows_float64_and_widens_bfloat16(name):
    ours = CASES[name].ours
    with jax.enable_x64(True):
        memory = fit(BUFFER, ASSIGNMENTS)
        value = jax.jit(ours)(STUDENT, TEACHER, memory)
        assert_close(value, CASES[name].dense(STUDENT, TEACHER), 1e-11)
        for dtype in (jnp.bfloat16, jnp.float32):
            narrow = jax.ShapeDtypeStruct(STUDENT.shape, dtype)
            assert jax.eval_shape(ours, narrow, narrow, memory).dtype == jnp.float32


@pytest.mark.parametrize("name", CASES)
def test_accurate_in_float32_far_from_the_origin(name):
    offset = 4096.0
    memory = fit(BUFFER + offset, ASSIGNMENTS)
    value, gradient = value_and_gradient(name)(STUDENT + offset, TEACHER + offset, memory)
    # A chart's mean is stored in float32, whose spacing out here is 5e-4.
    tolerance = 1e-4 if name in ("distillation", "geometry", "smoothness", "cka") else 3e-3
    assert_close(value, CASES[name].dense(STUDENT, TEACHER), tolerance)
    assert_close(gradient, dense_gradient(name), tolerance)


def test_keywords_reach_the_formulas():
    @jax.jit
    def ours(z, t, memory):
        weights = dict(distillation_weight=1, geometry_weight=2, smoothness_weight=3)
        return (
            LOSSES["distillation"].ours(z, t, memory, temperature=3.0),
            LOSSES["smoothness"].ours(z, t, memory, num_neighbors=2, temperature=0.5),
            LOSSES["chart"].ours(z, t, memory, temperature=4.0),
            losses.retention_loss(z, t, z, t, memory, **weights, chart_weight=4),
        )

    z, t = STUDENT, TEACHER
    terms = [LOSSES[n].dense(z, t) for n in ("distillation", "geometry", "smoothness", "chart")]
    expected = (
        dense.distillation(z, t, 3.0),
        dense.smoothness(z, t, 2, 0.5),
        dense.chart(z, t, ATLAS, 4.0),
        np.dot([1, 2, 3, 4], terms),
    )
    np.testing.assert_allclose(ours(z, t, fit(BUFFER, ASSIGNMENTS)), expected, rtol=3e-5)


def test_correlation_over_several_blocks_of_rows():
    x, y = BUFFER, np.tanh(BUFFER[:, :4])
    assert_close(jax.jit(metrics.pairwise_distance_correlation)(x, y), dense.correlation(x, y))
