"""Small classes are reachable, and probabilities and rejection stay true through updates."""

import numpy as np
import pytest

import spma_jax
from tests import rows, tiny

pytestmark = pytest.mark.usefixtures("one_device")

WIDE = {"spread": 0.6, "dim": 64}


def test_a_class_of_five_is_chosen_and_kept_beside_classes_of_hundreds(tmp_path):
    models = rows.trained(tmp_path, *rows.drawn([125] * 7, **WIDE), rows.HEADS)
    small, old = rows.drawn([0] * 7 + [200], 2, **WIDE), rows.drawn([50] * 7, 3, **WIDE)
    for method, model in models.items():
        updated = model.update(*rows.drawn([0] * 7 + [5], 1, **WIDE))
        assert updated.evaluate(*small)["accuracy"] > 0.65, method
        assert updated.is_known(small[0]).mean() > 0.7, method
        assert updated.evaluate(*old)["accuracy"] > model.evaluate(*old)["accuracy"] - 0.02, method


def test_ten_classes_of_one_example_take_no_more_than_full_ones_would(tmp_path):
    shape = {"spread": 0.4, "dim": 64}
    (model,) = rows.trained(tmp_path, *rows.drawn([100] * 8, **shape)).values()
    small, full = (model.update(*rows.drawn([0] * 8 + [n] * 10, 1, **shape)) for n in (1, 100))
    old = rows.drawn([100] * 8, 2, **shape)
    assert small.evaluate(*old)["accuracy"] >= full.evaluate(*old)["accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ridge", "lda"])
def test_a_head_stays_calibrated_through_thirty_updates(method, tmp_path):
    model = rows.trained(tmp_path, *rows.drawn([20] * 4, **WIDE), (method,))[method]
    for number in range(30):
        model = model.update(*rows.drawn([0] * (4 + number) + [20], 1 + number, **WIDE))
    x, y = rows.drawn([40] * 34, 100, **WIDE)
    assert model.evaluate(x, y)["calibration_error"] < 0.05
    assert model.is_known(x).mean() > 0.9


@pytest.mark.slow
def test_a_network_that_has_trained_on_must_be_calibrated_anew(tmp_path):
    spma_jax.run(tiny.digits({"data.source": tiny.rows_file(tmp_path / "a.npz")}), tmp_path / "run")
    model, more = spma_jax.export(tmp_path / "run"), tiny.rows_file(tmp_path / "b.npz", [6, 7])
    x = np.load(more)["x_test"]
    assert model.update(more, config={"epochs": 0}).probabilities(x).shape == (40, 8)
    updated = model.update(more)
    for refuses in (updated.probabilities, updated.is_known):
        with pytest.raises(ValueError, match="has been trained further since"):
            refuses(x)
    calibrated = updated.calibrate(tiny.rows_file(tmp_path / "c.npz", range(8)))
    assert calibrated.is_known(x).mean() > 0.7
