"""The compiled path: what is traced, what waits, and what the device count changes."""

import chex
import jax
import pytest

import spma_jax
from spma_jax.training import loop, programs, step
from tests import tiny


@pytest.mark.slow
def test_a_new_epoch_a_last_batch_or_a_new_seed_adds_no_trace(tmp_path, monkeypatch):
    traced, train_step = [], step.train_step

    def counting_step(objective, axis_name, *arguments, **named):
        traced.append((type(objective.traced.method).__name__, axis_name))
        return train_step(objective, axis_name, *arguments, **named)

    monkeypatch.setattr(step, "train_step", counting_step)
    programs._compiled.cache_clear()
    for devices in (2, 1):
        monkeypatch.setattr(jax, "local_device_count", lambda devices=devices: devices)
        spma_jax.run(tiny.config({"seeds": "7,8"}), tmp_path / str(devices))
    assert traced == [
        ("Method", "devices"),
        ("Spma", "devices"),
        ("Method", None),
        ("Spma", None),
    ]

    for phase in ("seed7/teacher", "seed8/spma"):
        one, two = (tiny.saved(tmp_path / devices, phase).arrays for devices in "12")
        chex.assert_trees_all_close(one, two, atol=1e-4, rtol=1e-4)


def test_a_further_seed_compiles_nothing_at_all(tmp_path, one_device, caplog):
    spma_jax.run(tiny.config(), tmp_path)
    with jax.log_compiles():
        spma_jax.run(tiny.config({"seeds": 8}), tmp_path)
        jax.jit(lambda x: x + 1)(0)
    messages = [record.message for record in caplog.records if "Compiling" in record.message]
    assert len(messages) == 1, messages


@pytest.mark.parametrize("devices", [1, 2])
def test_steps_take_nothing_from_the_host_and_donate_their_state(devices, tmp_path, monkeypatch):
    compile_step, donated = step.compiled_steps, []

    def guarded(objective, size):
        steps = compile_step(objective, size)

        def call(carry, *arguments):
            with jax.transfer_guard("disallow"):
                result = steps(carry, *arguments)
            donated.append(all(leaf.is_deleted() for leaf in jax.tree.leaves(carry.params)))
            return result

        return call

    monkeypatch.setattr(loop, "compiled_steps", guarded)
    monkeypatch.setattr(jax, "local_device_count", lambda: devices)
    spma_jax.run(tiny.config(), tmp_path)
    assert donated == [True] * 2 * tiny.STEPS
