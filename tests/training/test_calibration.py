import json

import numpy as np
import pytest
from scipy.special import softmax

from spma_jax.model.learning.calibration import Calibration, as_json, calibration_error, joined

_rng = np.random.RandomState(0)
LOGITS = 2 * _rng.normal(size=(2000, 5))
LABELS = (LOGITS + _rng.gumbel(size=LOGITS.shape)).argmax(1)


def test_it_finds_the_temperature_that_the_labels_were_drawn_with():
    scores = 30 * LOGITS - 500
    found = Calibration.of(scores, scores, LABELS)
    assert found.temperature == pytest.approx(30, rel=0.08)
    correct = scores.argmax(1) == LABELS
    assert calibration_error(found.probabilities(scores).max(1), correct) < 0.03
    assert calibration_error(softmax(scores, 1).max(1), correct) > 0.2
    assert np.mean(scores.max(1) >= found.threshold()) == pytest.approx(0.95, abs=0.002)


def test_a_few_right_answers_give_no_certainty():
    found = Calibration.of(np.eye(2)[[0, 1, 0]], np.ones((3, 2)), [0, 1, 0])
    np.testing.assert_allclose(found.probabilities(np.eye(2))[0], [0.8, 0.2], atol=1e-3)


def test_it_passes_through_json_with_classes_still_to_come_and_stays_bounded():
    scores = np.where(np.arange(5) < 3, LOGITS, -np.inf)
    found = Calibration.of(scores, scores, LABELS)
    assert len(found.labels) == np.sum(LABELS < 3)
    stored = Calibration.from_json(json.loads(json.dumps(as_json(found), allow_nan=False)))
    assert stored.temperature == found.temperature
    assert len(joined(found, None, found, found).labels) == 2000
    assert joined(None) is None


def test_the_calibration_error():
    confidence, correct = np.array([0.95, 0.95, 0.65]), np.array([True, False, True])
    assert calibration_error(confidence, correct) == pytest.approx((0.9 + 0.35) / 3)
