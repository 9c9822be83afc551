"""Each baseline's core estimate, where the answer is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from spma_jax.methods.fetril import with_translations
from tests.incremental.methods.planted import (
    DIM,
    OLD,
    clouds,
    learn,
    method,
    network,
    scores,
    terms,
)

OLD_MEANS = np.array([[3.0, 1, 0], [-3, 0, 1]])
FIRST, SECOND = clouds(OLD_MEANS, 0), clouds([[2.0, 0, 0], [-2, 0, 0]], 2)
MATRIX = np.array([[1, 0.5, 0], [-0.3, 1, 0.2], [0, 0.4, 0.8]])
BEND = np.array([0, 1.0, -2])


def test_ldc_recovers_a_linear_drift_and_its_ridge_holds_it_back():
    tasks = (network(), FIRST), (network(MATRIX), SECOND)
    assert_allclose(
        learn(method("ldc@map_ridge=0"), *tasks).means[OLD], OLD_MEANS @ MATRIX, atol=1e-4
    )
    held = learn(method("ldc@map_ridge=1e9"), *tasks).means[OLD]
    assert_allclose(held, OLD_MEANS, atol=1e-4)


def test_sdc_gives_each_mean_the_drift_of_its_own_region():
    memory = learn(method("sdc"), (network(), FIRST), (network(bend=BEND), SECOND))
    assert_allclose(memory.means[OLD], OLD_MEANS + np.array([BEND, 0 * BEND]), atol=1e-4)
    assert scores(method("sdc"), memory, 7 * memory.means).argmax(1).tolist() == [0, 1, 2, 3]


def test_adc_finds_the_drift_of_a_region_where_no_new_image_lies():
    first = clouds([[1.0, 0, 0], [-6, 0, 0]], 0)
    # Only the spread of the other inputs lets the attack leave the first one's range.
    second = clouds([[-2.0, 2, 0], [-3, -2, 0]], 2, spread=0.1)
    tasks = (network(), first), (network(bend=BEND), second)
    assert_allclose(learn(method("sdc"), *tasks).means[0], [1, 0, 0], atol=1e-4)
    means = learn(method("adc@attack_size=11"), *tasks).means
    assert_allclose(means[OLD], [[1, 1, -2], [-6, 0, 0]], atol=1e-4)


def test_dpcr_rebuilds_the_ridge_classifier_of_all_the_images():
    memory = learn(method("dpcr@map_ridge=0"), (network(), FIRST), (network(MATRIX), SECOND))
    rows, labels = (np.concatenate(parts) for parts in zip(FIRST, SECOND, strict=True))
    features = rows @ MATRIX
    weights = np.linalg.solve(
        features.T @ features + 200 * np.eye(DIM), features.T @ np.eye(4)[labels]
    )
    expected = features @ (weights / np.linalg.norm(weights, axis=0))
    assert_allclose(scores(method("dpcr"), memory, features), expected, atol=1e-3)


def test_dpcr_keeps_a_class_in_the_directions_that_it_spanned():
    flat = FIRST[0] * np.float32([1, 1, 0]), FIRST[1]
    means = learn(
        method("dpcr@map_ridge=0@rank_tolerance=1e-6"), (network(), flat), (network(MATRIX), SECOND)
    ).means
    assert_allclose(means[OLD], (OLD_MEANS * [1, 1, 0]) @ MATRIX * [1, 1, 0], atol=1e-4)


def test_ewc_estimates_the_fisher_information_of_a_linear_model():
    now, (rows, labels) = network(), clouds([[0.5, 0, 0], [0, 0.5, 0]], 0, count=4000)
    fisher = learn(method("ewc@fisher_cap=99"), (now, (rows, labels))).fisher["backbone"]
    kernel = now.params["head"]["kernel"][:, OLD]
    variances = softmax(rows @ kernel, 1).prod(1)[:, None] * np.square(kernel[:, 0] - kernel[:, 1])
    assert_allclose(fisher["offset"], variances.mean(0), rtol=0.25)
    assert_allclose(fisher["matrix"], np.square(rows).T @ variances / len(rows), rtol=0.25)


def test_ewc_caps_blends_and_charges_by_the_fisher_information():
    ewc, now = method("ewc@fisher_cap=1e-6@penalty=4"), network(kernel=np.eye(3, 4) / 9 + 0.1 * OLD)
    blind = network(kernel=np.zeros((3, 4)))
    memory = learn(ewc, (now, FIRST), (blind, SECOND))
    assert_allclose(memory.fisher["backbone"]["offset"], [0.5e-6, 0.5e-6, 0], atol=1e-12)
    found = terms(ewc, memory, network(offset=(3, 0, 5)), network(), *SECOND)
    assert found["penalty"] == pytest.approx(4 / 2 * 0.5e-6 * 9)


def test_lwf_distils_the_old_classes_alone():
    now, old, (rows, labels) = network(MATRIX), network(), SECOND
    found = terms(method("lwf"), {}, now, old, rows, labels)
    logits, targets = (n.logits(n.features(rows)) for n in (now, old))
    expected = -(softmax(targets[:, OLD] / 2, 1) * log_softmax(logits[:, OLD] / 2, 1)).sum(1).mean()
    assert found["distillation"] == pytest.approx(10 * expected, rel=1e-4)
    own = log_softmax(logits[:, ~OLD], 1)[np.arange(len(rows)), labels - 2]
    assert found["cross_entropy"] == pytest.approx(-own.mean(), rel=1e-4)


def test_pass_takes_its_radius_from_the_first_task_and_replays_the_old_means():
    memory = learn(method("pass"), (network(), FIRST), (network(5 * np.eye(DIM)), SECOND))
    assert memory.radius == pytest.approx(0.3, rel=0.05)
    assert_allclose(memory.means[OLD], OLD_MEANS, atol=1e-5)
    # This head is sure of both old means, and indifferent to everything else.
    kernel = 9 * np.array([[1, -1, 0, 0], [0] * 4, [0] * 4])
    now, old = network(offset=(0, 3, 4), kernel=kernel), network()
    found = terms(method("pass"), memory, now, old, *SECOND)
    assert found["distillation"] == pytest.approx(10 * 5 * np.sqrt(400), rel=1e-4)
    assert found["prototypes"] < 1e-3
    unsure = terms(method("pass"), memory, network(kernel=0 * kernel), old, *SECOND)
    assert unsure["prototypes"] == pytest.approx(10 * np.log(4), rel=1e-4)


def test_efc_charges_the_drift_that_changes_old_predictions():
    kernel = np.array([[0.1, -0.1, 5, 5], [0] * 4, [0] * 4])
    old = network(kernel=kernel)
    memory = learn(method("efc"), (old, FIRST))
    importance = np.mean(softmax(FIRST[0] @ kernel[:, OLD], 1).prod(1)) * 0.2**2
    assert_allclose(memory.importance, np.diag([importance, 0, 0]), atol=1e-7)
    factor = memory.factors[0]
    assert_allclose(factor @ factor.T, np.cov(FIRST[0][:200].T), atol=1e-4)
    for offset, cost in (((2, 0, 0), 10 * importance + 0.1), ((0, 2, 0), 0.1)):
        found = terms(method("efc"), memory, network(offset=offset), old, *SECOND)
        assert found["penalty"] == pytest.approx(4 * cost, rel=1e-4)
    moved = learn(method("efc"), (old, FIRST), (network(bend=BEND), SECOND)).means
    assert_allclose(moved[OLD], OLD_MEANS + np.array([BEND, 0 * BEND]), atol=0.01)


def test_fetril_moves_the_nearest_new_class_onto_each_old_mean():
    memory = learn(method("fetril"), (network(), FIRST), (network(), SECOND))
    rows, labels = with_translations(*SECOND, memory.means, OLD)
    assert_allclose(rows[labels == 0], SECOND[0][:200] + np.array([1, 1, 0]), atol=1e-5)
    assert_allclose(rows[labels == 1], SECOND[0][200:] + np.array([-1, 0, 1]), atol=1e-5)
    assert scores(method("fetril"), memory, memory.means).argmax(1).tolist() == [0, 1, 2, 3]


def test_fecam_is_the_mahalanobis_distance_after_two_shrinkages():
    rows, labels = clouds([[3.0, 2, 1], [1, 4, 2]], 0, spread=0.2)
    rows = rows @ np.float32(abs(MATRIX))
    memory, own = learn(method("fecam"), (network(), (rows, labels))), rows[labels == 0]
    spread, diagonal = np.cov(np.sqrt(own).T), np.eye(DIM, dtype=bool)
    for _ in range(2):
        spread = spread + np.where(diagonal, spread[diagonal].mean(), spread[~diagonal].mean())
    correlation = spread / np.sqrt(np.outer(spread.diagonal(), spread.diagonal()))
    unit = lambda x: np.sqrt(x / x.sum(-1, keepdims=True))  # noqa: E731
    offsets = unit(rows) - unit(own.mean(0))
    expected = np.sum(offsets @ np.linalg.inv(correlation) * offsets, 1)
    assert_allclose(-scores(method("fecam"), memory, rows)[:, 0], expected, rtol=1e-3, atol=1e-6)
