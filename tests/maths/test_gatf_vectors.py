"""The maths against the outputs of the GATF authors' code, and SciPy's for the paper's anchor."""

import functools
from pathlib import Path

import chex
import jax
import numpy as np
from absl.testing import parameterized

from spma_jax import gaussians, losses, transport
from spma_jax.model.learning.objective import quarter_turns
from tests.maths.cases import assert_close

V = dict(np.load(Path(__file__).parents[1] / "vectors" / "gatf_vectors.npz"))
variants = chex.variants(without_jit=True, with_jit=True, with_pmap=True)
TOLERANCE = 1e-4


class GatfVectorsTest(chex.TestCase):
    @variants
    @parameterized.parameters(("ridge", "aga"), ("sylvester", "syl"))
    def test_anchor(self, solver, prefix):
        fit = functools.partial(transport.fit_anchor, rho=float(V["aga_rho"]), solver=solver)
        anchor = self.variant(fit)(V["aga_z_old"], V["aga_z_new"])
        matrix, bias = V[f"{prefix}_P_full"], V[f"{prefix}_b_full"]
        assert_close(anchor.matrix, matrix, TOLERANCE)
        # The bias offsets the matrix's rounding error, so only their sum is precise in float32.
        assert_close(anchor(V["aga_z_old"]), V["aga_z_old"] @ matrix + bias, TOLERANCE)
        assert np.abs(V["aga_P_full"] - V["syl_P_full"]).max() > 10 * TOLERANCE

    @variants
    def test_sylvester_with_a_diagonal_metric(self):
        solve = functools.partial(transport.solve_psd_sylvester, rho=float(V["aga_rho"]))
        diagonal = np.diag(np.diag(V["aga_cov_new"]))
        matrix = self.variant(solve)(V["aga_cov_old"], diagonal, V["aga_cross"])
        assert_close(matrix, V["syl_P_diag"], TOLERANCE)

    @variants
    def test_moving_average(self):
        fresh = transport.fit_anchor(V["ema_z_old"], V["ema_z_new"], solver="ridge")
        update = functools.partial(transport.update_anchor, momentum=float(V["ema_m"]))
        anchor = self.variant(update)(transport.AffineMap(V["aga_P_diag"], V["aga_b_diag"]), fresh)
        assert_close(anchor.matrix, V["ema_P"], TOLERANCE)
        assert_close(anchor.bias, V["ema_b"], TOLERANCE)

    @variants
    def test_anti_collapse(self):
        loss = functools.partial(losses.anti_collapse_loss, beta=float(V["ac_beta"]))
        value, gradient = self.variant(jax.value_and_grad(loss))(V["ac_z"])
        assert_close(value, V["ac_loss"], TOLERANCE)
        assert_close(gradient, V["ac_grad"], TOLERANCE)

    @variants
    def test_cosine_gram(self):
        function = self.variant(jax.value_and_grad(losses.cosine_gram_loss))
        value, gradient = function(V["pw_hat"], V["pw_ref"])
        assert_close(value, V["pw_loss"], TOLERANCE)
        assert_close(gradient, V["pw_grad_hat"], TOLERANCE)

    @variants
    @parameterized.parameters((True, ""), (False, "_raw"))
    def test_classifier(self, normalize, suffix):
        fit = functools.partial(gaussians.fit_gaussians, num_classes=5)
        classes = self.variant(fit)(V["cls_feats"].reshape(-1, 8), np.repeat(np.arange(5), 24))
        assert_close(classes.means, V["cls_means"], TOLERANCE)
        assert_close(classes.covariances, V["cls_covs"], TOLERANCE)
        measure = functools.partial(
            gaussians.class_distances, shrinkage=float(V["cls_shrink"]), normalize=normalize
        )
        distances = self.variant(measure)(V["cls_query"], classes)
        assert_close(distances, V[f"cls_dist{suffix}"], TOLERANCE)
        np.testing.assert_array_equal(distances.argmin(1), V[f"cls_pred{suffix}"])

    def test_rotation(self):
        images, labels = quarter_turns(V["rot_images"], V["rot_labels"], int(V["rot_classes"]))
        np.testing.assert_array_equal(images, V["rot_images_out"])
        np.testing.assert_array_equal(labels, V["rot_labels_out"])
