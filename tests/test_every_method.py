"""What each baseline inherits from the loop, and the faults that peer libraries have had."""

import contextlib
import shutil

import chex
import jax
import numpy as np
import pytest

import spma_jax
from spma_jax import methods
from spma_jax.experiment.incremental.protocol import ClassSequence
from spma_jax.experiment.pool import pool
from spma_jax.experiment.report.tables import tables
from spma_jax.experiment.run import Run
from spma_jax.storage.model_file import read_model_file
from spma_jax.storage.workdir import run_key
from tests import tiny
from tests.deploy.commands import command, export

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("any_fields")]

ARRAYS = tiny.image_arrays(per_class=8, classes=4)
# GATF has tests of its own, and iCaRL has all of replay.
ELSEWHERE = ("gatf", "gatf_released", "adagauss", "replay", *methods.FOR_PRETRAINED)
INCREMENTAL = [name for name in methods.BY_NAME["incremental"] if name not in ELSEWHERE]
REHEARSAL = ("replay", "icarl", "wa", "der_pp", "spma_og")
FROZEN = ("fetril", "fecam")
SHIFT = ("er_kd", "der_pp@replay=256")
# The terms beside the cross-entropy that must not vanish.
RETAINING = {name: ["distillation"] for name in ("lwf", "sdc", "ldc", "adc", "dpcr", "er_kd")}
RETAINING |= {"ewc": ["penalty"], "gatf_plus": ["anchoring"], "efc": ["balanced", "penalty"]}
RETAINING |= {"pass": ["prototypes", "distillation"], SHIFT[1]: ["anchor", "logit_matching"]}
RETAINING |= {"icarl": ["distillation"], "wa": ["distillation"]}
RETAINING |= {"der_pp": ["logit_matching", "replayed"], "spma_og": ["geometry", "chart"]}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("methods")
    np.savez(home / "images.npz", **ARRAYS)
    return home


def config(name, home):
    fields = {"methods": name, "data.source": home / "images.npz", "precision": "bfloat16"}
    fields |= {"model.backbone": "resnet18", "model.width": 6, "batch_size": 8, "epochs": 2}
    if name in SHIFT:
        return tiny.config(fields | {"teacher_epochs": 1, "learning_rate": 0.01})
    fields |= {"num_tasks": 2, "data.num_classes": 4, "rotation": True, "diagnostics": False}
    fields |= {f"presets.{own}.batch_share": 0.5 for own in REHEARSAL}
    fields |= {f"presets.{own}.epoch_share": 1 for own in REHEARSAL} | {"memory.size": 8}
    return tiny.digits(fields | {"milestones": "", "presets.adc.attack_images": 4})


def kept(workdir, name):
    return tiny.saved(
        workdir, f"seed7/{name}-kept" if name in SHIFT else f"seed1/{name}/kept"
    ).arrays


def wipe_old_images(patch):
    """Spoils the first task's training images before the second task's data is made."""
    make_task = ClassSequence.task

    def task(sequence, index, *arguments):
        if index and sequence is getattr(task, "learning", None):
            train = sequence._tasks._train
            train.inputs[train.labels < 2] = 77
        return make_task(sequence, index, *arguments)

    def learn(run, *arguments, learn=Run.learn):
        task.learning = run.sequence
        return learn(run, *arguments)

    patch.setattr(ClassSequence, "task", task)
    patch.setattr(Run, "learn", learn)


@pytest.mark.parametrize("name", [*INCREMENTAL, *SHIFT])
def test_a_method_resumes_spans_devices_exports_and_reports(name, home, one_block, monkeypatch):
    """Each workdir serves all methods of a protocol, so that they share what they can."""
    settings = config(name, home)
    whole, broken, alone = (home / f"{settings.protocol}-{part}" for part in "abc")
    run = spma_jax.run(settings, whole)["runs"][-1]
    assert (run_key(run)[1], run["devices"], run["precision"]) == (name, 2, "bfloat16")
    for shared in (*whole.glob("checkpoints/*/first"), *whole.glob("checkpoints/*/teacher")):
        for workdir in (broken, alone):
            shutil.copytree(shared, workdir / shared.relative_to(whole), dirs_exist_ok=True)
            shutil.copy(whole / "config.json", workdir)

    with monkeypatch.context() as patch:
        wipe_old_images(patch)
        if name not in FROZEN:
            tiny.signal_after(patch, 1)
            with pytest.raises(KeyboardInterrupt):
                spma_jax.run(settings, broken)
        spma_jax.run(settings, broken)
    # Only `joint` may notice that the old images are gone.
    with pytest.raises(AssertionError) if name == "joint" else contextlib.nullcontext():
        chex.assert_trees_all_equal(kept(whole, name), kept(broken, name))

    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    spma_jax.run(settings, alone)
    if name not in FROZEN:
        phase = f"seed7/{name}" if name in SHIFT else f"seed1/{name}/task2/network"
        lines, others = (tiny.logged(workdir, phase) for workdir in (whole, alone))
        assert others[0] == pytest.approx(lines[0], rel=0.02, abs=1e-4)
        assert others[-1]["total"] == pytest.approx(lines[-1]["total"], rel=0.02)
        assert all(lines[-1][term] > 0 for term in RETAINING.get(name, ()))

    # The model is told nothing but the pixels, and so cannot know an image's task.
    model = spma_jax.load_model(export(whole, home / f"{name}.model", f"--method={name}"))
    scores = np.asarray(model.predict(ARRAYS["x_test"]))
    assert np.isfinite(scores).all()
    accuracy = np.mean(scores.argmax(1) == ARRAYS["y_test"])
    assert accuracy == run["metrics"]["old_after" if name in SHIFT else "a_last"]
    assert {tables(pool([whole]))[table].rows[-1][0] for table in ("results", "cost")} == {name}


@pytest.mark.parametrize("name", ["pass", "ldc", "joint"])
def test_an_update_adds_classes_to_a_baseline(name, home, one_block, one_device, tmp_path, capsys):
    spma_jax.run(config(name, home), home / "incremental-c")
    model = export(home / "incremental-c", tmp_path / "model", f"--method={name}")
    more = {n: a + 4 if n.startswith("y") else 255 - a for n, a in ARRAYS.items()}
    np.savez(tmp_path / "more.npz", **more)
    update = "update", model, f"--data={tmp_path / 'more.npz'}", f"--output={tmp_path / 'new'}"
    if name != "ldc":
        assert command(*update, *["--config.rotation=False"] * (name == "pass")) == 2
        assert ("cannot go on" if name == "pass" else "the data lacks") in capsys.readouterr().err
    if name != "joint":
        assert command(*update) == 0
        old, new = (read_model_file(path).arrays for path in (model, tmp_path / "new"))
        assert new["memory.seen"].tolist() == [True] * 8
        means = new["memory.method.means"]
        assert np.array_equal(means[:4], old["memory.method.means"]) == (name == "pass")
        assert means[4:].any(1).all()
