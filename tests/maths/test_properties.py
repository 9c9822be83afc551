"""What must hold for any input: invariances, masks, devices, gradients and degenerate batches."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

from spma_jax import charts, losses, metrics
from tests.maths.cases import (
    ASSIGNMENTS,
    BUFFER,
    CASES,
    DIM,
    LOSSES,
    STUDENT,
    TEACHER,
    assert_close,
    fit,
    value_and_gradient,
)

SHAPE_ONLY = ("geometry", "smoothness", "cka", "correlation")
MASK = np.array([0, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 0], bool)


@pytest.fixture(scope="module")
def memory():
    return fit(BUFFER, ASSIGNMENTS)


def value(name, *arguments):
    return value_and_gradient(name)(*arguments)[0]


def rotation(seed):
    return np.linalg.qr(np.random.RandomState(seed).normal(size=(DIM, DIM)))[0]


@pytest.mark.parametrize("name", CASES)
def test_row_order_does_not_matter(name, memory):
    for seed in range(3):
        order = np.random.RandomState(seed).permutation(len(STUDENT))
        shuffled = value(name, STUDENT[order], TEACHER[order], memory)
        assert_close(shuffled, value(name, STUDENT, TEACHER, memory))


@pytest.mark.parametrize("name", SHAPE_ONLY)
def test_each_side_may_be_rotated_and_scaled(name, memory):
    for seed, scale in enumerate([1e-3, 7.0, 1e8]):
        moved = value(name, scale * STUDENT @ rotation(seed), 3 * TEACHER @ rotation(9), memory)
        assert_close(moved, value(name, STUDENT, TEACHER, memory))


@pytest.mark.parametrize("name", ["chart", "continuation", "support", "inclusion"])
def test_rotating_features_and_charts_together_changes_nothing(name, memory):
    turn = rotation(0)
    turned = value(name, STUDENT @ turn, TEACHER @ turn, fit(BUFFER @ turn, ASSIGNMENTS))
    assert_close(turned, value(name, STUDENT, TEACHER, memory), 1e-4)


@pytest.mark.parametrize("name", ["distillation", "geometry", "smoothness", "chart", "retention"])
def test_zero_when_the_student_equals_the_teacher(name, memory):
    loss, gradient = value_and_gradient(name)(TEACHER, TEACHER, memory)
    assert abs(loss) < 1e-6
    assert np.abs(gradient).max() < 1e-6


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_mask_equals_a_slice_even_over_nan(name, memory):
    student, teacher = (np.where(MASK[:, None], rows, np.nan) for rows in (STUDENT, TEACHER))
    masked, gradient = value_and_gradient(name)(student, teacher, memory, where=MASK)
    sliced, sliced_gradient = value_and_gradient(name)(STUDENT[MASK], TEACHER[MASK], memory)
    assert_close(masked, sliced)
    assert_close(gradient[MASK], sliced_gradient)
    assert not gradient[~MASK].any()


@pytest.mark.parametrize("name", CASES)
def test_an_empty_mask_gives_zero(name, memory):
    result, gradient = value_and_gradient(name)(STUDENT, TEACHER, memory, where=MASK & False)
    assert result == 0
    assert not gradient.any()


@pytest.mark.parametrize("name", LOSSES)
def test_no_gradient_reaches_the_teacher_or_the_memory(name, memory):
    gradient_fn = jax.jit(jax.grad(LOSSES[name].ours, argnums=(1, 2), allow_int=True))
    leaves = jax.tree.leaves(gradient_fn(STUDENT, TEACHER, memory))
    assert not any(leaf.any() for leaf in leaves if leaf.dtype != jax.dtypes.float0)


@pytest.mark.parametrize("name", CASES)
def test_works_under_vmap(name, memory):
    mapped = jax.jit(jax.vmap(CASES[name].ours, in_axes=(0, None, None)))
    students = np.stack([STUDENT, 1.5 * STUDENT[::-1]])
    expected = [value(name, student, TEACHER, memory) for student in students]
    assert_close(mapped(students, TEACHER, memory), expected)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_finite_on_degenerate_batches_and_charts(name, memory):
    duplicates, zeros = np.repeat(STUDENT[:6], 2, axis=0), np.zeros_like(STUDENT)
    batches = [(duplicates, TEACHER), (STUDENT, duplicates), (zeros, TEACHER), (zeros, zeros)]
    batches += [(STUDENT[:rows], TEACHER[:rows]) for rows in (1, 2)]
    one_point_and_empty = fit(BUFFER, (np.arange(len(BUFFER)) == 0).astype(int))
    all_empty = fit(BUFFER, np.full(len(BUFFER), -1))
    for charts_ in (memory, one_point_and_empty, all_empty, fit(0 * BUFFER, ASSIGNMENTS)):
        for student, teacher in batches:
            chex.assert_tree_all_finite(value_and_gradient(name)(student, teacher, charts_))


def test_too_few_rows_give_zero(memory):
    assert value("geometry", STUDENT[:1], TEACHER[:1], memory) == 0
    assert value("smoothness", STUDENT[:2], TEACHER[:2], memory) == 0


@pytest.mark.parametrize("name", LOSSES)
def test_a_nan_in_a_kept_row_is_not_hidden(name, memory):
    student = STUDENT.copy()
    student[3, 0] = np.nan
    assert np.isnan(value(name, student, TEACHER, memory))


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda m: losses.distillation_loss(STUDENT, TEACHER[:, :3]), "teacher_logits"),
        (lambda m: losses.geometry_loss(STUDENT[0], TEACHER), "features"),
        (lambda m: losses.geometry_loss(STUDENT, TEACHER[:5]), "teacher_features"),
        (lambda m: losses.geometry_loss(STUDENT, TEACHER, where=MASK[:5]), "where"),
        (lambda m: losses.smoothness_loss(STUDENT, TEACHER, num_neighbors=0), "num_neighbors"),
        (lambda m: losses.chart_loss(STUDENT[:, :3], TEACHER[:, :3], m), "features"),
        (lambda m: losses.support_loss(STUDENT[:, :3], m), "features"),
        (lambda m: losses.retention_loss(STUDENT, TEACHER, STUDENT[:5], TEACHER[:5], m), "logits"),
        (lambda m: losses.parameter_drift_loss([STUDENT], [STUDENT[:5]]), "teacher_params"),
        (lambda m: charts.fit_charts(BUFFER, ASSIGNMENTS[:5], num_charts=3), "assignments"),
        (lambda m: charts.fit_charts(BUFFER, 1.0 * ASSIGNMENTS, num_charts=3), "assignments"),
        (lambda m: metrics.linear_cka(STUDENT, TEACHER[:5]), "y"),
    ],
)
def test_a_bad_shape_names_its_argument(call, argument, memory):
    with pytest.raises(AssertionError, match=f"`{argument}`"):
        call(memory)


def test_importing_the_maths_loads_no_training_stack():
    code = (
        "import sys; from spma_jax import charts, gaussians, losses, metrics; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"flax", "orbax", "tensorflow", "tensorflow_datasets", "sklearn", "matplotlib"}
    assert "spma_jax.losses" in loaded
    assert not loaded & heavy


def test_the_support_gradient_survives_scores_that_are_recomputed_with_other_rounding(memory):
    # Without its optimiser, XLA rounds the copies of an expression differently.
    loss = jax.grad(lambda features, memory: losses.support_loss(features, memory))
    rough = jax.jit(loss, compiler_options={"xla_backend_optimization_level": 0})
    assert_close(rough(STUDENT, memory), jax.jit(loss)(STUDENT, memory), 1e-4)
