"""Evaluating, inspecting, trusting and editing a model, by its commands and from Python."""

import json
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import orbax.checkpoint
import pytest

import spma_jax
from spma_jax.storage.model_file import EXAMPLES, read_model_file
from tests import photos, tiny, vits
from tests.deploy.commands import KNOWN, command, export, rows, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]

NAMES = sorted(KNOWN)
REPLAY = """
import spma_jax

class Replay(spma_jax.Method):
    class Settings(spma_jax.MethodSettings):
        replay_size: int = 12
"""
ONE_TASK = {"data.num_classes": 0, "num_tasks": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model of `photos`, on a small ViT."""
    folder = tmp_path_factory.mktemp("after")
    photos.write_classes(folder / "photos", NAMES)
    photos.write_classes(folder / "more", ["new"], 6)
    flags = f"--config.model.pretrained={vits.write(folder / 'vit')}", f"--workdir={folder / 'run'}"
    assert command("train", "--config=photos", f"--config.data.source={folder}/photos", *flags) == 0
    export(folder / "run", folder / "model")
    return folder


def pictures(*names):
    return [photos.picture(name, 50) for name in names]


def test_evaluate_counts_mistakes_and_unknown_classes_apart(folder, tmp_path, capsys):
    data = photos.write_classes(tmp_path / "data", ["stranger"], 3)
    for name in NAMES[:2]:
        for number in range(3):
            photos.save(data / name / f"{number}.png", photos.picture(name, 60 + number))
    photos.save(data / NAMES[0] / "learned.png", photos.picture(NAMES[0], 0))
    photos.save(data / NAMES[1] / "wrong.png", *pictures(NAMES[0]))
    outputs = f"--output={tmp_path / 'found.json'}", f"--report={tmp_path / 'page.html'}"
    assert command("evaluate", folder / "model", f"--data={data}", *outputs) == 0
    assert "accuracy: 0.857, of 7 examples\nbalanced_accuracy: 0.875" in capsys.readouterr().out
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["classes"][NAMES[0]] == {"images": 3, "recall": 1, "precision": 0.75}
    assert found["classes"][NAMES[2]] == {"images": 0, "recall": None, "precision": None}
    assert found["confusions"] == [{"label": NAMES[1], "predicted": NAMES[0], "images": 1}]
    assert (found["unknown_classes"], found["learned_left_out"]) == ({"stranger": 3}, 1)
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<img"), "wrong.png" in page, "<script>" in page) == (1, True, False)


def test_inspect_loads_no_jax_and_follows_updates(folder, tmp_path):
    model = spma_jax.load_model(folder / "model").update(folder / "more/new", output=tmp_path / "m")
    code = "import sys; from spma_jax.cli import main; main(); assert 'jax' not in sys.modules"
    words = [sys.executable, "-c", code, "inspect", tmp_path / "m", "--json"]
    assert (found := json.loads(subprocess.check_output(words))) == model.inspect()
    assert found["class_names"] == [*NAMES, "new"]
    assert (found["image_counts"], found["added_in_update"]) == (
        [10, 10, 10, 10, 6],
        [0, 0, 0, 0, 1],
    )
    assert (found["method"], found["input_shape"], found["holds_images"]) == (
        "lda",
        [8, 8, 3],
        False,
    )
    assert found["calibration_examples"] == 46
    assert command("inspect", tmp_path / "m") == 0
    assert not (tmp_path / "m.work/checkpoints").exists()


def test_top_and_reject(folder, tmp_path):
    paths = [photos.save(tmp_path / f"{i}.png", p) for i, p in enumerate(pictures(NAMES[1], "odd"))]
    flags = "--top=2", "--reject", f"--output={tmp_path / 'found.csv'}"
    assert command("predict", folder / "model", *paths, *flags) == 0
    found, model = rows(tmp_path / "found.csv"), spma_jax.load_model(folder / "model")
    assert list(found[0]) == ["path", "label", "score", "probability", "rank", "best_guess"]
    assert [row["rank"] for row in found] == list("1212")
    assert [found[i]["label"] for i in (0, 2, 3)] == [NAMES[1], "", ""]
    probabilities = model.probabilities(paths)
    assert float(found[0]["probability"]) == pytest.approx(probabilities[0, 1], 1e-4)
    assert 0.8 < probabilities[0, 1] < 1
    assert model.is_known(paths).tolist() == [True, False]
    batch = np.stack([model.preprocess(path) for path in paths])
    for prepared in (batch, list(batch)):
        np.testing.assert_allclose(model.probabilities(prepared), probabilities, atol=1e-5)


def test_embed(folder, tmp_path):
    assert (
        command("embed", folder / "model", f"--data={folder}/photos", f"--output={tmp_path}/e.npz")
        == 0
    )
    found, model = np.load(tmp_path / "e.npz"), spma_jax.load_model(folder / "model")
    assert found["labels"].tolist() == [Path(path).parent.name for path in found["paths"]]
    features = model.features(np.stack([model.preprocess(path) for path in found["paths"]]))
    assert features.shape == (40, vits.WIDTH)
    np.testing.assert_allclose(found["features"], features, atol=1e-4)


def test_an_update_from_one_array_learns_its_class(folder):
    model = spma_jax.export(folder / "run").update(pictures("solo"), ["solo"])
    images = [photos.picture(name, 51) for name in ("solo", NAMES[0])]
    assert model.evaluate(images, ["solo", NAMES[0]])["accuracy"] == 1
    with pytest.raises(ValueError, match="together with their labels"):
        model.update(pictures("solo"))


def test_with_no_hold_out_every_photo_is_learned_and_the_accuracy_says_so(folder, tmp_path, capsys):
    flags = f"--config.model.pretrained={folder}/vit", "--config.data.test_share=0"
    source = f"--config.data.source={folder}/photos"
    assert command("train", "--config=photos", source, f"--workdir={tmp_path}/run", *flags) == 0
    assert "Accuracies are of 40 training images. Nothing was held out" in capsys.readouterr().err
    words = "update", export(tmp_path / "run", tmp_path / "a"), f"--data={folder}/more"
    for _ in range(2):  # Repeating a finished update changes nothing.
        assert command(*words, f"--output={tmp_path}/b") == 0
        (line,) = capsys.readouterr().out.splitlines()[2:]
        assert "more (learned)" in line
    assert read_model_file(tmp_path / "b").notes["image_counts"] == [10, 10, 10, 10, 6]


@pytest.mark.parametrize("method", ["lda", "gatf", "spma", "mine.py:Replay"])
def test_removing_a_class_leaves_the_others_scores_and_drops_its_images(method, folder, tmp_path):
    code, path = {}, folder / "model"
    if method == "spma":
        train(tmp_path / "run", folder / "photos", {})
    elif method != "lda":
        (tmp_path / "mine.py").write_text(REPLAY)
        code = {"method": f"{tmp_path}/{method}"} if ":" in method else {}
        changes = ONE_TASK | {"methods": code.get("method", method)}
        train(tmp_path / "run", folder / "photos", changes, "digits_incremental")
    path = (
        path
        if method == "lda"
        else export(tmp_path / "run", tmp_path / "model", f"--method={method}")
    )
    flags = f"--remove={NAMES[1]}", "--rename", NAMES[0], NAMES[1], f"--output={tmp_path}/edited"
    assert command("edit", path, *flags, *(f"--method={entry}" for entry in code.values())) == 0
    old, new = (spma_jax.load_model(each, **code) for each in (path, tmp_path / "edited"))
    batch = np.stack([old.preprocess(image) for image in pictures(*NAMES)])
    assert new.class_names == (NAMES[1], *NAMES[2:])
    np.testing.assert_allclose(new.predict(batch), np.delete(old.predict(batch), 1, 1), 1e-5, 1e-5)
    assert new.inspect()["learned_examples"] == sum(new.inspect()["image_counts"])
    assert new.probabilities(batch).shape == (4, 3)
    before, after = map(read_model_file, (path, tmp_path / "edited"))
    assert 4 * after.stored_examples == 3 * before.stored_examples
    if before.stored_examples:
        inputs, labels = (before.arrays[EXAMPLES + n] for n in ("inputs", "labels"))
        left = after.arrays[EXAMPLES + "inputs"]
        np.testing.assert_array_equal(left[: after.stored_examples], inputs[labels != 1])
        assert not left[after.stored_examples :].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remove": "zebra"}, "Did you mean 'zébra'"),
        ({"remove": NAMES}, "at least one class"),
        ({"rename": {NAMES[0]: NAMES[1]}}, "a name of its own"),
        ({}, "nothing to do"),
    ],
)
def test_a_bad_edit_is_refused(options, message, folder):
    with pytest.raises(ValueError, match=message):
        spma_jax.load_model(folder / "model").edit(**options)


def test_a_real_test_set_calibrates_only_when_asked_to(tmp_path, npy_folder, capsys):
    train(tmp_path / "run", npy_folder, ONE_TASK | {"methods": "finetune"}, "digits_incremental")
    model, images = export(tmp_path / "run", tmp_path / "model"), npy_folder / "x_test.npy"
    assert command("predict", model, images, "--top=1") == 2
    assert "--calibrate=SOURCE" in capsys.readouterr().err
    assert command("edit", model, f"--calibrate={npy_folder}", f"--output={tmp_path}/new") == 0
    assert command("predict", tmp_path / "new", images, "--top=1") == 0
    with pytest.raises(ValueError, match="only by training"):
        spma_jax.load_model(model).update(pictures("new"), ["new"], config={"epochs": 0})


def test_an_update_with_no_epochs_leaves_the_network_and_the_old_classes(folder, tmp_path):
    train(tmp_path / "run", folder / "photos", ONE_TASK, "digits_incremental")
    old = spma_jax.export(tmp_path / "run")
    new = old.update(folder / "more", config={"epochs": 0}, output=tmp_path / "new")
    batch = np.stack(pictures(*NAMES, "new"))
    np.testing.assert_allclose(new.predict(batch)[:, :4], old.predict(batch), rtol=1e-5)
    assert new.predict(batch)[-1].argmax() == 4
    assert read_model_file(tmp_path / "new").settings.epochs == 4


def test_any_task_of_any_split_can_be_exported_and_a_callback_hears_the_run(tmp_path):
    events, config = [], tiny.digits({"task_sizes": "3,1,2", "num_tasks": 10, "keep_tasks": True})
    (run,) = spma_jax.run(config, tmp_path, callback=events.append)["runs"]
    assert list(map(len, run["tasks"])) == [3, 1, 2]
    for task, classes in enumerate((3, 4, 6), 1):
        model = spma_jax.export(tmp_path, task=task)
        assert model.class_names == tuple("012345"[:classes])
    with pytest.raises(ValueError, match="the last is 3"):
        spma_jax.export(tmp_path, task=4)
    assert events[-1] == {"kind": "run", "method": "gatf", "seed": 1, "metrics": run["metrics"]}
    last = tiny.logged(tmp_path, "seed1/gatf/task3/network")[-1]
    assert (events[-2]["step"], events[-2]["metrics"]["total"]) == (last["step"], last["total"])


@pytest.mark.parametrize("keeps", [False, True])
def test_keep_tasks_keeps_each_tasks_anchor(tmp_path, keeps):
    def stop_in_the_last_task(event):
        if "task3" in event.get("phase", ""):
            raise InterruptedError

    sizes = {"task_sizes": "2,2,2", "num_tasks": 10}
    with pytest.raises(InterruptedError):
        config = tiny.digits(sizes | {"keep_tasks": keeps})
        spma_jax.run(config, tmp_path, callback=stop_in_the_last_task)
    spma_jax.run(tiny.digits(sizes), tmp_path)  # A resume need not repeat the setting.
    matrices = []
    for folder in tmp_path.glob("checkpoints/seed1/gatf/task*/network"):
        last = max(folder.glob("*[0-9]"), key=lambda step: int(step.name))
        arrays = orbax.checkpoint.StandardCheckpointer().restore(last / "arrays")
        assert arrays["memory.anchor.bias"].any()
        matrices.append(arrays["memory.anchor.matrix"].tobytes())
    assert len(set(matrices)) == (2 if keeps else 1)


def test_weights_and_biases_gets_the_figures_offline(tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "X_DISABLE_STATS": "true",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    spma_jax.run(tiny.digits({"wandb_project": "tests", "num_tasks": 1}), tmp_path / "run")
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"seed1/gatf/a_last" in record.read_bytes()
    assert b"/cross_entropy" in record.read_bytes()


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(Path(__file__).parents[2] / "examples/after_training.py")
    assert names["figures"]["accuracy"] > 0.85
    assert names["final"].class_names == ("zero", *"12345678")


def test_an_update_of_some_classes_does_not_calibrate_the_others(folder, tmp_path):
    bare = replace(read_model_file(folder / "model"), notes={})
    bare.write(tmp_path / "bare")
    model = spma_jax.load_model(tmp_path / "bare")
    assert model.update(folder / "more").inspect()["calibration_examples"] == 0
    every = [photos.picture(name, 60 + number) for number in range(3) for name in NAMES]
    assert model.update(every, NAMES * 3).inspect()["calibration_examples"] == 12
    export(folder / "run", tmp_path / "bare")  # The same model, as an older version wrote it.


def test_a_finished_update_is_not_taken_for_one_with_other_settings(folder, tmp_path):
    words = "update", folder / "model", f"--data={folder}/more", f"--output={tmp_path}/new"
    assert (
        command(*words, flag := "--config.data.test_share=0.2", "--config.data.split_seed=1") == 0
    )
    data = read_model_file(tmp_path / "new").settings.data
    assert (data.test_share, data.split_seed) == (None, 0)
    assert command(*words, flag, "--config.presets.lda.shrinkage=0.9") == 2
