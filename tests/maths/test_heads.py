"""The heads as functions of sums: on the host, under jit, and across devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spma_jax import heads

_rng = np.random.RandomState(0)
LABELS = _rng.permutation(np.repeat(np.arange(4), [3, 30, 15, 16]))
ROWS = np.float32(_rng.normal(size=(4, 6))[LABELS] + _rng.normal(size=(64, 6)))
WEIGHTS = _rng.randint(0, 4, 64)
LAYER = heads.random_layer(6, width=40)
SOLVERS = {
    "ncm": ("none", heads.solve_ncm),
    "lda": ("shared", heads.solve_lda),
    "ridge": ("shared", heads.solve_ridge),
    "fecam": ("each", heads.solve_fecam),
    "random_ridge": ("shared", lambda sums: heads.solve_random_ridge(sums, LAYER)),
}
FORMS = ("shared", "each", "deviations")


def summed(rows=ROWS, labels=LABELS, scatter="shared", on_host=True, classes=5, **options):
    blank = heads.start(classes, rows.shape[1], scatter=scatter, on_host=on_host)
    return heads.add(blank, rows, labels, **options)


def assert_sums_of(sums, rows, labels, atol=1e-3):
    rows, classes = np.float64(rows), range(len(sums.counts))
    means = np.stack([rows[labels == c].sum(0) / max(np.sum(labels == c), 1) for c in classes])
    within = rows - means[labels]
    np.testing.assert_array_equal(sums.counts, np.bincount(labels, minlength=len(means)))
    np.testing.assert_allclose(sums.means, means, atol=atol)
    np.testing.assert_allclose(sums.shared_scatter(), within.T @ within, atol=atol)
    for label in classes if np.ndim(sums.scatter) == 3 and len(sums.scatter) > 1 else ():
        own = within[labels == label]
        np.testing.assert_allclose(sums.scatter[label], own.T @ own, atol=atol)


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("scatter", FORMS)
def test_adding_merging_and_regrouping_give_the_sums_of_all_rows(scatter, on_host):
    run = (lambda f, **_: f) if on_host else jax.jit
    a, b = (summed(ROWS[part], LABELS[part], scatter, on_host) for part in np.s_[:32, 32:])
    assert isinstance(a.offsets, np.ndarray) == on_host
    assert_sums_of(run(heads.add)(a, ROWS[32:], LABELS[32:]), ROWS, LABELS)
    assert_sums_of(both := run(heads.merge)(b, a), ROWS, LABELS)
    new = np.array([2, 0, 2, 1, -1])
    assert_sums_of(run(heads.regroup, static_argnums=2)(both, new, 3), ROWS, new[LABELS])


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("scatter", FORMS[:2])
def test_removing_undoes_adding_even_of_a_whole_class(scatter, on_host):
    is_gone = (LABELS == 0) | (np.arange(64) % 3 == 0)
    remove = heads.remove if on_host else jax.jit(heads.remove)
    left = remove(summed(scatter=scatter, on_host=on_host), ROWS, LABELS, where=is_gone)
    assert_sums_of(left, ROWS[~is_gone], LABELS[~is_gone])


@pytest.mark.parametrize("on_host", [True, False])
def test_a_weight_is_so_many_copies_and_masked_rows_may_be_nan(on_host):
    where = np.arange(64) < 50
    rows, labels = np.where(where[:, None], ROWS, np.nan), np.where(where, LABELS, 99)
    found = summed(rows, labels, on_host=on_host, weights=WEIGHTS, where=where)
    assert_sums_of(found, *(np.repeat(a[:50], WEIGHTS[:50], 0) for a in (ROWS, LABELS)))


@pytest.mark.parametrize("name", SOLVERS)
def test_a_compiled_head_scores_as_the_hosts_does(name):
    scatter, solve = SOLVERS[name]

    def scored(rows, labels, on_host):
        rows = heads.widen(rows, LAYER) if name == "random_ridge" else rows
        return heads.scores(solve(summed(rows, labels, scatter, on_host)), rows)

    expected = scored(ROWS, LABELS, True)
    assert np.isneginf(expected[:, 4]).all() and (expected.argmax(1) == LABELS).mean() > 0.6
    found = jax.jit(scored, static_argnums=2)(ROWS, LABELS, False)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("how", ["pmap", "shard_map", "mesh"])
def test_two_devices_give_the_sums_and_scores_of_one(how):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    blank, mesh = heads.start(5, 6), jax.make_mesh((2,), ("batch",), devices=jax.devices()[:2])
    add = functools.partial(heads.add, blank, axis_name="batch")
    rows, labels = jax.device_put((ROWS, LABELS), jax.NamedSharding(mesh, jax.P("batch")))
    if how == "pmap":
        both = jax.pmap(add, "batch")(ROWS.reshape(2, 32, 6), LABELS.reshape(2, 32))
        sums, rows = jax.tree.map(lambda array: np.asarray(array)[1], both), ROWS
    elif how == "shard_map":
        sums = jax.jit(jax.shard_map(add, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P()))(
            rows, labels
        )
    else:
        sums = jax.jit(heads.add)(blank, rows, labels)
    assert_sums_of(jax.device_get(sums), ROWS, LABELS)
    found = jax.jit(lambda sums, rows: heads.scores(heads.solve_lda(sums), rows))(sums, rows)
    np.testing.assert_allclose(found, heads.scores(heads.solve_lda(summed()), ROWS), atol=1e-3)


def test_float32_sums_stay_accurate_over_a_million_rows_far_from_the_origin():
    rng = np.random.RandomState(0)
    labels, drift = rng.randint(3, size=10**6), np.linspace(0, 1, 10**6)[:, None]
    rows = np.float32(1e4 + labels[:, None] + drift + rng.normal(size=(10**6, 2)))
    batches = rows.reshape(2000, 500, 2), labels.reshape(2000, 500)
    sums, _ = jax.lax.scan(
        lambda s, batch: (heads.add(s, *batch), None), heads.start(3, 2), batches
    )
    means = np.stack([np.float64(rows[labels == c]).mean(0) for c in range(3)])
    np.testing.assert_allclose(np.float64(sums.origin) + sums.offsets - 1e4, means - 1e4, atol=1e-3)
    np.testing.assert_allclose(sums.scatter / 1e6, np.cov((rows - means[labels]).T), atol=1e-4)
    np.testing.assert_allclose(
        np.float64(sums.offsets[1] - sums.offsets[0]), means[1] - means[0], atol=2e-5
    )


def test_few_rows_give_the_same_ridge_in_its_dual_form():
    rows = heads.widen(ROWS[:20], LAYER)
    primal, dual = (heads.solve_ridge(summed(rows, LABELS[:20], form)) for form in FORMS[::2])
    np.testing.assert_allclose(dual.weights, primal.weights, atol=1e-5)


def test_the_penalty_rises_for_noise_and_stays_low_without():
    rng, labels = np.random.RandomState(0), np.arange(200) % 4
    means, noise = rng.normal(size=(4, 150)), rng.normal(size=(200, 150))
    for rows, share in (
        (0.1 * means[labels] + noise, 1.2),
        (means[labels] + noise[:, :1] * means[0], 0.15),
    ):
        sums = summed(rows, labels, classes=4)
        spread = (sums.scatter.trace() + np.square(sums.means).sum()) / 200
        expected = heads.solve_ridge(sums, penalty=share * spread)
        np.testing.assert_allclose(heads.solve_ridge(sums).weights, expected.weights, atol=1e-9)


def test_up_to_five_examples_a_class_the_default_head_decides_as_lda_does():
    rng, labels = np.random.RandomState(0), np.arange(50) % 10
    rows, queries = (
        x / np.linalg.norm(x, axis=1, keepdims=True) for x in rng.normal(size=(2, 50, 40))
    )
    layer = heads.random_layer(40, width=200)
    head = heads.solve_random_ridge(summed(heads.widen(rows, layer), labels, classes=10), layer)
    expected = heads.scores(heads.solve_lda(summed(rows, labels, classes=10)), queries)
    found = heads.scores(head, heads.widen(7 * queries, layer))
    np.testing.assert_array_equal(jnp.argsort(found), jnp.argsort(expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: summed(classes=3), "room for 3 classes"),
        (lambda: summed(weights=-WEIGHTS), "not negative"),
        (lambda: summed(scatter="full"), "must be one of"),
        (lambda: heads.solve_lda(summed(scatter="none")), "needs a scatter"),
        (lambda: heads.solve_fecam(summed()), 'scatter="each"'),
        (lambda: heads.remove(summed(scatter="deviations"), ROWS, LABELS), "nothing can be"),
        (lambda: heads.widen(ROWS[:, :3], LAYER), "rows of 3 features"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
