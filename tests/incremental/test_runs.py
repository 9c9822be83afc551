"""Whole incremental runs on a few digits."""

import collections

import chex
import jax
import numpy as np
import pytest

import spma_jax
from spma_jax.experiment.incremental.protocol import ClassSequence
from spma_jax.experiment.incremental.tasks import ClassTasks
from spma_jax.model.learning.learner import Learner
from tests import tiny
from tests.deploy.commands import command, export

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]


def kept(workdir, method="gatf"):
    return tiny.saved(workdir, f"seed1/{method}/kept").arrays


def test_transport_keeps_the_digits_that_fine_tuning_forgets(tmp_path):
    config = spma_jax.get_config("digits_incremental")
    config.seeds, config.methods = (1,), ("gatf", "finetune")
    gatf, finetune = spma_jax.run(config, tmp_path)["runs"]
    assert finetune["metrics"]["a_last"] < 0.45 < 0.6 < gatf["metrics"]["a_last"]
    assert gatf["metrics"]["drift_after"] < gatf["metrics"]["drift_before"] / 2
    assert [len(row) for row in gatf["accuracy_matrix"]] == [1, 2, 3, 4, 5]
    assert gatf["tasks"] == [list(pair) for pair in ("01", "23", "45", "67", "89")]
    assert gatf["diagnostics"][-1]["rank"] == len(gatf["diagnostics"][-1]["tail_error"]) == 16


def test_the_ablation_rows_share_one_first_task(tmp_path, trained_phases):
    variants = ["decoupled", "no_anchor", "finetuned", "full"]
    methods = ",".join(f"gatf@{variant}" for variant in variants)
    runs = spma_jax.run(tiny.digits({"methods": methods, "num_tasks": 2}), tmp_path)["runs"]
    assert [(run["method"], run["variant"]) for run in runs] == [("gatf", v) for v in variants]
    steps = collections.Counter(trained_phases)
    assert [count for phase, count in steps.items() if "/first/" in phase] == [12]
    assert [steps[f"seed1/gatf@{variant}/task2/adapter"] for variant in variants] == [6, 6, 6, 0]
    assert len({run["metrics"]["drift_after"] for run in runs}) == 4

    before, after = (
        tiny.saved(tmp_path, f"seed1/gatf@finetuned/task2/{stage}").arrays
        for stage in ("network", "adapter")
    )
    learned = (name for name in before if not name.startswith("optimizer."))
    changed = {name for name in learned if not np.array_equal(before[name], after[name])}
    parts = {name.replace("method.", "").split(".")[1] for name in changed}
    assert parts == {"residual", "anchor"}


def test_no_old_image_and_no_diagnostic_reaches_learning(tmp_path, monkeypatch):
    method = {"methods": "gatf@finetuned"}
    clean = spma_jax.run(tiny.digits(method), tmp_path / "clean")["runs"][0]
    spma_jax.run(tiny.digits(method | {"diagnostics": False}), tmp_path / "blind")
    score = ClassSequence.score

    def corrupt_and_score(sequence, index, *arguments):
        train = sequence._tasks._train
        train.inputs[train.labels < 2 * (index + 1)] = 77
        return score(sequence, index, *arguments)

    monkeypatch.setattr(ClassSequence, "score", corrupt_and_score)
    corrupt = spma_jax.run(tiny.digits(method), tmp_path / "corrupt")["runs"][0]
    states = (kept(tmp_path / name, "gatf@finetuned") for name in ("clean", "blind", "corrupt"))
    chex.assert_trees_all_equal(*states)
    assert corrupt["accuracy_matrix"] == clean["accuracy_matrix"]
    assert corrupt["metrics"]["drift_after"] != clean["metrics"]["drift_after"]


def test_held_out_images_reach_neither_the_weights_nor_the_gaussians(tmp_path, monkeypatch):
    (clean,) = spma_jax.run(tiny.digits(), tmp_path / "clean")["runs"]
    make_task = ClassTasks.task

    def corrupt_task(*arguments):
        task = make_task(*arguments)
        held_out = np.setdiff1d(np.arange(40), task.rows)
        assert len(held_out) == 4
        if task.train.inputs.size:  # Counting the steps takes no images.
            task.train.inputs[held_out] ^= 0xAA
        return task

    monkeypatch.setattr(ClassTasks, "task", corrupt_task)
    (corrupt,) = spma_jax.run(tiny.digits(), tmp_path / "corrupt")["runs"]
    chex.assert_trees_all_equal(kept(tmp_path / "clean"), kept(tmp_path / "corrupt"))
    scores = [run["diagnostics"][-1]["held_out_accuracy"] for run in (clean, corrupt)]
    assert scores[0] > scores[1]


