"""Feature rows on an awkward scale."""

import json

import numpy as np
import pytest

import spma_jax
from spma_jax.data.row_scale import with_row_scale
from spma_jax.settings.run import DataSettings
from tests import rows as heads
from tests import tiny


def with_a_year(rows, year=2024):
    return np.column_stack([rows[:, 1:], np.full(len(rows), year)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plain", "awkward"),
    [
        (lambda rows: rows, lambda rows: 1e-4 * rows),
        (lambda rows: with_a_year(rows, 0), with_a_year),
    ],
)
def test_the_scale_of_feature_rows_changes_no_result(plain, awkward, tmp_path):
    scores = []
    for name, change in (("plain", plain), ("awkward", awkward)):
        source = tiny.rows_file(tmp_path / f"{name}.npz", change=change)
        spma_jax.run(tiny.digits({"data.source": source}), tmp_path / name)
        spma_jax.export(tmp_path / name).save(tmp_path / f"{name}.model")
        scores.append(
            spma_jax.load_model(tmp_path / f"{name}.model").predict(np.load(source)["x_test"])
        )
    np.testing.assert_allclose(*scores, rtol=0.02, atol=0.02)


@pytest.mark.slow
def test_a_workdir_from_before_the_scale_goes_on_without_one(tmp_path):
    changes = {"data.source": tiny.rows_file(tmp_path / "rows.npz"), "methods": "finetune"}
    spma_jax.run(
        tiny.digits(changes | {"data.standardize": "never", "seeds": "1,2"}), tmp_path / "a"
    )
    spma_jax.run(tiny.digits(changes | {"data.standardize": "never"}), tmp_path / "b")
    record = json.loads((tmp_path / "b/config.json").read_text())
    for name in ("standardize", "row_mean", "row_std"):
        del record["identity"]["shared"][f"data.{name}"]
    record["config"]["data"]["standardize"] = "auto"
    (tmp_path / "b/config.json").write_text(json.dumps(record))
    spma_jax.run(tiny.digits(changes | {"seeds": 2}), tmp_path / "b")
    assert tiny.metrics(tmp_path / "a") == tiny.metrics(tmp_path / "b")


def test_a_nearly_dead_column_is_not_magnified():
    rows = np.random.RandomState(0).normal(size=(100, 4)) * (0.5, 0.5, 1e-3, 1e-3)
    rows[3:, 3] = 0
    std = with_row_scale(DataSettings(), rows, None).row_std
    assert std[2] == pytest.approx(1e-3, rel=0.2)
    assert std[3] > 0.2


@pytest.mark.parametrize(
    "change",
    [lambda x: x + 1e6, lambda x: 1e-20 * x, lambda x: x * np.r_[1e3, np.ones(31)]],
    ids=["offset", "tiny", "one wide column"],
)
def test_every_head_is_right_on_any_scale(change, tmp_path, one_device):
    (x, y), (x_test, y_test) = heads.drawn([40] * 4), heads.drawn([50] * 4, seed=1)
    for method, model in heads.trained(tmp_path, change(x), y, heads.HEADS).items():
        assert model.evaluate(change(x_test), y_test)["accuracy"] > 0.9, method


@pytest.mark.parametrize(
    ("place", "message"), [(7, "row 7 of .* is far larger"), ((7, 3), "row 7 of .* in column 3")]
)
def test_a_huge_row_or_value_is_named(place, message):
    x, _ = heads.drawn([40] * 4)
    x[place] *= 1e6
    with pytest.raises(ValueError, match=f"{message}.*check_scale=False"):
        with_row_scale(DataSettings(), x, None)
    assert with_row_scale(DataSettings(check_scale=False), x, None).row_std


def test_an_update_on_another_scale_is_refused(tmp_path, one_device):
    (model,) = heads.trained(tmp_path, *heads.drawn([40] * 4)).values()
    x, y = heads.drawn([0] * 4 + [20], seed=1)
    for factor, message in ((100, "about .* times the scale"), (1e-3, "about .* times the scale")):
        with pytest.raises(ValueError, match=message):
            model.update(factor * x, y)
    with pytest.raises(ValueError, match="training row 3 of"):
        model.update(x * np.where(np.arange(20) == 3, 1000, 1)[:, None], y)
    assert len(model.update(100 * x, y, config={"data.check_scale": False}).class_names) == 5


@pytest.mark.parametrize("noisy_columns", [1, 4])
def test_a_tables_one_narrow_column_is_heard(noisy_columns, tmp_path, one_device):
    rng, y = np.random.RandomState(0), np.arange(400) % 2
    x = np.c_[4 * y + rng.normal(size=400), 1e4 * rng.normal(size=(400, noisy_columns))]
    for method, model in heads.trained(tmp_path, x[:200], y[:200], ("lda", "ridge")).items():
        assert model.evaluate(x[200:], y[200:])["accuracy"] > 0.9, method


def test_an_embeddings_idle_columns_leave_it_unscaled():
    x, _ = heads.drawn([40] * 4, dim=384)
    x[:, :3] *= 1e-8
    assert with_row_scale(DataSettings(), x, None).standardize == "auto"


def test_a_huge_row_is_named_in_a_table_of_three_columns():
    x, _ = heads.drawn([40] * 4, dim=3)
    x[7] *= 1000
    with pytest.raises(ValueError, match=r"row 7 of .* is far larger"):
        with_row_scale(DataSettings(), x, None)


@pytest.mark.parametrize("offset", [1e7, 1e10])
def test_a_column_that_float32_rounds_away_is_named(offset):
    x = heads.drawn([40] * 4)[0].astype(np.float64)
    x[:, 2] = offset + 0.2 * x[:, 2]
    with pytest.raises(ValueError, match=r"column 2 of .* Subtract"):
        with_row_scale(DataSettings(), x.astype(np.float32), None)


def test_an_update_with_one_wide_column_or_row_is_refused(tmp_path, one_device):
    (model,) = heads.trained(tmp_path, *heads.drawn([40] * 4, dim=384)).values()
    x, y = heads.drawn([10] * 4, seed=1, dim=384)
    with pytest.raises(ValueError, match="column 3 of"):
        model.update(x * np.where(np.arange(384) == 3, 100, 1), y)
    with pytest.raises(ValueError, match="training row 3 of"):
        model.update(x * np.where(np.arange(40) == 3, 40, 1)[:, None], y)
