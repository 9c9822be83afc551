"""Settings that nothing reads, sizes past any real use, and inputs on an awkward scale."""

import json
import subprocess
import sys

import numpy as np
import pytest

import spma_jax
from spma_jax import cli
from spma_jax.config.settings import DataSettings
from spma_jax.data.row_scale import with_row_scale
from spma_jax.data.sources import read_images
from tests import tiny


def rows_file(path, classes=range(6), change=lambda rows: rows):
    rng, arrays = np.random.RandomState(len(classes)), {}
    centres = np.random.RandomState(0).normal(size=(9, 12)) * 2
    for split in ("train", "test"):
        labels = np.repeat(classes, 20)
        rows = change(centres[labels] + rng.normal(size=(len(labels), 12)))
        arrays |= {f"x_{split}": rows.astype(np.float32), f"y_{split}": labels}
    np.savez(path, **arrays)
    return path


def warned(capsys):
    lines = capsys.readouterr().err.splitlines()
    return {line.split()[1] for line in lines if "changes nothing" in line}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "unread", "read"),
    [
        ("lwf", {"learning_rate": 0.5, "data.test_share": 0.3}, {"epochs": 2}),
        ("fecam", {"epochs": 7, "batch_size": 8}, {}),
        (
            "gatf_plus",
            {"classifier.shrinkage": 1, "transport.rho": 1, "data.flip": True},
            {"learning_rate": 0.02, "transport.expansion": 2},
        ),
        ("gatf", {"transport.pairwise_rows": 4}, {"classifier.shrinkage": 1, "transport.rho": 1}),
    ],
)
def test_an_update_warns_of_just_what_it_does_not_read(method, unread, read, tmp_path, capsys):
    changes = {"methods": method, "data.source": rows_file(tmp_path / "first.npz")}
    spma_jax.run(tiny.digits(changes), tmp_path / "run")
    spma_jax.export(tmp_path / "run").save(tmp_path / "model")
    flags = [f"--config.{path}={value}" for path, value in (unread | read).items()]
    flags += [f"--data={rows_file(tmp_path / 'more.npz', [6, 7])}", f"--output={tmp_path / 'new'}"]
    assert cli.main(["update", str(tmp_path / "model"), *flags]) == 0
    assert warned(capsys) == unread.keys()


