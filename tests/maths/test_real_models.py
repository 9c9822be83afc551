"""What real models need: tokens, growing heads, storage, and mistakes that are named."""

import dataclasses
import functools
import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

from spma_jax import charts, gaussians, losses, metrics, transport
from tests.maths import dense, functions
from tests.maths.cases import assert_close
from tests.maths.functions import LABELS, MASK, STUDENT, TEACHER, Batch, as_tokens, call

fitted = functools.cache(functions.fitted)
TOKENS = as_tokens(Batch())


@pytest.mark.parametrize("name", functions.REDUCTIONS | functions.BY_ROW | functions.ON_THE_HOST)
@pytest.mark.slow
def test_leading_axes_are_the_same_rows(name):
    def both(batch, given):
        return call(name, as_tokens(batch), given), call(name, batch, given)

    tokens, rows = (both if name in functions.ON_THE_HOST else jax.jit(both))(Batch(), fitted())
    expected = as_tokens(rows) if name in functions.BY_ROW else rows
    chex.assert_trees_all_equal_shapes(tokens, expected)
    chex.assert_trees_all_close(tokens, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "examples"), [("geometry", [1, 2, 3]), ("smoothness", [1, 2, 3])])
def test_pairs_within_examples_average_those_with_enough_rows(name, examples):
    z, teacher, _, mask = TOKENS
    each = [getattr(dense, name)(z[i, mask[i]], teacher[i, mask[i]]) for i in examples]
    assert_close(
        jax.jit(functools.partial(call, f"{name}_loss within"))(TOKENS, None), np.mean(each)
    )


def test_cosines_within_examples():
    z, teacher, _, mask = TOKENS
    each = jax.jit(jax.vmap(losses.cosine_gram_loss))(z, teacher, where=mask)
    assert_close(call("cosine_gram_loss within", TOKENS, None), each.mean())


def test_retention_returns_its_terms_at_the_given_temperatures():
    @jax.jit
    def both(z, t, memory):
        logits, shared = jnp.concatenate([z, z], axis=-1), dict(where=TOKENS.mask)
        found = losses.retention_loss(
            *(z, t, logits, t, memory),
            **dict(distillation_temperature=3.0, smoothness_temperature=0.5, chart_temperature=4.0),
            **dict(num_neighbors=1, new_classes=4, pairs="within", return_terms=True, **shared),
        )
        return found, {
            "distillation": losses.distillation_loss(z, t, temperature=3.0, **shared),
            "geometry": losses.geometry_loss(z, t, pairs="within", **shared),
            "smoothness": losses.smoothness_loss(
                z, t, num_neighbors=1, temperature=0.5, pairs="within", **shared
            ),
            "chart": losses.chart_loss(z, t, memory, temperature=4.0, **shared),
        }

    (total, terms), expected = both(TOKENS.z, TOKENS.teacher, fitted().memory)
    chex.assert_trees_all_close(terms, expected, rtol=1e-5)
    weights = dict(distillation=0.9, geometry=0.1, smoothness=0.05, chart=0.0875)
    assert_close(total, sum(weights[name] * term for name, term in expected.items()))


def test_retention_needs_no_logits_and_takes_one_row_of_them_for_each_example():
    retention, (z, teacher, *_) = jax.jit(losses.retention_loss), TOKENS
    without = 0.1 * dense.geometry(STUDENT[4:], TEACHER[4:])
    without += 0.05 * dense.smoothness(STUDENT[4:], TEACHER[4:])
    mask = np.arange(16).reshape(4, 4) >= 4
    assert_close(retention(z, teacher, None, None, None, where=mask), without)
    pooled = retention(z, teacher, z[:, 0], teacher[:, 0], None, where=mask)
    assert_close(pooled, without + 0.9 * dense.distillation(z[1:, 0], teacher[1:, 0]))


