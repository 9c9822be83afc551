"""The paths that large inputs take, on small ones, against the same formulas."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import KMeans

from spma_jax import charts, gaussians, losses
from spma_jax._maths import blocks, chart_fitting, kmeans
from spma_jax._maths.distances import pairwise_distances
from tests.maths import dense
from tests.maths.cases import assert_close

_rng = np.random.RandomState(0)
SPREAD, NOISE = _rng.normal(size=(2, 192, 64))
_TIGHT = np.tile(SPREAD[:4], (48, 1)) + 1e-2 * NOISE
BATCHES = {
    "spread": SPREAD,
    "far from the origin": SPREAD + 4096,
    "duplicates": np.tile(SPREAD[:96], (2, 1)),
    "near duplicates": np.tile(SPREAD[:96], (2, 1)) + 1e-5 * NOISE,
    "near duplicates in tight clusters": np.tile(_TIGHT[:96], (2, 1)) + 1e-6 * NOISE,
    "one outlier": np.vstack([SPREAD[1:], 1e6 * SPREAD[0]]),
    "every scale": np.geomspace(1e-5, 1, 192)[:, None] * SPREAD[0],
}
WEIGHTS, MASK = _rng.normal(size=(192, 192)), np.arange(192) % 7 > 0
assert SPREAD.size * len(SPREAD) > blocks.BLOCK_VALUES


@jax.jit
def distances_and_gradient(rows):
    found, pull_back = jax.vjp(lambda rows: pairwise_distances(rows, MASK), rows)
    return found, pull_back(WEIGHTS.astype(np.float32))[0]


@pytest.mark.parametrize("name", BATCHES)
def test_each_distance_and_the_gradient_keep_their_accuracy(name):
    rows = BATCHES[name].astype(np.float32)
    found, gradient = distances_and_gradient(rows)
    exact = squareform(pdist(rows := rows.astype(np.float64))) * MASK * MASK[:, None]
    np.testing.assert_allclose(found, exact, rtol=1e-4)
    pulls = (WEIGHTS + WEIGHTS.T) / np.where(exact == 0, np.inf, exact)
    assert_close(gradient, np.einsum("ij,ijd->id", pulls, rows[:, None] - rows), 1e-4)


def test_equal_distances_between_quantised_rows_stay_equal():
    rows = np.float32(SPREAD > 0)
    found, exact = distances_and_gradient(rows)[0], squareform(pdist(rows)) * MASK * MASK[:, None]
    assert len(np.unique(found)) == len(np.unique(exact))


def test_large_examples_of_tokens_have_a_forward_derivative_too():
    z, teacher = np.stack([SPREAD, _TIGHT]), np.stack([NOISE, SPREAD])

    def exact(step):
        return np.mean(list(map(dense.geometry, z + step * teacher, teacher)))

    def loss(z):
        return losses.geometry_loss(z, teacher, pairs="within")

    value, slope = jax.jit(lambda z: jax.jvp(loss, (z,), (jnp.asarray(teacher),)))(z)
    assert_close(value, exact(0))
    assert_close(slope, (exact(1e-7) - exact(-1e-7)) / 2e-7, 1e-3)


@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.slow
def test_large_batches_on_a_mesh(by_hand):
    def loss(z, teacher, memory):
        return losses.retention_loss(z, teacher, z, teacher, memory, axis_name=axis_name)

    z, teacher = np.float32([np.tile(_TIGHT, (2, 1)), np.vstack([SPREAD, NOISE])])
    memory = jax.device_get(charts.build_chart_memory(teacher, num_charts=96, rank=1))
    axis_name = None
    expected = jax.jit(jax.value_and_grad(loss))(z, teacher, memory)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        rows, axis_name = jax.P("data"), "data" if by_hand else None
        mapped = jax.shard_map(loss, in_specs=(rows, rows, jax.P()), out_specs=jax.P())
        gradient = jax.value_and_grad(mapped if by_hand else lambda *a: loss(*a))
        found = jax.jit(gradient)(*jax.device_put((z, teacher), rows), memory)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), *jax.device_get((found, expected)))


@pytest.mark.parametrize(("count", "values_each"), [(5, 1), (7, 2**21 // 3), (3, 2**22)])
def test_blocks_cover_every_index_once(count, values_each):
    assert blocks.map_in_blocks(jnp.square, count, values_each).tolist() == [
        index**2 for index in range(count)
    ]


# Of very unequal sizes, so that a group takes several blocks, one or none.
GROUPS = _rng.permutation(np.repeat([0, 1, 3], [2000, 480, 20]))
# One direction is so wide that a covariance matrix in float32 would lose the others.
ROWS = np.float32(_rng.normal(size=(2500, 6)) * [3000, 2, 1, 0.5, 0.2, 0.1] + 100 * GROUPS[:, None])
ROWS = np.float32(ROWS @ np.linalg.qr(_rng.normal(size=(6, 6)))[0])


def assert_same_charts(memory, groups):
    atlas, used = dense.Atlas(ROWS.astype(np.float64), groups, 2), np.unique(groups)
    assert memory.counts[used].tolist() == np.bincount(groups)[used].tolist()
    expected = [[c.noise, *c.tangents, *c.normals] for c in atlas.charts]
    found = np.column_stack([memory.noise_variances, *memory[6:8]])[used]
    np.testing.assert_allclose(found, expected, rtol=5e-3)
    np.testing.assert_allclose(memory.score_quantiles, [atlas.median, atlas.limit], rtol=1e-3)


def test_charts_of_many_rows():
    memory = charts.fit_charts(ROWS, GROUPS, num_charts=4, rank=2)
    assert_same_charts(memory, GROUPS)
    assert memory.counts[2] == 0


def test_gaussians_of_many_rows_and_their_gradient():
    def fit(rows):
        classes = gaussians.fit_gaussians(rows, GROUPS, num_classes=4)
        return jnp.trace(classes.covariances[0]), classes

    gradient, classes = jax.jit(jax.grad(fit, has_aux=True))(ROWS)
    for label in (0, 1, 3):
        assert_close(classes.covariances[label], np.cov(ROWS[label == GROUPS].T))
    assert_close(gradient, (GROUPS == 0)[:, None] * 2 * (ROWS - classes.means[0]) / 1999)


def test_batches_give_the_memory_of_their_rows():
    expected = charts.build_chart_memory(ROWS, num_charts=3, rank=2)
    for batches in (iter(np.array_split(ROWS, 7)), np.array_split(ROWS.reshape(50, 50, 6), 3)):
        found = charts.build_chart_memory(batches, num_charts=3, rank=2)
        chex.assert_trees_all_equal(found, expected)


def test_batches_past_the_sample_are_all_fitted(monkeypatch):
    monkeypatch.setattr(chart_fitting, "_CLUSTERED_VALUES", 6 * 500)
    monkeypatch.setattr(chart_fitting, "_CHUNK_VALUES", 1)
    assigned, nearest = [], kmeans.nearest
    monkeypatch.setattr(kmeans, "nearest", lambda *a: assigned.append(nearest(*a)) or assigned[-1])
    memory = charts.build_chart_memory(iter(np.array_split(ROWS, 7)), num_charts=3, rank=2)
    assert len(assigned) == 2
    assert_same_charts(memory, np.concatenate(assigned))


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "at least one row"),
        ([ROWS, ROWS[:, :2]], {}, "6 and 2 columns"),
        ([ROWS, np.nan * ROWS], {}, "finite"),
        ([ROWS], {"where": GROUPS > 0}, "`where`"),
    ],
)
def test_bad_batches_are_refused(batches, options, message):
    with pytest.raises(ValueError, match=message):
        charts.build_chart_memory(iter(batches), **options)


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("rows", [ROWS, SPREAD, _TIGHT + 4096, np.tile(SPREAD[:3], (9, 1))])
def test_the_faster_k_means_finds_scikit_learns_clusters(rows, monkeypatch):
    monkeypatch.setattr(kmeans, "_FEW_VALUES", 0)
    for seed in range(3):
        expected = KMeans(4, n_init=10, tol=0, random_state=seed).fit_predict(np.float64(rows))
        np.testing.assert_array_equal(kmeans.cluster(rows, 4, seed), expected)
