"""What `spma_plus` adds: its optimiser, and anchors that move."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import spma_jax
from spma_jax.method import AdamW, Phase, ReplayStep
from spma_jax.methods import SpmaOg, SpmaPlus
from spma_jax.methods.spma import Anchors, Teaching
from tests import tiny


def test_a_falling_rate_rises_to_its_peak_and_falls_to_nothing():
    def rates(method):
        # Under a constant gradient, each of Adam's updates is the rate itself.
        optimizer = method.make_optimizer(Phase(AdamW(0.1), epochs=2, batch_size=1), steps=100)
        params, gradients = {"head": np.float32(0)}, {"head": np.float32(-1)}

        def step(state, _):
            return optimizer.update(gradients, state, params, epoch=0)[::-1]

        return np.asarray(jax.lax.scan(step, optimizer.init(params), length=100)[1]["head"])

    np.testing.assert_allclose(rates(SpmaOg()), 0.1, rtol=1e-4)
    expected = np.interp(np.arange(100), [-1, 5, 100], [0, 0.4, 0])
    np.testing.assert_allclose(rates(SpmaPlus(muon=False)), expected, rtol=1e-4)


def test_muon_evens_out_a_kernels_directions_and_leaves_dense_layers_to_adam():
    matrix = (np.random.RandomState(0).randn(36, 4) * [1, 1, 0.1, 0.1]).astype(np.float32)
    gradients = {"kernel": matrix.reshape(3, 3, 4, 4), "dense": matrix}
    optimizer = SpmaPlus(falling_rate=False).make_optimizer(Phase(AdamW(0.25), 1, 1), steps=1)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(gradients), gradients, epoch=0)
    kernel = np.reshape(updates["kernel"], (36, 4))
    assert np.linalg.cond(kernel) < 2 < 10 < np.linalg.cond(matrix)
    assert np.sqrt(np.mean(kernel**2)) == pytest.approx(0.2, rel=0.35)
    assert np.vdot(kernel, matrix) < 0
    np.testing.assert_allclose(updates["dense"] / updates["dense"].max(), -np.sign(matrix), 1e-3)


def test_each_anchor_moves_by_up_to_an_eighth_and_anew_in_each_step():
    memory, key = Teaching(None, Anchors(jnp.arange(256), 256, None)), jax.random.key(0)
    images = jnp.zeros((256, 16, 16, 1)).at[:, 8, 8].set(1)

    def places(index):
        draw = SpmaPlus(replay_batch_size=256).draw_replay(ReplayStep(256, index, key, key, memory))
        return np.argwhere(jax.vmap(draw.transform)(images, jnp.arange(256)))[:, 1:3] - 8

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
