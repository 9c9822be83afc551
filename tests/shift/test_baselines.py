"""The baselines that store nothing, the choice of layer, and the search of an old index."""

import chex
import jax
import numpy as np
import pytest

import spma_jax
from spma_jax.experiment.shift import evaluation
from spma_jax.method import AdamW, Phase
from spma_jax.methods import LpFt
from tests import tiny

WEIGHTS = ("params.", "memory.head.")


def test_lp_ft_moves_the_head_alone_and_then_all():
    optimizer = LpFt().make_optimizer(Phase(AdamW(0.1), epochs=2, batch_size=1), steps=4)
    params = {"head": np.float32(0), "network": np.float32(0)}

    def step(state, _):
        return optimizer.update(dict.fromkeys(params, np.float32(-1)), state, params, epoch=0)[::-1]

    moves = jax.lax.scan(step, optimizer.init(params), length=4)[1]
    expected = [[1, 1, 0.1, 0.1], [0, 0, 0.1, 0.1]]
    np.testing.assert_allclose([moves["head"], moves["network"]], expected, rtol=1e-4)


@pytest.mark.slow
def test_wise_ft_blends_and_l2_sp_stays_near(tmp_path):
    spma_jax.run(
        tiny.config({"methods": "plain_ft,wise_ft@teacher_share=0.25,l2_sp@l2_sp=30"}), tmp_path
    )
    start, plain, blend, held = (
        np.concatenate([a.ravel() for n, a in sorted(arrays.items()) if n.startswith(WEIGHTS)])
        for name in ("teacher", "plain_ft", "wise_ft@teacher_share=0.25", "l2_sp@l2_sp=30")
        for arrays in [tiny.saved(tmp_path, f"seed7/{name}-kept").arrays]
    )
    np.testing.assert_allclose(blend, 0.25 * start + 0.75 * plain, atol=1e-6)
    assert np.linalg.norm(held - start) < np.linalg.norm(plain - start) / 2
    last = tiny.logged(tmp_path, "seed7/l2_sp@l2_sp=30")[-1]
    assert last["total"] == pytest.approx(last["new"] + 30 * last["l2_sp"])
    assert last["l2_sp"] == pytest.approx(np.square(held - start).sum() / 2, rel=0.3)


@pytest.mark.slow
def test_the_backbones_own_layer_can_be_kept(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import jax, spma_jax\nclass Mine(spma_jax.Method):\n    def loss(self, batch):\n"
        "        gap = abs(batch.network.logits(batch.features) - batch.logits).max()\n"
        "        return super().loss(batch) | {'gap': jax.lax.stop_gradient(gap)}\n"
    )
    wide = "spma@model.feature_layer=backbone"
    own = f"{tmp_path}/mine.py:Mine@model.feature_layer=backbone"
    spma_jax.run(tiny.config({"methods": f"spma,{wide},{own}"}), workdir := tmp_path / "run")
    models = [spma_jax.export(workdir, method=name) for name in ("spma", wide)]
    rows = np.zeros((2, *models[0]._loaded.file.input_shape), np.float32)
    chex.assert_shape([model.features(rows) for model in models], [(2, 8), (2, 16)])
    assert tiny.logged(workdir, "seed7/mine.py:Mine@model.feature_layer=backbone")[-1]["gap"] < 1e-5


def test_recall_is_by_angle_and_can_leave_a_querys_own_image_out(monkeypatch):
    monkeypatch.setattr(evaluation, "_QUERIES_AT_ONCE", 3)
    gallery, labels = np.array([[9, 0], [1, 0.2], [0, 1], [1, 0.9]]), np.array([0, 0, 1, 1])

    def recall(queries, leave_one_out):
        return evaluation.recall_at_1(queries, labels, gallery, labels, leave_one_out=leave_one_out)

    assert recall(3 * gallery, False) == 1
    assert recall(gallery, True) == 0.75
    assert recall(gallery[:, ::-1], False) == 0.25
