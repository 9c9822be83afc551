"""Several steps in one dispatch, as on an accelerator, change nothing but the number of calls."""

import collections
import logging
import math
import types

import chex
import jax
import numpy as np
import pytest

import spma_jax
from spma_jax.data.dataset import Dataset
from spma_jax.training import dispatch, loop
from spma_jax.training.dispatch import dispatch_length, dispatches, epoch_batches
from spma_jax.training.task import Task
from tests import tiny

pytestmark = pytest.mark.slow


def task_of(rows, epochs):
    data = Dataset(None, np.zeros(rows[-1] + 1), None, None)
    return Task(data, rows, np.uint32(1), epochs=epochs, batch_size=4)


TASK = task_of(np.arange(1, 12), epochs=3)
PHASES = {
    "ribbon_shift": ("seed7/teacher", "seed7/spma"),
    "digits_incremental": ("seed1/gatf/task3/network",),
}


@pytest.fixture(autouse=True)
def full_float32():
    with jax.default_matmul_precision("highest"):
        yield


def test_an_epoch_takes_each_row_once_in_a_new_order():
    first, second = (epoch_batches(TASK, epoch) for epoch in (0, 1))
    assert first.shape == (3, 4)
    assert first[-1, -1] == -1
    assert sorted(first.flat) == sorted(second.flat) == [-1, *range(1, 12)]
    assert (first != second).any()


def test_dispatches_cross_epochs_and_the_last_is_padded():
    first, last = dispatches(TASK, 2, 8, 4)
    every = np.concatenate([epoch_batches(TASK, epoch) for epoch in range(3)])
    assert np.concatenate([first.batch, last.batch[:2]]).tolist() == every[2:8].tolist()
    assert (first.step.tolist(), first.epoch.tolist()) == ([2, 3, 4, 5], [0, 1, 1, 1])
    assert (last.batch[2:] == -1).all()


