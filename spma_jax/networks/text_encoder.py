"""A sentence encoder of the BERT family (Devlin et al., 2019; Reimers and Gurevych, 2019)."""

import functools
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import VariableDict

from spma_jax._maths.rows import unit_rows
from spma_jax.networks.layers import Training
from spma_jax.networks.transformer_parts import ACTIVATIONS, attention_by_head, layer_norm
from spma_jax.settings.run import ModelSettings

# The collection with the bytes of tokenizer.json, which so go wherever the weights are stored.
TOKENIZER = "tokenizer"


class TextEncoder(nn.Module):
    """Maps (n, tokens) ids, whose trailing zeros are padding, to (n, d) features."""

    model: ModelSettings

    def __call__(self, ids: jax.Array, training: Training | None = None) -> jax.Array:
        places = jnp.arange(ids.shape[1])
        last = jnp.where(ids != 0, places, 0).max(1, keepdims=True)
        return self.packed(ids.astype(jnp.int32), jnp.where(places <= last, places, 0))[:, 0]

    @nn.compact
    def packed(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        """Encodes rows that hold several texts, each of which begins at a position of 0.

        Returns (n, tokens, d) values, with each text's features at its first token.
        """
        model, text, normal = self.model, self.model.text, nn.initializers.normal(0.02)
        if self.is_initializing():
            self.variable(TOKENIZER, "json", jnp.zeros, text.tokenizer_bytes, "uint8")
        words = self.param("words", normal, (text.vocabulary, model.width), "float32")
        places = self.param("positions", normal, (text.max_tokens, model.width), "float32")
        segment = self.param("segment", normal, (model.width,), "float32")
        tokens = jnp.take(words, ids, 0, mode="clip") + jnp.take(places, positions, 0, mode="clip")
        tokens = layer_norm(model, "norm")(tokens + segment)
        starts = jnp.arange(ids.shape[1]) - positions  # Each padding token is a text by itself.
        is_same_text = starts[:, :, None] == starts[:, None, :]
        with jax.default_matmul_precision("highest"):  # A head is fitted to these very values.
            for name in (f"block{index}" for index in range(model.depth)):
                block = _Block(model, parent=None)
                if self.is_initializing():
                    fresh = _fresh_block(block, self.make_rng("params"))
                    self.put_variable("params", name, fresh["params"])
                tokens = _applied_block(
                    block, self.get_variable("params", name), tokens, is_same_text
                )
            if model.pooling == "mean":
                shares = is_same_text.astype(jnp.float32)
                tokens = shares @ tokens / shares.sum(2, keepdims=True)
        return unit_rows(tokens) if text.unit_length else tokens


class _Block(nn.Module):
    model: ModelSettings

    @nn.compact
    def __call__(self, tokens: jax.Array, is_same_text: jax.Array) -> jax.Array:
        model = self.model
        query, key, value = (
            nn.Dense(model.width, name=name)(tokens).reshape(*tokens.shape[:2], model.heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = attention_by_head(query, key, value, is_same_text).reshape(tokens.shape)
        tokens = layer_norm(model, "norm1")(tokens + nn.Dense(model.width, name="output")(mixed))
        hidden = ACTIVATIONS[model.activation](nn.Dense(4 * model.width, name="expand")(tokens))
        return layer_norm(model, "norm2")(tokens + nn.Dense(model.width, name="contract")(hidden))


# Jitted, so that JAX traces one block for all.
@functools.partial(jax.jit, static_argnums=0)
def _fresh_block(block: _Block, key: jax.Array) -> VariableDict:
    return block.init(key, jnp.zeros((1, 1, block.model.width), "f"), jnp.ones((1, 1, 1), bool))


@functools.partial(jax.jit, static_argnums=0)
def _applied_block(block: _Block, params: VariableDict, *arguments: jax.Array) -> jax.Array:
    return cast(jax.Array, block.apply({"params": params}, *arguments))