@pytest.mark.parametrize(
    ("name", "changes", "unread"),
    [
        ("digits_incremental", {}, set()),
        ("digits_incremental", {"methods": "gatf,lwf", "learning_rate": 0.5}, set()),
        (
            "digits_incremental",
            {"methods": "lwf@anti_collapse=2", "learning_rate": 0.5, "presets.ewc.penalty": 1},
            {"anti_collapse", "learning_rate", "presets.ewc.penalty", "model.feature_dim"}
            | {"transport.expansion", "transport.num_samples", "transport.refreshes"},
        ),
        ("digits_incremental", {"num_tasks": 1, "learning_rate": 0.5}, set()),
        ("digits_incremental", {"cosine_decay": True, "milestones": 0.5}, {"milestones"}),
        ("digits_incremental", {"data.standardize": "never"}, {"data.standardize"}),
        ("ribbon_shift", {"losses.num_neighbors": 3, "data.mean": 0.5}, {"data.mean"}),
        (
            "ribbon_shift",
            {
                "methods": "er",
                "losses.num_neighbors": 3,
                "shift.noise": 0,
                "model.stem": "imagenet",
            },
            {"losses.num_neighbors", "shift.noise", "model.stem", "presets.spma.replay"},
        ),
    ],
)
def test_a_run_warns_of_just_the_flags_and_variants_that_it_does_not_read(
    name, changes, unread, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("spma_jax.experiment._missing", lambda *_: {})
    monkeypatch.setattr("spma_jax.report.tables.results_table", lambda runs: "")
    assert cli.main(["train", *tiny.flags(tmp_path, changes, name)]) == 0
    assert warned(capsys) == unread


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
        source = rows_file(tmp_path / f"{name}.npz", change=change)
        spma_jax.run(tiny.digits({"data.source": source}), tmp_path / name)
        spma_jax.export(tmp_path / name).save(tmp_path / f"{name}.model")
        scores.append(
            spma_jax.load_model(tmp_path / f"{name}.model").predict(np.load(source)["x_test"])
        )
    np.testing.assert_allclose(*scores, rtol=0.02, atol=0.02)


def test_a_workdir_from_before_the_scale_goes_on_without_one(tmp_path):
    changes = {"data.source": rows_file(tmp_path / "rows.npz"), "methods": "finetune"}
    spma_jax.run(
        tiny.digits(changes | {"data.standardize": "never", "seeds": "1,2"}), tmp_path / "a"
    )
    spma_jax.run(tiny.digits(changes | {"data.standardize": "never"}), tmp_path / "b")
    record = json.loads((tmp_path / "b/config.json").read_text())
    for name in ("standardize", "row_mean", "row_std"):
        del record["identity"]["shared"][f"data.{name}"]
    (tmp_path / "b/config.json").write_text(json.dumps(record))
    spma_jax.run(tiny.digits(changes | {"seeds": 2}), tmp_path / "b")
    assert tiny.metrics(tmp_path / "a") == tiny.metrics(tmp_path / "b")


def test_a_nearly_dead_column_is_not_magnified():
    rows = np.random.RandomState(0).normal(size=(100, 4)) * (0.5, 0.5, 1e-3, 1e-3)
    rows[3:, 3] = 0
    std = with_row_scale(DataSettings(), rows, None).row_std
    assert std[2] == pytest.approx(1e-3, rel=0.2)
    assert std[3] > 0.2


def test_a_head_that_takes_raw_rows_points_out_a_lopsided_column(tmp_path, messages):
    changes = {
        "data.source": rows_file(tmp_path / "rows.npz", change=with_a_year),
        "methods": "ncm",
    }
    spma_jax.run(tiny.digits(changes), tmp_path / "raw")
    assert "column 11 is far larger" in messages.text
    messages.clear()
    results = spma_jax.run(
        tiny.digits(changes | {"data.standardize": "always"}), tmp_path / "scaled"
    )
    assert results["runs"][0]["metrics"]["a_last"] > 0.95
    assert "far larger" not in messages.text


@pytest.mark.parametrize(("rate", "diverges"), [(0.1, False), (100, True)])
def test_a_run_that_blows_up_but_stays_finite_says_so(rate, diverges, tmp_path, messages):
    def train():
        spma_jax.run(tiny.digits({"learning_rate": rate}), tmp_path)

    for action in (train, train, lambda: spma_jax.export(tmp_path)):
        messages.clear()
        action()
        assert messages.text.count("task 2 of 3 has diverged: its loss rose from") == diverges


def numbers(count):
    return ",".join(map(str, range(1, count + 1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 10**9}, "epochs must be at most 100,000"),
        ({"methods": "er@teacher_epochs=1000000000"}, "must be at most 100,000"),
        ({"seeds": numbers(100_000)}, "seeds must be at most 1,000 values"),
        (
            {
                f"sweep.grid.{name}": numbers(100)
                for name in ("epochs", "batch_size", "model.width")
            },
            "1,000,000 or more points, and the limit is 10,000",
        ),
        ({"seeds": numbers(1000), "sweep.grid.epochs": numbers(21)}, "21,000 or more runs"),
    ],
)
def test_a_launch_past_a_limit_is_refused_with_nothing_written(changes, message, tmp_path, capsys):
    assert cli.main(["train", *tiny.flags(tmp_path / "run", changes)]) == 2
    assert message in (said := capsys.readouterr().err)
    assert len(said) < 300
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("shape", "message"), [((50_001, 2), "50,001 classes"), ((2, 2, 5000), "side of 5,000 pixels")]
)
def test_so_is_such_data(shape, message, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.zeros(shape, np.uint8), y_train=np.arange(shape[0]))
    with pytest.raises(ValueError, match=message):
        read_images(DataSettings(source=str(tmp_path / "a.npz")))


def test_a_launch_first_says_how_much_it_will_do(tmp_path, messages, trained_phases):
    spma_jax.run(tiny.digits({"seeds": "1,2"}), tmp_path)
    line = f"0 finished, 2 to train, in {len(trained_phases)} steps"
    assert messages.text.index(line) < messages.text.index("task 1 of 3")
    assert "Scored on 60 (the source's test set). A run learns 6 classes." in messages.text


def test_each_run_gives_its_score_before_the_next_one_trains(tmp_path, messages):
    first, second = spma_jax.run(tiny.digits({"seeds": "1,2"}), tmp_path)["runs"]
    line = "seed {seed}, gatf: finished, with a_last {metrics[a_last]:.3f}".format
    texts = line(**first), "seed 2, task 1 of 3", line(**second)
    places = [messages.text.index(text) for text in texts]
    assert places == sorted(places)


def test_the_library_changes_no_setting_of_the_process(tmp_path):
    code = f"""
import logging, os, warnings, jax, matplotlib, numpy
from PIL import Image
def settings():
    return Image.MAX_IMAGE_PIXELS, dict(jax.config.values), numpy.geterr(), logging.root.level
before = settings()
import spma_jax
spma_jax.load_model, spma_jax.run
Image.new("RGB", (4, 4)).save({str(tmp_path / "a.jpg")!r})
from spma_jax.data.photos import Framing
Framing().read({str(tmp_path / "a.jpg")!r}, (2, 2, 3))
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ("np.zeros(2)", "np.zeros(3)", "must return init_memory's shapes"),
        ("np.zeros(2)", "np.array(['x', 'y'])", "must be an array of one or more numbers"),
        ("np.zeros(next(sizes))", "task.memory['a']", "the same shapes in every call"),
    ],
)
def test_a_memory_that_changes_its_form_is_named(first, later, message, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import itertools, numpy as np, spma_jax\nsizes = itertools.count(1)\n"
        "class Mine(spma_jax.Method):\n"
        f"    def init_memory(self, setup): return dict(a={first})\n"
        f"    def end_task(self, task): return dict(a={later})\n"
    )
    with pytest.raises(ValueError, match=message):
        spma_jax.run(tiny.digits({"methods": tmp_path / "mine.py:Mine"}), tmp_path / "run")