@pytest.mark.parametrize(("backend", "expected"), [("cpu", 1), ("gpu", 10), ("tpu", 10)])
def test_only_an_accelerator_takes_several_steps_unasked(backend, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    long = task_of(np.arange(400), epochs=1)
    assert (dispatch_length(long, 0), dispatch_length(long, 7)) == (expected, 7)
    assert dispatch_length(TASK, 7) == TASK.steps_per_epoch


def assert_same_run(workdir, other, phases):
    close = 1e-4 if jax.default_backend() == "cpu" else 1e-2  # A GPU's sums have no fixed order.
    for phase in phases:
        chex.assert_trees_all_close(
            *(tiny.saved(w, phase).arrays for w in (workdir, other)), atol=close, rtol=close
        )
        chex.assert_trees_all_close(*(tiny.logged(w, phase) for w in (workdir, other)), atol=close)


@pytest.mark.parametrize("name", PHASES)
def test_results_logs_and_resuming_do_not_depend_on_the_steps_in_a_dispatch(
    name, tmp_path, monkeypatch
):
    def run(folder, length):
        spma_jax.run(tiny.config({"steps_per_dispatch": length}, name), tmp_path / folder)

    run("one", 1)
    run("many", 5)
    assert_same_run(tmp_path / "one", tmp_path / "many", PHASES[name])
    # It stops inside what would be a longer dispatch, and then at the end of one.
    for length, steps in ((1, 7), (5, 2)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            tiny.signal_after(patch, steps)
            run("mixed", length)
    run("mixed", 1)
    assert_same_run(tmp_path / "one", tmp_path / "mixed", PHASES[name])


def test_a_resnet_trains_alike_in_a_loop(tmp_path, one_block):
    np.savez(tmp_path / "images.npz", **tiny.image_arrays(per_class=12, classes=4))
    fields = {"data.source": tmp_path / "images.npz", "data.num_classes": 4, "num_tasks": 2}
    fields |= {"model.backbone": "resnet18", "model.width": 6, "precision": "float32"}
    fields |= {"batch_size": 8, "epochs": 2, "transport.refreshes": 1}
    for length in (1, 3):
        spma_jax.run(tiny.digits(fields | {"steps_per_dispatch": length}), tmp_path / str(length))
    assert_same_run(tmp_path / "1", tmp_path / "3", ["seed1/gatf/task2/network"])


@pytest.mark.parametrize("length", [1, 5])
def test_a_non_finite_step_is_named_inside_a_dispatch(length, tmp_path):
    config = tiny.config({"steps_per_dispatch": length, "learning_rate": 1e30})
    with pytest.raises(FloatingPointError, match=r"seed 7, spma diverged: .* at step 2\. It saved"):
        spma_jax.run(config, tmp_path)


def costs(workdir, monkeypatch, caplog, **changes):
    """Of a GATF run. A round trip is a read for which the devices must finish all their work."""
    counts, queue = collections.Counter(), []
    compile_steps, array = loop.compiled_steps, type(jax.numpy.zeros(()))

    def counted_steps(*key):
        steps = compile_steps(*key)

        def counted_dispatch(*arguments):
            carry, terms = steps(*arguments)
            counts["dispatches"] += 1
            queue.append(terms)
            return carry, terms

        return counted_dispatch

    def counted(read):
        def counted_read(tree, *arguments, **named):
            arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
            earlier = set(map(id, jax.tree.leaves(queue[-4:-1])))
            is_outermost = not counts["open reads"]
            counts["round trips"] += is_outermost and not earlier >= set(map(id, arrays))
            counts["open reads"] += 1
            result = read(tree, *arguments, **named)
            counts["open reads"] -= 1
            return result

        return counted_read

    rows = np.random.RandomState(0).normal(size=(400, 6)).astype(np.float32)
    labels, source = np.arange(400) % 20, workdir.with_suffix(".npz")
    np.savez(source, x_train=rows, y_train=labels, x_test=rows[:60], y_test=labels[:60])
    fields = {"data.source": source, "data.num_classes": 20, "steps_per_dispatch": 3}
    jax.clear_caches()
    caplog.clear()
    with monkeypatch.context() as patch, jax.log_compiles(), caplog.at_level(logging.WARNING):
        patch.setattr(loop, "compiled_steps", counted_steps)
        for owner, names in (
            (jax, ("device_get", "block_until_ready")),
            (np, ("asarray", "array")),
            (array, ("block_until_ready", "item", "__float__", "__int__", "__bool__")),
        ):
            for name in names:
                patch.setattr(owner, name, counted(getattr(owner, name)))
        spma_jax.run(tiny.digits(fields | {"diagnostics": False} | changes), workdir)
    counts["compilations"] = sum("Compiling" in record.message for record in caplog.records)
    return counts


def test_round_trips_grow_not_with_steps_and_compilations_not_with_tasks(
    tmp_path, monkeypatch, caplog, one_device
):
    monkeypatch.setattr(dispatch, "_QUICK_SECONDS", math.inf)
    short = costs(tmp_path / "short", monkeypatch, caplog, num_tasks=10, epochs=4)
    long = costs(tmp_path / "long", monkeypatch, caplog, num_tasks=10, epochs=24)
    few = costs(tmp_path / "few", monkeypatch, caplog, num_tasks=4, epochs=4)
    assert long["dispatches"] > 3 * short["dispatches"]
    assert 0 < long["round trips"] == short["round trips"] <= 30 * 10
    assert 0 < long["compilations"] == short["compilations"] == few["compilations"]


@pytest.mark.parametrize(("seconds", "saves_in_a_phase"), [(1e9, 0), (0, tiny.STEPS - 1)])
def test_freed_memory_is_returned_at_each_save_and_not_at_each_step(
    seconds, saves_in_a_phase, tmp_path, monkeypatch
):
    returns = []
    monkeypatch.setattr(loop, "return_freed_memory", lambda: returns.append(None))
    spma_jax.run(tiny.config({"checkpoint_seconds": seconds, "steps_per_dispatch": 1}), tmp_path)
    # The teacher and the student also return it at their start, first step and end.
    assert len(returns) == 2 * (3 + saves_in_a_phase)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU")
def test_the_loop_waits_for_each_slow_step_on_a_cpu(tmp_path, monkeypatch, caplog, one_device):
    monkeypatch.setattr(dispatch, "_QUICK_SECONDS", -1)
    counts = costs(tmp_path / "run", monkeypatch, caplog, num_tasks=2, epochs=100)
    assert counts["round trips"] > counts["dispatches"] > 100


@pytest.mark.parametrize(
    ("backend", "seconds", "waits"), [("cpu", 5, 20), ("cpu", 0.001, 2), ("gpu", 5, 0)]
)
def test_only_a_cpus_slow_dispatches_are_not_queued(backend, seconds, waits, monkeypatch):
    waited = []  # The clock runs only while the host waits.
    clock = types.SimpleNamespace(monotonic=lambda: seconds * len(waited))
    monkeypatch.setattr(dispatch, "time", clock)
    monkeypatch.setattr(jax, "block_until_ready", waited.append)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    throttle = dispatch.Throttle()
    for step in range(20):
        throttle.before_dispatch(step)
    assert waited == [*range(waits)]
