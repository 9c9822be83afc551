"""A `Method`'s settings, parameters, work between epochs and replay, as the manual shows them."""

import re
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import spma_jax
from spma_jax.data.dataset import Dataset
from spma_jax.experiment.config.loading import Objects, to_settings
from spma_jax.experiment.incremental.protocol import Incremental
from spma_jax.experiment.plan import make_plan
from spma_jax.storage.model_file import read_model_file
from spma_jax.training.replay import StoredExamples
from tests import tiny
from tests.deploy.commands import command, export

pytestmark = pytest.mark.usefixtures("one_device")

ROOT = Path(__file__).parents[1]
MORE = """
class Everything(Recoverable, Compact, Replay):
    def init_memory(self, setup):
        shapes = {"matrix": (setup.feature_dim,) * 2, "epochs": (), "stored": setup.num_classes}
        return super().init_memory(setup) | {name: np.zeros(shapes[name]) for name in shapes}

    def start_epoch(self, task):
        return task.memory | super().start_epoch(task) | {"epochs": task.memory["epochs"] + 1}

    def select_examples(self, task):
        return np.argsort(-task.features().sum(1))

    def end_task(self, task):
        stored = np.bincount(task.replay.labels, minlength=len(task.new_classes))
        return task.memory | {"matrix": task.params["matrix"], "stored": stored}

class Clash(spma_jax.Method):
    class Settings(spma_jax.MethodSettings):
        holdout: float = 0.5

class Untyped(spma_jax.Method):
    class Settings(spma_jax.MethodSettings):
        sizes: list = None
"""


@pytest.fixture
def file(tmp_path):
    manual = (ROOT / "docs/own_method.md").read_text()
    shown = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "mine.py").write_text("\n".join([*shown, MORE]))
    return tmp_path / "mine.py"


def recipes_of(changes):
    config = tiny.digits(changes)
    plan = make_plan(to_settings(config), Objects.of(config), Incremental.read_data, None)
    return plan.recipes.values()


