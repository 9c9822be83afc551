import json
import re
import shutil
from collections import Counter

import chex
import numpy as np
import pytest

import spma_jax
from spma_jax.experiment.config.loading import to_settings
from spma_jax.experiment.config.sweeps import report_idle_axes, rows_of, share_of_job
from spma_jax.experiment.export import model_file
from spma_jax.experiment.pool import pool
from spma_jax.experiment.report import shift_figures
from spma_jax.experiment.report.tables import tables
from spma_jax.model.recipes.recipe import resolve
from tests import tiny

pytestmark = pytest.mark.usefixtures("one_device")


def swept(config, **sweep):
    with config.unlocked():
        config.sweep.update(sweep)
    return config


def scores(results):
    return {(run["seed"], run["variant"]): run["metrics"] for run in results["runs"]}


def test_a_method_takes_the_shared_axes_and_those_of_its_own_preset():
    config = swept(
        tiny.config(),
        grid=dict(learning_rate=np.array([0.1, 0.2]), presets=dict(er=dict(anchor=(1, 3)))),
        variants=dict(flat=dict(presets=dict(spma=dict(chart=0))), long=dict(epochs=9)),
    )
    settings = to_settings(config)
    assert rows_of(settings, "er") == [
        f"er{variant}@learning_rate={rate}@anchor={weight}"
        for variant in ("", "@long")
        for rate in (0.1, 0.2)
        for weight in (1.0, 3.0)
    ]
    rows = [resolve(settings, row).as_settings() for row in rows_of(settings, "spma")]
    assert [(row.presets["spma"]["chart"], row.epochs, row.learning_rate) for row in rows] == [
        (*variant, rate) for variant in ((0.0875, 3), (0, 3), (0.0875, 9)) for rate in (0.1, 0.2)
    ]
    row = "er@long@learning_rate=0.2@anchor=3.0"
    assert rows_of(settings, row) == [row]
    assert not any("long" in row for row in rows_of(settings, "er@epochs=2"))


