"""What `spma_plus` adds: its optimiser, and anchors that move."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import spma_jax
from spma_jax.shift.methods import METHODS
from spma_jax.shift.methods.spma import Spma
from spma_jax.training.procedure import Step
from tests import tiny

PLUS = METHODS["spma_plus"]


def test_a_falling_rate_rises_to_its_peak_and_falls_to_nothing():
    def rates(preset):
        # Under a constant gradient, each of Adam's updates is the rate itself.
        optimizer = Spma(None, 0.1, 0.0, preset, None, 1, 2, steps=100).optimizer()

        def step(state, _):
            return optimizer.update(-1.0, state, 0.0)[::-1]

        return np.asarray(jax.lax.scan(step, optimizer.init(0.0), length=100)[1])

    np.testing.assert_allclose(rates(METHODS["spma_og"]), 0.1, rtol=1e-4)
    expected = np.interp(np.arange(100), [-1, 5, 100], [0, 0.4, 0])
    np.testing.assert_allclose(rates(replace(PLUS, muon=False)), expected, rtol=1e-4)


def test_muon_evens_out_a_kernels_directions_and_leaves_dense_layers_to_adam():
    matrix = (np.random.RandomState(0).randn(36, 4) * [1, 1, 0.1, 0.1]).astype(np.float32)
    gradients = {"kernel": matrix.reshape(3, 3, 4, 4), "dense": matrix}
    optimizer = Spma(None, 0.25, 0.0, replace(PLUS, falling_rate=False), None, 1, 1, 1).optimizer()
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(gradients), gradients)
    kernel = np.reshape(updates["kernel"], (36, 4))
    assert np.linalg.cond(kernel) < 2 < 10 < np.linalg.cond(matrix)
    assert np.sqrt(np.mean(kernel**2)) == pytest.approx(0.2, rel=0.35)
    assert np.vdot(kernel, matrix) < 0
    np.testing.assert_allclose(updates["dense"] / updates["dense"].max(), -np.sign(matrix), 1e-3)


def test_each_anchor_moves_by_up_to_an_eighth_and_anew_in_each_step():
    student = Spma(None, 0.1, 0.0, PLUS, None, anchor_batch_size=256, epochs=1, steps=2)
    images = jnp.zeros((256, 16, 16, 1)).at[:, 8, 8].set(1)

    def places(index):
        step = Step(None, None, None, index, 0, key := jax.random.key(0), None)
        return np.argwhere(student._jittered(images, step, key))[:, 1:3] - 8

    assert {*map(tuple, places(0))} == {(y, x) for y in range(-2, 3) for x in range(-2, 3)}
    assert (places(0) != places(1)).any()


@pytest.mark.slow
def test_the_teacher_sees_the_moved_anchors_on_any_devices_and_through_a_stop(
    tmp_path, one_block, monkeypatch
):
    np.savez(tmp_path / "images.npz", **tiny.image_arrays(per_class=15))
    changes = {"data.source": tmp_path / "images.npz", "model.backbone": "resnet18"}
    changes |= {"methods": "spma_plus", "model.width": 4, "teacher_learning_rate": 0.02}
    spma_jax.run(tiny.config(changes), tmp_path / "two")
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        tiny.signal_after(patch, 13)
        spma_jax.run(tiny.config(changes), tmp_path / "one")
    assert tiny.saved(tmp_path / "one", "seed7/spma_plus").step == 4
    still = "spma_plus@anchor_jitter=0"
    spma_jax.run(tiny.config(changes | {"methods": f"spma_plus,{still}"}), tmp_path / "one")

    one, two = (tiny.logged(tmp_path / name, "seed7/spma_plus") for name in ("one", "two"))
    totals = ([line["total"] for line in lines] for lines in (one, two))
    chex.assert_trees_all_close(*totals, rtol=1e-3)
    # The student starts as the teacher, so stored outputs in place of fresh ones would show here.
    assert abs(one[0]["geometry"]) + abs(one[0]["distillation"]) < 1e-6
    assert one[-1]["distillation"] > 1e-5
    assert (
        abs(one[0]["anchor"] - tiny.logged(tmp_path / "one", f"seed7/{still}")[0]["anchor"]) > 1e-5
    )