def test_settings_come_from_the_config_the_name_and_a_sweep(file):
    def weights(changes, variants=("",)):
        methods = ",".join(f"{file}:NearestMean{variant}" for variant in variants)
        return [each.method.settings.weight for each in recipes_of({"methods": methods} | changes)]

    assert weights({}, ["", "@weight=3"]) == [10, 3]
    assert weights({"presets.own.weight": "2"}, ["", "@weight=3"]) == [2, 3]
    assert weights({"sweep.grid.presets.own.weight": "1,4"}) == [1, 4]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("NearestMean@wieght=1", {}, "Did you mean 'weight'?"),
        (
            "NearestMean@weight=much",
            {},
            "weight in mine.py:NearestMean@weight=much must be a valid number",
        ),
        (
            "NearestMean",
            {"presets.own.weight": "much"},
            "presets.own.weight must be a valid number",
        ),
        ("NearestMean", {"presets.own.wieght": 1}, "Did you mean 'weight'?"),
        ("Compact", {"presets.own.weight": 1}, "unknown field of presets.own 'weight'"),
        ("Replay@replay_size=-1", {}, "replay_size"),
        ("Clash", {}, "has a setting 'holdout' itself"),
        ("Untyped", {}, "Settings.sizes must be declared as"),
    ],
)
def test_a_mistake_in_the_settings_is_named(name, changes, message, file, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        spma_jax.run(tiny.digits({"methods": f"{file}:{name}"} | changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_settings_reach_the_loss_the_identity_and_the_model(file, tmp_path):
    entry, changes = f"{file}:NearestMean", {"num_tasks": 2, "presets.own.weight": 5}
    spma_jax.run(tiny.digits(changes | {"methods": f"{entry},{entry}@weight=15"}), tmp_path)
    names = "mine.py:NearestMean", "mine.py:NearestMean@weight=15"
    low, high = (tiny.logged(tmp_path, f"seed1/{name}/task2/network")[1] for name in names)
    assert high["drift"] == pytest.approx(3 * low["drift"]) != 0
    with pytest.raises(ValueError, match=r"weight was 5\.0 and is now 6\.0"):
        spma_jax.run(tiny.digits(changes | {"methods": entry, "presets.own.weight": 6}), tmp_path)
    model = export(tmp_path, tmp_path / "model", f"--method={names[1]}")
    assert read_model_file(model).settings.presets["own"]["weight"] == 15


@pytest.mark.slow
def test_sixty_stored_examples_keep_what_one_does_not(file, tmp_path):
    methods = f"{file}:Replay@replay_size=1,{file}:Replay"
    changes = {"methods": methods, "epochs": 20, "learning_rate": 0.1}
    floor, replay = spma_jax.run(tiny.digits(changes), tmp_path)["runs"]
    assert replay["metrics"]["a_last"] > floor["metrics"]["a_last"] + 0.2
    assert replay["stored_bytes"] == 60 * (8 * 8 + 4) + 4


def test_classes_share_the_places_and_each_keeps_its_best():
    data = Dataset(np.arange(12.0)[:, None], np.repeat([0, 1, 2, 3], [4, 4, 1, 3]), 0, None)
    first = StoredExamples.blank(7, (1,)).with_classes(data, np.array([3, 7, 6, 2]))
    assert (first.count, first.inputs[:4, 0].tolist()) == (4, [3, 7, 6, 2])
    second = first.with_classes(data, np.array([11, 9, 10, 8]))
    assert second.inputs[:, 0].tolist() == [3, 7, 6, 2, 11, 9, 8]
    assert second.labels.tolist() == [0, 1, 1, 0, 3, 3, 2]


@pytest.mark.slow
def test_all_hooks_together_resume_span_devices_export_and_update(
    file, tmp_path, monkeypatch, one_block, capsys
):
    name, entry = "mine.py:Everything@replay_size=12", f"{file}:Everything"
    changes = {"methods": f"{entry}@replay_size=12", "model.backbone": "resnet18", "model.width": 4}
    config = tiny.digits(changes | {"data.flip": True, "precision": "float32"})

    def run(folder):
        spma_jax.run(config, tmp_path / folder)
        return tiny.saved(tmp_path / folder, f"seed1/{name}/kept").arrays

    whole = run("whole")
    assert whole["memory.method.epochs"] == 2 * config.epochs
    assert whole["memory.method.stored"].tolist() == [2] * 6
    assert 0 < np.abs(whole["memory.method.matrix"] - np.eye(4)).max() < 0.5
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        tiny.signal_after(patch, 19)
        run("stopped")
    chex.assert_trees_all_equal(run("stopped"), whole)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_device_count", lambda: 2)
        chex.assert_trees_all_close(run("two"), whole, atol=1e-3)

    model = export(tmp_path / "whole", tmp_path / "model")
    assert "private: 12 training examples" in capsys.readouterr().err
    bare = export(tmp_path / "whole", tmp_path / "bare", "--no-anchors")
    assert not any("replay" in array for array in read_model_file(bare).arrays)
    images = np.arange(128, dtype=np.uint8).reshape(2, 8, 8, 1)
    scores = (spma_jax.load_model(path, method=entry).predict(images) for path in (model, bare))
    np.testing.assert_array_equal(*scores)
    arrays = {n: a + 8 if a.ndim == 1 else a for n, a in tiny.image_arrays(classes=2).items()}
    np.savez(tmp_path / "more.npz", **arrays)
    flags = f"--method={entry}", f"--data={tmp_path / 'more.npz'}", f"--output={tmp_path / 'new'}"
    assert command("update", bare, *flags) == 2
    assert "bare.private, unless" in capsys.readouterr().err
    assert command("update", model, *flags, "--config.presets.own.replay_size=16") == 0
    assert read_model_file(tmp_path / "new").arrays["memory.method.stored"].tolist() == [2] * 8


def test_parameters_train_in_a_shift_and_stay_out_of_its_model(file, tmp_path):
    changes = {"methods": f"{file}:Recoverable", "presets.own.drift": 1, "learning_rate": 0.02}
    spma_jax.run(tiny.config(changes), tmp_path)
    trained = tiny.saved(tmp_path, "seed7/mine.py:Recoverable").arrays
    assert np.abs(trained["params.method.matrix"] - np.eye(8)).max() > 0.01
    model = read_model_file(export(tmp_path, tmp_path / "model"))
    assert not any("method" in name for name in model.arrays)


@pytest.mark.slow
def test_a_copy_of_a_baselines_file_is_the_same_method(tmp_path):
    copy = shutil.copy(ROOT / "spma_jax/methods/efc.py", tmp_path)
    changes = {"methods": f"efc@penalty=3,{copy}:Efc@penalty=3", "batch_size": 32, "num_tasks": 2}
    ours, copied = spma_jax.run(tiny.digits(changes), tmp_path / "run")["runs"]
    assert copied["metrics"] == ours["metrics"]
