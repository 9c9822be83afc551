"""However a run is stopped, repeating it ends exactly as an unbroken run does."""

import os
import signal
import subprocess
import sys

import chex
import jax
import pytest

import spma_jax
from spma_jax import cli
from tests import tiny
from tests.tiny import signal_after

pytestmark = pytest.mark.slow

PHASES = ("seed7/teacher", "seed7/spma")
# Keeping the best epoch gives the teacher state that changes between epochs.
CHANGES = {"teacher_holdout": 0.2}
TEACHER_STEPS = 15


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    spma_jax.run(tiny.config(CHANGES), workdir)
    return workdir


def train(workdir, changes=None):
    return cli.main(["train", *tiny.flags(workdir, CHANGES | (changes or {}))])


def assert_same_outcome(workdir, other):
    assert tiny.metrics(workdir) == tiny.metrics(other)
    for phase in PHASES:
        chex.assert_trees_all_equal(*(tiny.saved(w, phase).arrays for w in (workdir, other)))
        assert tiny.logged(workdir, phase) == tiny.logged(other, phase)


@pytest.mark.parametrize(
    ("steps", "number", "message"),
    [
        (7, signal.SIGTERM, "seed 7, teacher: resuming after step 7 of 15"),
        (10, signal.SIGINT, "seed 7, teacher: resuming after step 10 of 15"),
        (TEACHER_STEPS, signal.SIGTERM, "seed 7, teacher: trained already"),
        (TEACHER_STEPS + 8, signal.SIGINT, "seed 7, spma: resuming after step 8 of 18"),
        (TEACHER_STEPS + tiny.STEPS, signal.SIGTERM, "seed 7, spma: trained already"),
    ],
)
def test_a_signal_loses_no_step(
    steps, number, message, unbroken, tmp_path, monkeypatch, capsys, trained_phases
):
    signal_after(monkeypatch, steps, number)
    assert train(tmp_path) == 75
    assert len(trained_phases) == steps
    assert train(tmp_path) == 0
    assert message in capsys.readouterr().err
    assert len(trained_phases) == TEACHER_STEPS + tiny.STEPS
    assert_same_outcome(tmp_path, unbroken)


KILLED_DURING_A_SAVE = """
import os, signal, sys
from spma_jax import cli

def kill_before_the_commit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("seed7/spma/3"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_the_commit)
cli.main(sys.argv[1:])
"""


def test_kill_9_during_a_save(unbroken, tmp_path, capsys, monkeypatch):
    signal_after(monkeypatch, TEACHER_STEPS)
    train(tmp_path)
    flags = tiny.flags(tmp_path, CHANGES | {"checkpoint_seconds": 0})
    killed = subprocess.run([sys.executable, "-c", KILLED_DURING_A_SAVE, "train", *flags])
    assert killed.returncode == -signal.SIGKILL
    folder = tmp_path / "checkpoints/seed7/spma"
    assert sorted(os.listdir(folder)) == [".drafts", "1", "2"]

    assert train(tmp_path) == 0
    assert "seed 7, spma: resuming after step 2" in capsys.readouterr().err
    assert_same_outcome(tmp_path, unbroken)
    assert sorted(os.listdir(folder)) == [str(tiny.STEPS), "2"]


def test_a_checkpoint_resumes_on_another_device_count(unbroken, tmp_path, monkeypatch):
    signal_after(monkeypatch, TEACHER_STEPS + 4)
    assert train(tmp_path) == 75
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    assert train(tmp_path) == 0
    states = (tiny.saved(workdir, "seed7/spma").arrays for workdir in (tmp_path, unbroken))
    chex.assert_trees_all_close(*states, atol=1e-4, rtol=1e-4)


def test_only_added_seeds_and_methods_train(unbroken, tmp_path, trained_phases, capsys):
    train(tmp_path, {"methods": "plain_ft", "seeds": 8})
    train(tmp_path, {"methods": "plain_ft", "seeds": "7,8"})
    assert set(trained_phases[TEACHER_STEPS + tiny.STEPS :]) == {"seed7/teacher", "seed7/plain_ft"}
    trained_phases.clear()
    train(tmp_path, {"methods": "plain_ft,spma"})
    assert set(trained_phases) == {"seed7/spma"}
    assert tiny.metrics(tmp_path)[7, "spma"] == tiny.metrics(unbroken)[7, "spma"]
    assert len(tiny.metrics(tmp_path)) == 3

    trained_phases.clear()
    assert train(tmp_path) == 0
    assert not trained_phases
    assert "nothing to train" in capsys.readouterr().err


def test_divergence_names_the_term_and_keeps_the_last_good_checkpoint(
    tmp_path, capsys, monkeypatch
):
    signal_after(monkeypatch, TEACHER_STEPS + 1)
    assert train(tmp_path, {"learning_rate": 1e30}) == 75
    before = tiny.contents(tmp_path / "checkpoints/seed7/spma")
    assert train(tmp_path, {"learning_rate": 1e30, "checkpoint_seconds": 0}) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert "seed 7, spma diverged" in message
    assert "geometry is nan" in message
    assert "at step 2. Its checkpoint of step 1 is kept" in message
    assert tiny.contents(tmp_path / "checkpoints/seed7/spma") == before
    chex.assert_tree_all_finite(tiny.saved(tmp_path, "seed7/spma").arrays)


@pytest.mark.parametrize("prefix", ["", "teacher_"])
def test_divergence_in_a_phases_last_update_is_named(prefix, tmp_path, capsys):
    changes = {"batch_size": 128, f"{prefix}epochs": 1, f"{prefix}learning_rate": 1e30}
    assert train(tmp_path, changes | {"methods": "plain_ft"}) == 1
    culprit = "the teacher of seed 7" if prefix else "plain_ft"
    assert f"{culprit} has non-finite" in capsys.readouterr().err