def test_a_presets_axis_replaces_the_shared_one_and_an_idle_one_is_named(messages):
    changes = {"sweep.grid.learning_rate": "1,2", "sweep.grid.presets.lwf.learning_rate": "3"}
    assert rows_of(to_settings(tiny.digits(changes)), "lwf") == ["lwf@learning_rate=3.0"]
    clash = {"sweep.grid.learning_rate": "1,2", "sweep.variants.v.presets.lwf.learning_rate": 3}
    with pytest.raises(ValueError, match=r"variants\.v set learning_rate"):
        rows_of(to_settings(tiny.digits(clash)), "lwf")
    for methods in ("gatf", "lwf"):
        report_idle_axes(to_settings(tiny.digits(changes | {"methods": methods})))
        assert ("presets.lwf.learning_rate" in messages.text) == (methods == "gatf")
        messages.clear()


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (dict(grid=dict(learning_rat=(1,))), "Did you mean 'learning_rate'?"),
        (dict(grid=dict(learning_rate=0.1)), "sweep.grid.learning_rate must be a tuple"),
        (dict(grid=dict(learning_rate=())), "sweep.grid.learning_rate has no value"),
        (dict(grid=dict(batch_size=(2, 0))), "sweep.grid.batch_size must be at least 1"),
        (dict(grid=dict(data=dict(flip=(True,)))), "data.flip must be the same for every"),
        (dict(variants={"a/b": dict(epochs=1)}), "under a name of letters"),
        (dict(variants=dict(a=dict(epochs=1)), grid=dict(epochs=(2,))), "both sweep.grid and"),
        (dict(grid=dict(presets=dict(spma=dict(replay=(0,))))), "needs exemplars"),
        (dict(jobs=2, index=2), "below sweep.jobs=2"),
        (dict(jobs=2), "there are only 1 runs"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(sweep, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        spma_jax.run(swept(tiny.config(), **sweep), tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("jobs", range(1, 7))
def test_jobs_share_out_every_run_once_and_evenly(jobs):
    changes = {"seeds": "1,2", "methods": "er,spma,plain_ft", "sweep.jobs": jobs}
    shares = [
        share_of_job(to_settings(tiny.config(changes | {"sweep.index": index})))
        for index in range(jobs)
    ]
    runs = [[(seed, name) for seed in share for name in share[seed]] for share in shares]
    assert len({run for job in runs for run in job}) == sum(map(len, runs)) == 6
    assert np.ptp(list(map(len, runs))) <= 1


@pytest.mark.slow
def test_a_shift_sweep_shares_what_it_can_and_equals_separate_runs(tmp_path, trained_phases):
    changes = {"methods": "er", "presets.er.replay": 20}
    variants = {"short": ("teacher_epochs", 1), "few": ("anchors.per_class", 4)}
    flags = {f"sweep.variants.{name}.{path}": value for name, (path, value) in variants.items()}
    config = tiny.config(changes | flags | {"sweep.grid.learning_rate": "0.01,0.001"})
    found = scores(spma_jax.run(config, tmp_path / "sweep"))
    teachers = Counter(phase for phase in trained_phases if "/teacher" in phase)
    assert (len(found), sorted(teachers.values())) == (6, [6, tiny.STEPS])
    for name, (path, value) in variants.items():
        alone = tiny.config(changes | {path: value, "learning_rate": 0.001})
        assert scores(spma_jax.run(alone, tmp_path / name)) == {
            (7, ""): found[7, f"{name}@learning_rate=0.001"]
        }

    config.sweep.variants.short.teacher_epochs = 2
    with pytest.raises(ValueError, match="teacher_epochs was 1 and is now 2"):
        spma_jax.run(config, tmp_path / "sweep")
    # A later launch need not know the variant, for its model to keep what it was trained with.
    spma_jax.run(tiny.config(changes), tmp_path / "sweep")
    model = model_file(tmp_path / "sweep", "er@few@learning_rate=0.01", None)
    assert (model.method, model.settings.learning_rate, model.stored_examples) == ("er", 0.01, 24)


@pytest.mark.slow
def test_jobs_resume_in_their_subfolders_and_pool_into_a_ranking(
    tmp_path, trained_phases, monkeypatch
):
    changes = {"seeds": "1,2", "num_tasks": 2, "data.validation": True, "sweep.jobs": 2}
    changes |= {"sweep.grid.classifier.shrinkage": "0,3", "diagnostics": False}
    changes |= {"presets.gatf.holdout": 0.1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        tiny.signal_after(patch, 10)
        spma_jax.run(tiny.digits(changes), tmp_path)
    for index in range(2):
        spma_jax.run(tiny.digits(changes | {"sweep.index": index}), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job0", "job1"]
    # For each seed, one first task and two second ones, with no step repeated.
    assert list(Counter(trained_phases).values()) == [8] * 6

    ranking = tables(pooled := pool([tmp_path]))["ranking"]
    means = {
        name: np.mean([run["metrics"]["a_last"] for run in runs])
        for name, runs in pooled.methods.items()
    }
    assert len(set(means.values())) == 2
    assert [row[1:3] for row in ranking.rows[1:]] == [
        [name, 2] for name in sorted(means, key=means.get, reverse=True)
    ]
    assert "validation images" in ranking.note
    model = model_file(tmp_path, "gatf@classifier.shrinkage=0.0", 2)
    assert (model.settings.seeds, model.settings.classifier.shrinkage) == ((2,), 0)


@pytest.mark.slow
def test_export_finds_the_job_with_the_teacher_and_refuses_a_stranger(tmp_path):
    for index in range(2):
        changes = {"methods": "spma@teacher_epochs=1,spma", "sweep.jobs": 2, "sweep.index": index}
        spma_jax.run(tiny.config(changes), tmp_path)
    expected = model_file(tmp_path / "job1", "teacher", None).arrays
    with pytest.raises(ValueError, match="Only the config's own teacher"):
        model_file(tmp_path / "job0", "teacher", None)
    chex.assert_trees_all_equal(model_file(tmp_path, "teacher", None).arrays, expected)
    shutil.move(tmp_path / "job0", tmp_path / "job2")
    chex.assert_trees_all_equal(model_file(tmp_path, "teacher", None).arrays, expected)

    record = tmp_path / "job2/config.json"
    record.write_text(record.read_text().replace('"epochs": 3', '"epochs": 4'))
    with pytest.raises(ValueError, match="epochs is 3 and 4"):
        model_file(tmp_path, "spma", None)


@pytest.mark.slow
def test_figures_keep_the_students_of_several_teachers_apart(tmp_path):
    changes = {"methods": "spma,spma@teacher_epochs=1,spma@epochs=1", "teacher_learning_rate": 0.02}
    spma_jax.run(tiny.config(changes), tmp_path)
    pooled = pool([tmp_path])
    teachers = [run["metrics"]["old_before"] for run in pooled.runs]
    assert teachers[0] == teachers[2] != teachers[1]
    line = shift_figures.trade_off(pooled).figure.axes[0].lines[-1]
    assert line.get_xdata()[0] == pytest.approx(np.mean(teachers[:2]))
    titles = {axes.get_title() for axes in shift_figures.features(pooled).figure.axes}
    assert titles == {"the true surface", "teacher", "spma", "spma@epochs=1"}


@pytest.mark.slow
def test_a_row_that_diverges_does_not_cost_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("spma_jax.experiment.runner._write_report", (reports := []).append)
    config = tiny.config({"methods": "plain_ft", "sweep.grid.learning_rate": "1e30,0.001"})
    (failed,) = spma_jax.run(config, tmp_path)["failed"]
    assert failed["variant"] == "learning_rate=1e+30"
    assert list(pool([tmp_path]).methods) == ["plain_ft@learning_rate=0.001"]
    assert len(reports) == 1


@pytest.mark.slow
def test_a_variant_that_changes_the_first_task_gets_its_own(tmp_path):
    changes = {"num_tasks": 2, "diagnostics": False}
    both = tiny.digits(changes | {"methods": "gatf,gatf@epochs=2"})
    alone = spma_jax.run(tiny.digits(changes | {"epochs": 2}), tmp_path / "alone")
    assert scores(spma_jax.run(both, tmp_path / "both"))[1, "epochs=2"] == scores(alone)[1, ""]
    assert json.loads((tmp_path / "both/config.json").read_text())["config"]["epochs"] == 4
