"""The forms of a transformer's block. On a GPU, bfloat16 takes cuDNN's attention."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spma_jax.networks import transformer_parts, vit
from spma_jax.networks.layers import Training
from spma_jax.settings.run import ModelSettings


@pytest.mark.parametrize("queries", [1, 197])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_attention_and_its_gradients_are_jaxs(queries, dtype, tolerance):
    query, key, value, cotangent = np.random.RandomState(0).normal(size=(4, 2, 197, 3, 64))

    def with_gradients(attention, dtype):
        parts = (jnp.asarray(part, dtype) for part in (query[:, :queries], key, value))
        mixed, backward = jax.vjp(attention, *parts)
        found = mixed, backward(jnp.asarray(cotangent[:, :queries], dtype))
        return jax.tree.map(lambda array: array.astype("float32"), found)

    with jax.default_matmul_precision("highest"):
        expected = with_gradients(jax.nn.dot_product_attention, "float32")
        found = jax.jit(with_gradients, static_argnums=(0, 1))(transformer_parts.attention, dtype)
    chex.assert_trees_all_close(found, expected, atol=tolerance)


def test_the_token_that_pads_for_cudnn_changes_nothing():
    parts = np.random.RandomState(0).normal(size=(3, 2, 5, 3, 8)).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        found, expected = (
            transformer_parts._fused_attention("xla", *parts),
            transformer_parts.attention_by_head(*parts),
        )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_large_batch_recomputes_its_blocks_for_the_same_gradients(monkeypatch):
    module = vit.ViT(ModelSettings(width=8, heads=2, depth=3, patch_size=2, trainable="adapter"))
    images, key = np.random.RandomState(0).rand(4, 8, 8, 3).astype("f"), jax.random.key(0)
    shapes, rng = jax.eval_shape(module.init, key, images), np.random.RandomState(1)
    variables = jax.tree.map(lambda like: np.float32(rng.normal(0, 0.3, like.shape)), shapes)

    def gradients_and_saved_values():
        def loss(variables):
            training = Training(np.ones(4, bool))
            return jnp.sin(module.apply(variables, images, training, rngs={"dropout": key})).sum()

        saved = jax.eval_shape(lambda variables: jax.vjp(loss, variables)[1], variables)
        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.grad(loss))(variables), sum(a.size for a in jax.tree.leaves(saved))

    expected, usually_saved = gradients_and_saved_values()
    monkeypatch.setattr(vit, "_MOST_VALUES_SAVED", 0)
    found, saved = gradients_and_saved_values()
    chex.assert_trees_all_close(found, expected, atol=1e-5)
    assert saved < usually_saved / 3
