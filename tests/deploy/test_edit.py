"""Removing, renaming and calibrating keep a closed-form head true."""

import numpy as np
import pytest

import spma_jax
from tests import rows as heads


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of twenty classes that overlap much."""
    x, y = heads.drawn([40] * 20, spread=0.5, dim=16)
    return heads.trained(tmp_path_factory.mktemp("heads"), x, y, ("ncm", "lda", "ridge"))


def unseen(sizes, seed=1):
    return heads.drawn(sizes, seed, spread=0.5, dim=16)


@pytest.mark.parametrize("method", ["ncm", "lda", "ridge"])
def test_a_head_stays_calibrated_when_most_classes_go(models, method):
    model, (x, y) = models[method].edit(remove=list(map(str, range(3, 20)))), unseen([300] * 3)
    assert model.evaluate(x, y)["calibration_error"] < 0.09
    assert model.is_known(x).mean() > 0.92


def test_a_remnant_does_not_replace_a_calibration(models):
    model, (x, _) = models["lda"], unseen([30] * 20)
    for sizes in ([1], [25]):
        after = model.calibrate(*unseen(sizes, seed=2))
        assert after.inspect()["calibration_examples"] == 800 + sum(sizes)
        np.testing.assert_allclose(after.probabilities(x), model.probabilities(x), atol=0.02)
    assert model.calibrate(*unseen([2] * 20, seed=2)).inspect()["calibration_examples"] == 40


def test_a_few_classes_cannot_calibrate_a_model(tmp_path):
    config = heads.config(heads.saved(tmp_path / "rows.npz", *heads.drawn([5] * 6)))
    config.calibrate = False
    spma_jax.run(config, tmp_path / "run")
    with pytest.raises(ValueError, match="only 2 of the model's 6 classes"):
        spma_jax.export(tmp_path / "run").calibrate(*heads.drawn([20] * 2, seed=1))


def test_a_new_name_is_read_as_any_label(models):
    model = models["ncm"].edit(rename={"0": " cat "})
    assert model.class_names[0] == "cat"
    for name, message in (("Cat", "beside the class"), ("cat ", "a name of its own")):
        with pytest.raises(ValueError, match=message):
            model.edit(rename={"1": name})


def test_a_link_to_a_model_finds_its_private_file(models, tmp_path):
    models["lda"].save(tmp_path / "v1.model")
    (tmp_path / "latest.model").symlink_to("v1.model")
    assert spma_jax.load_model(tmp_path / "latest.model").inspect()["learned_examples"] == 800