def test_nothing_compiles_after_the_second_of_many_uneven_tasks(tmp_path, monkeypatch, caplog):
    counts, learn_task = [], Learner.train_later
    compiled = lambda: sum("Compiling" in record.message for record in caplog.records)  # noqa: E731

    def count_and_learn(*arguments):
        counts.append(compiled())
        return learn_task(*arguments)

    monkeypatch.setattr(Learner, "train_later", count_and_learn)
    changes = {"data.num_classes": 10, "num_tasks": 5, "first_task_classes": 4}
    with jax.log_compiles():
        (run,) = spma_jax.run(tiny.digits(changes), tmp_path)["runs"]
    assert [len(classes) for classes in run["tasks"]] == [4, 2, 2, 1, 1]
    assert 0 < counts[0] < counts[1] == compiled()


def test_two_devices_take_the_same_steps(tmp_path, monkeypatch):
    config = tiny.digits({"methods": "gatf_released@finetuned", "transport.pairwise_rows": 10})
    config.rotation = config.data.flip = True
    for devices in (1, 2):
        monkeypatch.setattr(jax, "local_device_count", lambda devices=devices: devices)
        assert spma_jax.run(config, tmp_path / str(devices))["runs"][0]["devices"] == devices
    states = (kept(tmp_path / devices, config.methods[0]) for devices in "12")
    chex.assert_trees_all_close(*states, atol=1e-4, rtol=1e-3)


def test_classes_of_one_image_in_tasks_smaller_than_a_batch(tmp_path, trained_phases):
    config = tiny.digits({"data.train_per_class": 1, "num_tasks": 4})
    (run,) = spma_jax.run(config, tmp_path)["runs"]
    assert len(trained_phases) == 4 * config.epochs
    assert run["accuracies"][0] > 0.5
    assert kept(tmp_path)["memory.method.counts"].tolist() == [1] * 6
    chex.assert_tree_all_finite(kept(tmp_path))


@pytest.mark.parametrize(
    ("form", "numbers"), [("shared", 4 * 4), ("diagonal", 6 * 4), ("low_rank", 6 * 4 * 3)]
)
def test_a_compact_covariance_is_what_is_stored_and_goes_through_an_update(form, numbers, tmp_path):
    changes = {"classifier.covariance": form, "num_tasks": 2, "epochs": 20}
    changes |= {"classifier.rank": 2} if form == "low_rank" else {}
    (run,) = spma_jax.run(tiny.digits(changes), tmp_path / "run")["runs"]
    assert run["stored_bytes"] == 4 * (numbers + 6 * 4 + 6)
    assert run["metrics"]["drift_after"] < run["metrics"]["drift_before"]
    update = "update", export(tmp_path / "run", tmp_path / "model"), "--data=digits"
    flags = f"--output={tmp_path / 'new'}", "--config.data.train_per_class=10"
    assert command(*update, *flags, "--config.classifier.rank=1") == 2
    assert command(*update, *flags) == 0
    assert np.isfinite(
        spma_jax.load_model(tmp_path / "new").predict(np.zeros((1, 8, 8, 1), "u1"))
    ).all()


def test_one_task_is_plain_training(tmp_path):
    (run,) = spma_jax.run(tiny.digits({"num_tasks": 1}), tmp_path)["runs"]
    accuracy = run["accuracies"][0]
    assert run["metrics"] == {"a_last": accuracy, "a_inc": accuracy, "forgetting": 0}


def test_divergence_in_a_tasks_last_update_is_named(tmp_path):
    changes = {"epochs": 1, "milestones": "", "batch_size": 64, "first_learning_rate": 1e15}
    with pytest.raises(FloatingPointError, match="seed 1, gatf, task 1 of 3 has non-finite scores"):
        spma_jax.run(tiny.digits(changes), tmp_path)
