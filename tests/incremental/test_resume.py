"""Stopped anywhere, an incremental run ends exactly as an unbroken one does."""

import itertools
import os

import chex
import pytest

import spma_jax
from spma_jax.storage import checkpoints
from tests import tiny

pytestmark = pytest.mark.slow

METHOD = "gatf@finetuned"
# The first task takes 8 steps. Each later one takes 8, and then 4 for its adapter.
STEPS = 32


def run(workdir):
    (entry,) = spma_jax.run(tiny.digits({"methods": METHOD}), workdir)["runs"]
    del entry["seconds"]
    phases = ("kept", "task3/network", "task3/adapter")
    arrays = [tiny.saved(workdir, f"seed1/{METHOD}/{phase}").arrays for phase in phases]
    logs = [tiny.logged(workdir, f"seed1/{METHOD}/task{n}/network") for n in (2, 3)]
    return arrays, (entry, logs)


def assert_same_outcome(outcome, other):
    chex.assert_trees_all_equal(outcome[0], other[0])
    assert outcome[1] == other[1]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


def test_a_checkpoint_holds_all_that_transport_needs(unbroken):
    kept, network, _ = unbroken[0]
    assert {f"memory.method.{name}" for name in ("means", "covariances", "counts")} < kept.keys()
    assert any(name.startswith("params.network.") for name in kept)  # the next task's old network
    for part in ("memory.anchor", "params.method.residual", "params.method.distiller"):
        assert any(name.startswith(f"{part}.") for name in network)


# In the first task and at its end; before and after a refresh; in an adapter; in the last task.
@pytest.mark.parametrize("steps", [3, 8, 12, 13, 17, 20, 27])
def test_a_signal_loses_no_step(steps, unbroken, tmp_path, monkeypatch, trained_phases):
    tiny.signal_after(monkeypatch, steps)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    assert_same_outcome(run(tmp_path), unbroken)
    assert len(trained_phases) == STEPS
    assert sorted(os.listdir(tmp_path / f"checkpoints/seed1/{METHOD}")) == ["kept", "task3"]


def test_a_crash_after_every_single_write(unbroken, tmp_path, monkeypatch, trained_phases):
    class Crash(BaseException):
        pass

    def then_crash(write):
        def crash(*arguments, **options):
            write(*arguments, **options)
            raise Crash

        return crash

    monkeypatch.setattr(checkpoints, "save", then_crash(checkpoints.save))
    delete = checkpoints.delete
    monkeypatch.setattr(checkpoints, "delete", lambda f: f.exists() and then_crash(delete)(f))
    for crashes in itertools.count():
        try:
            outcome = run(tmp_path)
            break
        except Crash:
            assert crashes < 20
    assert crashes == 9  # five phases, three tasks kept, and one pruned
    assert_same_outcome(outcome, unbroken)
    assert len(trained_phases) == STEPS
