"""A run that diverges or predicts one class is no result."""

import json

import pytest

import spma_jax
from spma_jax import cli
from tests import tiny

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def one_class_passes():
    """Here it does not."""


def results(workdir):
    found = json.loads((workdir / "results.json").read_text())
    return [run["variant"] for run in found["runs"]], [run["reason"] for run in found["failed"]]


def test_a_blow_up_that_stays_finite_fails_and_the_other_runs_finish(tmp_path):
    changes = {"methods": "gatf@learning_rate=100,gatf"}
    assert cli.main(["train", *tiny.flags(tmp_path, changes, "digits_incremental")]) == 1
    finished, (reason,) = results(tmp_path)
    assert finished == [""]
    assert "its loss rose from" in reason
    with pytest.raises(ValueError, match=r"that run failed.*its loss rose"):
        spma_jax.export(tmp_path, method="gatf@learning_rate=100")


def test_a_sweep_may_try_such_settings(tmp_path):
    spma_jax.run(tiny.digits({"sweep.grid.learning_rate": "0.01,100"}), tmp_path)
    assert [len(each) for each in results(tmp_path)] == [1, 1]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("digits_incremental", {"methods": "finetune", "task_sizes": "5,1", "learning_rate": 0.5}),
        ("ribbon_shift", {"teacher_learning_rate": 1e-9, "learning_rate": 1e-9}),
    ],
)
def test_one_class_for_all_fails(name, changes, tmp_path):
    with pytest.raises(FloatingPointError, match="predicts one class"):
        spma_jax.run(tiny.config(changes, name), tmp_path)
    assert results(tmp_path)[0] == []
    with pytest.raises(ValueError, match="no finished"):
        spma_jax.export(tmp_path)
