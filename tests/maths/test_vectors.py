"""The maths against the outputs of the SPMA authors' code, converted to the paper's score."""

import functools
from pathlib import Path

import chex
import jax
import numpy as np
from absl.testing import parameterized

from spma_jax import charts, losses, metrics
from spma_jax.data.augment import image_ops
from spma_jax.settings.shift import ImageShift
from tests.maths.cases import assert_close

V = dict(np.load(Path(__file__).parents[1] / "vectors" / "spma_vectors.npz"))
variants = chex.variants(without_jit=True, with_jit=True, with_pmap=True)
fit = functools.partial(
    charts.fit_charts, num_charts=5, rank=int(V["max_rank"]), eps=float(V["eps"])
)


def paper_score(score):
    return 2 * score - np.log(2 * np.pi)


def low_rank(memory):
    return np.einsum("kdr,kr,ker->kde", memory.bases, memory.variances, memory.bases)


STORED = charts.ChartMemory(
    means=V["chart_mu"],
    bases=V["chart_U"],
    variances=V["chart_lam"],
    noise_variances=V["chart_sigma2"],
    ranks=V["chart_rank"],
    counts=np.bincount(V["fit_labels"]),
    tangent_quantiles=np.stack([V["chart_t50"], V["chart_t95"]], 1),
    normal_quantiles=np.stack([V["chart_e50"], V["chart_e95"]], 1),
    score_quantiles=paper_score(np.stack([V["chart_q50"], V["chart_q95"]])),
)
Z0 = V["z_teacher"]
# The vectors' key: the student's input, the loss, and the factor from their scale to ours.
LOSSES = {
    "kd": (
        "logits_student",
        lambda x: losses.distillation_loss(x, V["logits_teacher"], temperature=float(V["kd_T"])),
        1,
    ),
    "geo": ("z_student", lambda z: losses.geometry_loss(z, Z0), 1),
    "geo_dup": ("z_dup", lambda z: losses.geometry_loss(z, Z0[:8]), 1),
    "smooth": (
        "z_student",
        lambda z: losses.smoothness_loss(
            z, Z0, num_neighbors=int(V["knn_k"]), temperature=float(V["tau_s"])
        ),
        1,
    ),
    "chart": (
        "z_student",
        lambda z: losses.chart_loss(z, Z0, STORED, temperature=2 * float(V["tau_c"])),
        4,
    ),
    "cont": ("z_new", lambda z: losses.continuation_loss(z, STORED), 1),
    "support": ("z_new", lambda z: losses.support_loss(z, STORED), 2),
    "support_strict": ("z_new", lambda z: losses.support_loss(z, STORED, strict=True), 2),
}


class VectorsTest(chex.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64(True))

    @variants
    @parameterized.parameters(*LOSSES)
    def test_loss_and_gradient(self, key):
        student, loss, factor = LOSSES[key]
        value, gradient = self.variant(jax.value_and_grad(loss))(V[student])
        assert_close(value, factor * V[f"loss_{key}"], 1e-8)
        assert_close(gradient, factor * V[f"grad_{key}"], 1e-8)

    @variants
    def test_fit(self):
        memory = self.variant(fit)(V["fit_z"], V["fit_labels"])
        for field in ("means", "noise_variances", "normal_quantiles", "score_quantiles"):
            assert_close(getattr(memory, field), getattr(STORED, field))
        assert_close(low_rank(memory), low_rank(STORED))
        # Chart 3 has three rows, and we drop the arbitrary third direction that they keep.
        np.testing.assert_array_equal(memory.ranks, STORED.ranks - [0, 0, 0, 1, 0])
        rescaled = STORED.tangent_quantiles * np.array([[1], [1], [1], [3 / 2], [1]])
        assert_close(memory.tangent_quantiles, rescaled)

    @variants
    def test_scores_and_probabilities(self):
        scores = self.variant(charts.chart_scores)(V["z_new"], STORED)
        np.testing.assert_allclose(scores, paper_score(V["scores_new"]), rtol=1e-8)
        probabilities = self.variant(charts.chart_probabilities)(V["z_new"], STORED)
        assert_close(probabilities, jax.nn.softmax(-V["scores_new"] / V["tau_c"]), 1e-8)

    @variants
    def test_metrics(self):
        assert_close(self.variant(metrics.linear_cka)(Z0, V["z_student"]), V["cka"], 1e-8)
        correlation = self.variant(metrics.pairwise_distance_correlation)(Z0, V["z_student"])
        assert_close(correlation, V["dist_corr"], 1e-8)
        assert_close(self.variant(metrics.support_inclusion)(V["z_new"], STORED), V["support_in"])

    def test_replay_set(self):
        rows = charts.select_anchors(V["fit_z"], STORED, budget=int(V["replay_budget"]))
        np.testing.assert_array_equal(rows, V["replay_indices"])

    @variants
    def test_image_shift(self):
        shift = ImageShift(noise=0.0)
        warp = jax.vmap(lambda image: image_ops.warp(image, shift))
        whole = jax.vmap(lambda image: image_ops.shift_image(jax.random.key(0), image, shift))
        assert_close(self.variant(warp)(V["img_in"]), V["img_warped"])
        assert_close(self.variant(whole)(V["img_in"]), V["img_shifted"])
