import json

import chex
import numpy as np
import pytest

import spma_jax
from spma_jax.storage.model_file import read_model_file
from tests import tiny
from tests.deploy.commands import KNOWN, command, export, train

pytestmark = pytest.mark.slow


def update(model, data, output, *flags):
    return command("update", model, f"--data={data}", f"--output={output}", *flags)


def test_gatf_adds_a_class_merges_a_known_one_and_resumes(
    home, gatf_model, tmp_path, capsys, monkeypatch
):
    before, later = gatf_model.read_bytes(), home / "later"
    # Two flat colours cannot show how the other classes drift, so the network moves little.
    slow = "--config.learning_rate=1e-4"
    assert update(gatf_model, later, tmp_path / "whole", slow, f"--check={home / 'known'}") == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    new_data, old_data, _ = ([float(cell) for cell in line.split("|")[2:-1]] for line in lines)
    assert ["(learned)" in line for line in lines] == [True, False, True]
    # Half of the images are of the class that the model knew, and half of the new one.
    assert new_data[1] == 0.5 < new_data[2]
    model = spma_jax.load_model(tmp_path / "whole")
    scores = model.predict(np.stack([model.preprocess(p) for p in later.glob("aardvark/*")]))
    assert np.mean(scores.argmax(1) == 4) >= 0.8, lines
    assert old_data[0] == 6  # The update has learned the other two that the run held out.
    assert old_data[2] > 0.6  # Chance is a fifth.

    old, new = read_model_file(gatf_model), read_model_file(tmp_path / "whole")
    assert new.class_names == (*old.class_names, "aardvark")
    added = new.arrays["memory.method.counts"] - np.append(old.arrays["memory.method.counts"], 0)
    assert added.tolist() == [
        {"aardvark": 10, KNOWN[0]: 2}.get(name, 0) for name in new.class_names
    ]
    assert gatf_model.read_bytes() == before

    tiny.signal_after(monkeypatch, 7)
    assert update(gatf_model, later, tmp_path / "stopped", slow) == 75
    assert not (tmp_path / "stopped").exists()
    assert update(gatf_model, home / "known", tmp_path / "stopped", slow) == 2
    assert "choose another --output" in capsys.readouterr().err
    assert update(gatf_model, later, tmp_path / "stopped", slow) == 0
    assert "resuming after step 7" in capsys.readouterr().err
    assert (tmp_path / "stopped").read_bytes() == (tmp_path / "whole").read_bytes()


def test_an_spma_update_equals_a_further_source_of_the_run(home, spma_model, tmp_path):
    assert (
        update(spma_model, home / "dark", tmp_path / "updated", "--config.data.test_share=None")
        == 0
    )
    sources = f"{home / 'inverted'},{home / 'dark'}"
    train(tmp_path / "run", home / "known", {"data.new_sources": sources})
    sequence = read_model_file(export(tmp_path / "run", tmp_path / "sequence")).arrays
    chex.assert_trees_all_equal(read_model_file(tmp_path / "updated").arrays, sequence)

    counts = np.zeros((4, 3), int)
    np.add.at(counts, (sequence["memory.replay.labels"], sequence["memory.replay.domains"]), 1)
    assert counts.tolist() == [[3, 2, 0], *[[2, 2, 1]] * 3]  # The dark domain lacks class 0.
    (run,) = json.loads((tmp_path / "run/results.json").read_text())["runs"]
    teacher, first, second = run["accuracy_matrix"]
    assert first[:2] == [
        tiny.metrics(home / "spma")[7, "spma"][n] for n in ("old_after", "new_after")
    ]
    assert (run["metrics"]["old_before"], run["metrics"]["old_after"]) == (teacher[0], second[0])
    assert run["metrics"]["new_after"] == pytest.approx(np.mean(second[1:]))


@pytest.mark.parametrize(
    ("model", "data", "flag", "message"),
    [
        ("spma", "later", "--config.epochs=1", "['aardvark'], which the model lacks"),
        ("spma", "dark", "--config.model.width=3", "cannot change model.width"),
        ("gatf", "later", "--config.methods=finetune", "cannot go on from what the model holds"),
        ("spma", "dark", "--config.presets.er.anchor=2", "trains spma, which does not read"),
        ("spma", "dark", "--config.methods=spma@teacher_epochs=2", "does not read teacher_epochs"),
        ("gatf", "later", "--config.presets.gatf.holdout=0.5", "does not read presets.gatf"),
        ("gatf", "later", "--check=nowhere", "'nowhere' does not exist"),
        ("gatf", "later", "--config.seeds=1,2", "one method and one seed"),
    ],
)
def test_a_bad_update_writes_nothing(
    home, gatf_model, spma_model, model, data, flag, message, tmp_path, capsys
):
    assert update(home / f"{model}.model", home / data, tmp_path / "new", flag) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_check_leaves_out_the_classes_that_the_model_lacks(home, spma_model, tmp_path, capsys):
    assert update(spma_model, home / "dark", tmp_path / "new", f"--check={home / 'later'}") == 0
    out, err = capsys.readouterr()
    assert "left out 1 classes" in err
    assert [int(line.split("|")[2]) for line in out.splitlines()[-2:]] == [2, 8]


def test_feature_rows_train_the_mlp_whatever_the_backbone(tmp_path):
    arrays = {n: a.mean((1, 2)) / 99 if a.ndim > 1 else a for n, a in tiny.image_arrays().items()}
    np.savez(tmp_path / "rows.npz", **arrays)
    changes = {"model.backbone": "resnet18", "rotation": True, "num_tasks": 1, "epochs": 10}
    changes |= {"data.num_classes": 0, "precision": "bfloat16"}
    train(tmp_path / "run", tmp_path / "rows.npz", changes, "digits_incremental")
    model = spma_jax.load_model(export(tmp_path / "run", tmp_path / "model"))
    assert read_model_file(tmp_path / "model").settings.precision == "float32"
    np.testing.assert_array_equal(model.predict(arrays["x_test"]).argmax(1), arrays["y_test"])
    with pytest.raises(ValueError, match=r"need data\.new_sources"):
        spma_jax.run(tiny.config({"data.source": tmp_path / "rows.npz"}), tmp_path / "shift")