def test_added_weights_get_no_pull_and_lost_ones_are_an_error():
    params, teacher = {"a": {"w": STUDENT, "lora": STUDENT}}, {"a": {"w": TEACHER}}
    drift = functools.partial(losses.parameter_drift_loss, ignore_added=True)
    value, gradient = jax.value_and_grad(drift)(params, teacher)
    assert_close(value, np.mean((STUDENT - TEACHER) ** 2))
    assert not gradient["a"]["lora"].any()
    with pytest.raises(AssertionError, match=r"lacks .*lora"):
        drift(teacher, params)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: losses.parameter_drift_loss([STUDENT] * 2, [TEACHER]), "structure"),
        (lambda: losses.distillation_loss(STUDENT, TEACHER[:, :3]), "`teacher_logits`"),
        (
            lambda: losses.distillation_loss(STUDENT, TEACHER[:, :2], new_classes=1),
            "`teacher_logits`",
        ),
        (lambda: losses.distillation_loss(STUDENT, TEACHER, new_classes=-1), "`new_classes`"),
        (lambda: losses.retention_loss(STUDENT, TEACHER, STUDENT, None, None), "both `logits`"),
        (lambda: losses.geometry_loss(TOKENS.z, TOKENS.teacher, where=MASK), "`where`"),
        (lambda: losses.geometry_loss(TOKENS.z, TEACHER), "`teacher_features`"),
        (lambda: losses.geometry_loss(STUDENT, TEACHER, pairs="each"), "`pairs`"),
        (lambda: losses.geometry_loss(STUDENT, TEACHER, where=0.5 * MASK), "no weights"),
        (lambda: jax.jit(lambda z: metrics.linear_cka(z, z, where=2.0 * MASK))(STUDENT), "weights"),
        (lambda: gaussians.fit_gaussians(STUDENT, LABELS + 1, num_classes=2), "`labels` holds 2"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((AssertionError, ValueError), match=message):
        mistake()


def test_masks_of_numbers_and_masked_labels_are_no_mistake():
    expected = losses.manifold_anchoring_loss(STUDENT, TEACHER, where=MASK)
    for mask in (MASK.astype(int), MASK.astype(float)):
        assert losses.manifold_anchoring_loss(STUDENT, TEACHER, where=mask) == expected
    masked = gaussians.fit_gaussians(STUDENT, np.where(MASK, LABELS, 7), num_classes=2, where=MASK)
    with pytest.warns(UserWarning, match="label -1"):
        unlabelled = gaussians.fit_gaussians(STUDENT, np.where(MASK, LABELS, -1), num_classes=2)
    chex.assert_trees_all_equal(masked, unlabelled)
    assert masked.counts.sum() == MASK.sum()


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.params["precision"]
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from products(inner)


def test_every_product_of_every_gradient_has_the_highest_precision():
    def everything(z):
        batch = Batch(z)
        return functions.total([call(name, batch, fitted()) for name in functions.TRACEABLE])

    precisions = list(products(jax.make_jaxpr(jax.grad(everything))(STUDENT)))
    assert len(precisions) > 50
    assert set(precisions) == {(jax.lax.Precision.HIGHEST,) * 2}


@functools.cache
def stored():
    forms = ("shared", "diagonal", "low_rank")
    compact = [gaussians.fit_gaussians(TEACHER, LABELS, num_classes=2, covariance=f) for f in forms]
    kinds = [*fitted(), *compact, gaussians.factor_gaussians(compact[2])]
    return jax.device_get({str(index): kind for index, kind in enumerate(kinds)})


def through_flax(tree, folder):
    return serialization.from_bytes(jax.tree.map(np.zeros_like, tree), serialization.to_bytes(tree))


def through_export(tree, folder):
    exported = jax.export.export(jax.jit(lambda tree: tree))(tree)
    return jax.export.deserialize(exported.serialize()).call(tree)


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", jax.tree.map(np.zeros_like, tree))


def through_nnx(tree, folder):
    class Holder(nnx.Module):
        def __init__(self):
            self.held = nnx.Variable(tree)

    return nnx.jit(lambda module: module.held.get_value())(nnx.merge(*nnx.split(Holder())))


@pytest.mark.parametrize("trip", [through_flax, through_export, through_orbax, through_nnx])
def test_the_pytrees_come_back_whole(trip, tmp_path):
    restored = trip(stored(), tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(stored())
    chex.assert_trees_all_equal(jax.device_get(restored), stored())


@pytest.mark.parametrize("name", [*functions.BY_ROW, "chart_loss"])
def test_exports_for_any_batch_size(name):
    size = jax.export.symbolic_shape("n")
    shapes = Batch(*(jax.ShapeDtypeStruct(size + a.shape[1:], a.dtype) for a in Batch()))
    given = fitted()
    exported = jax.export.export(jax.jit(lambda batch: call(name, batch, given)))(shapes)
    assert_close(exported.call(Batch()), call(name, Batch(), given))


def test_rows_of_no_chart_are_ignored():
    memory = charts.fit_charts(STUDENT, np.arange(16) % 4 - 1, num_charts=2)
    assert memory.counts.tolist() == [4, 4]


def test_covariances_may_be_a_list():
    classes = fitted().classes
    listed = classes._replace(covariances=list(classes.covariances))
    for use in (
        functools.partial(gaussians.class_distances, STUDENT),
        functools.partial(gaussians.push_gaussians, jax.random.key(0), adapter_fn=jnp.tanh),
    ):
        chex.assert_trees_all_equal(use(listed), use(classes))


def test_a_chart_memory_is_a_dataclass_too():
    memory = dataclasses.replace(fitted().memory, counts=np.array([0, 1]))
    assert isinstance(memory, charts.ChartMemory)
    assert list(dataclasses.asdict(memory)) == list(memory._fields)
    assert np.isposinf(charts.chart_scores(STUDENT, memory)[:, 0]).all()


@pytest.mark.parametrize("module", [losses, charts, metrics, transport, gaussians])
def test_each_docstring_has_every_part_and_every_argument(module):
    for function in filter(inspect.isfunction, (getattr(module, n) for n in module.__all__)):
        text = inspect.getdoc(function)
        assert {"Args", "Returns", "Examples", "References"} <= set(re.findall(r"\n(\w+):\n", text))
        arguments = re.findall(r"\n  (\w+): ", text.partition("\nReturns:")[0])
        assert arguments == list(inspect.signature(function).parameters)
