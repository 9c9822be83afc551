import chex
import jax
import numpy as np
import pytest

from spma_jax import charts
from tests.maths.cases import ASSIGNMENTS, ATLAS, BUFFER, STUDENT, assert_close, fit

SIZES = [60, 30, 10]
BLOBS = 20 * np.repeat(np.eye(3, 5), SIZES, axis=0) + np.random.RandomState(0).normal(size=(100, 5))
BLOB_OF_ROW = np.repeat([0, 1, 2], SIZES)


@pytest.fixture(scope="module")
def blob_memory():
    return charts.build_chart_memory(BLOBS, num_charts=3, rank=2)


def test_scores_match_full_covariance_gaussians():
    assert_close(charts.chart_scores(STUDENT, fit(BUFFER, ASSIGNMENTS)), ATLAS.scores(STUDENT))


def test_a_masked_fit_equals_a_sliced_fit_and_works_under_vmap():
    masks = np.arange(len(BUFFER)) % 4 != np.array([[0], [1]])
    rows = np.where(masks[..., None], BUFFER, np.nan)
    fitted = jax.vmap(lambda rows, mask: fit(rows, ASSIGNMENTS, where=mask))(rows, masks)
    masked = jax.tree.map(lambda field: field[1], fitted)
    sliced = fit(BUFFER[masks[1]], ASSIGNMENTS[masks[1]])
    assert_close(charts.chart_scores(STUDENT, masked), charts.chart_scores(STUDENT, sliced))
    for field in ("counts", "tangent_quantiles", "normal_quantiles", "score_quantiles"):
        assert_close(getattr(masked, field), getattr(sliced, field))


def test_an_empty_chart_has_probability_zero_and_a_lone_point_has_rank_zero():
    memory = fit(BUFFER, (np.arange(len(BUFFER)) == 0).astype(int))
    chex.assert_tree_all_finite(memory)
    assert memory.ranks.tolist() == [3, 0, 0]
    assert memory.noise_variances[1] == pytest.approx(1e-3)
    probabilities = charts.chart_probabilities(BUFFER, memory)
    assert not probabilities[:, 2].any()
    assert probabilities[0].argmax() == 1
    assert_close(probabilities.sum(1), np.ones(len(BUFFER)))


def test_k_means_finds_planted_clusters(blob_memory):
    assert sorted(blob_memory.counts.tolist(), reverse=True) == SIZES
    assert_close(blob_memory.means[blob_memory.counts.argmax()], BLOBS[:60].mean(0))


def test_fewer_distinct_rows_than_charts_leaves_charts_empty():
    memory = charts.build_chart_memory(np.repeat(BLOBS[:2], 2, axis=0))
    chex.assert_tree_all_finite(memory)
    assert sorted(memory.counts.tolist()) == [0] * 6 + [2, 2]


def test_features_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="`features`"):
        charts.build_chart_memory(np.full((4, 2), np.nan))


def test_anchors_are_shared_by_size_and_lie_nearest_the_means(blob_memory):
    rows = charts.select_anchors(BLOBS, blob_memory, budget=23)
    assert np.bincount(BLOB_OF_ROW[rows]).tolist() == [13, 7, 3]
    to_mean = np.linalg.norm(BLOBS[:60] - BLOBS[:60].mean(0), axis=1)
    np.testing.assert_array_equal(rows[:13], np.sort(np.argsort(to_mean)[:13]))


@pytest.mark.parametrize("budget", [0, 2, 3, 50, 99, 100, 500])
def test_anchors_fill_the_budget_without_repeats(blob_memory, budget):
    rows = charts.select_anchors(BLOBS, blob_memory, budget=budget)
    assert len(rows) == len(set(rows)) == min(budget, 100)


def test_anchors_come_only_from_the_masked_rows(blob_memory):
    mask = (np.arange(100) % 2 == 1) & (BLOB_OF_ROW != 1)
    masked = charts.select_anchors(BLOBS, blob_memory, budget=20, where=mask)
    sliced = charts.select_anchors(BLOBS[mask], blob_memory, budget=20)
    assert len(masked) == 20
    np.testing.assert_array_equal(masked, np.flatnonzero(mask)[sliced])


@pytest.mark.parametrize("count", [9, 48, 120])
@pytest.mark.slow
def test_few_anchors_score_a_drift_as_many_do(count):
    rng = np.random.RandomState(0)
    rows = np.float32(rng.normal(size=(8, 128))[np.arange(640) % 8] + rng.normal(size=(640, 128)))
    drifted = rows + np.float32(0.1 * rng.normal(size=rows.shape))

    def term(anchors, **options):
        memory = charts.build_chart_memory(rows[:anchors], num_charts=8, rank=8, **options)
        scores = (charts.chart_scores(x[:anchors], memory) for x in (drifted, rows))
        return np.abs(np.subtract(*scores)).min(1).mean()

    assert term(count) < 5 * term(640)
    if count < 8 * 9:  # The paper's floor then lets each chart fit its rows exactly.
        assert term(count, eps=1e-3) > 100 * term(640)
    assert term(640) == term(640, eps=1e-3)
