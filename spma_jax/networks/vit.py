"""The vision transformer of ViT and DINOv2, with optional LoRA or AdaptFormer weights."""

import functools
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import VariableDict

from spma_jax.networks.layers import Training
from spma_jax.networks.transformer_parts import ACTIVATIONS, attention, is_symbolic, layer_norm
from spma_jax.settings.run import ModelSettings

# The collection of the added weights, which train while "params" stays frozen.
ADAPTERS = "adapters"

_ADAPTER_SCALE, _ADAPTER_DROPOUT = 0.1, 0.1
_UNIFORM_FAN_IN = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
# Past so many values in all blocks' inputs, what the gradient needs would take about 8 GB.
_MOST_VALUES_SAVED = 2**26


class ViT(nn.Module):
    """Maps NHWC images to pooled float32 features. Matrix products are in `dtype`."""

    model: ModelSettings
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: jax.Array, training: Training | None = None) -> jax.Array:
        model, normal = self.model, nn.initializers.normal(0.02)
        patches = _patches(images, model.patch_size)
        tokens = nn.Dense(model.width, dtype=self.dtype, name="patches")(patches)
        first = self.param("class_token", normal, (model.width,), "float32")
        tokens = jnp.concatenate(
            [jnp.broadcast_to(first, (images.shape[0], 1, model.width)), tokens], axis=1
        )
        tokens += self.param("positions", normal, tokens.shape[1:], "float32")
        for index in range(model.depth):
            # Nothing reads the last block's other tokens, so it computes only the first.
            is_last = index == model.depth - 1 and model.pooling == "token"
            outputs = 1 if is_last else tokens.shape[1]
            tokens = self._block(f"block{index}", tokens, outputs, training is not None)
        if model.pooling == "mean":
            return layer_norm(model, "norm")(tokens[:, 1:]).mean(1)
        return layer_norm(model, "norm")(tokens[:, 0])

    def _block(self, name: str, tokens: jax.Array, outputs: int, trains: bool) -> jax.Array:
        """Calls a `Block` as a jitted function, so that JAX traces one block for all."""
        block = Block(self.model, self.dtype, parent=None)
        if self.is_initializing():
            for collection, fresh in _fresh_block(block, self.make_rng("params")).items():
                self.put_variable(collection, name, fresh)
        held = (each for each in ("params", ADAPTERS) if self.has_variable(each, name))
        variables: VariableDict = {
            collection: self.get_variable(collection, name) for collection in held
        }
        drops_out = trains and self.model.trainable == "adapter"
        key = self.make_rng("dropout") if drops_out else None
        is_large = not is_symbolic(tokens) and tokens.size * self.model.depth > _MOST_VALUES_SAVED
        return (_recomputed_block if is_large else _applied_block)(
            block, outputs, variables, tokens, key
        )


class Block(nn.Module):
    model: ModelSettings
    dtype: str

    @nn.compact
    def __call__(self, tokens: jax.Array, outputs: int, dropout_key: jax.Array | None) -> jax.Array:
        """Returns the first `outputs` of the (n, tokens, d) tokens, after attention and the MLP."""
        model = self.model
        attended = self._attention(layer_norm(model, "norm1")(tokens), outputs)
        tokens = tokens[:, :outputs] + self._scaled("scale1", attended)
        hidden = self._dense("expand", 4 * model.width, layer_norm(model, "norm2")(tokens))
        mixed = self._dense("contract", model.width, ACTIVATIONS[model.activation](hidden))
        adapted = self._adapter(tokens, dropout_key) if model.trainable == "adapter" else 0
        return tokens + self._scaled("scale2", mixed) + adapted

    def _attention(self, tokens: jax.Array, outputs: int) -> jax.Array:
        def heads(name: str, rows: jax.Array) -> jax.Array:
            projected = self._dense(name, self.model.width, rows)
            if self.model.trainable == "lora" and name != "key":
                low_rank = self._added(name, self.model.lora_rank)
                projected += rows.astype(self.dtype) @ low_rank["down"] @ low_rank["up"]
            return projected.reshape(*rows.shape[:2], self.model.heads, -1)

        parts = heads("query", tokens[:, :outputs]), heads("key", tokens), heads("value", tokens)
        mixed = attention(*parts)
        return self._dense("output", self.model.width, mixed.reshape(*mixed.shape[:2], -1))

    def _adapter(self, tokens: jax.Array, key: jax.Array | None) -> jax.Array:
        weights = self._added("adapter", self.model.adapter_width, biases=True)
        hidden = nn.relu(tokens.astype(self.dtype) @ weights["down"] + weights["down_bias"])
        hidden = nn.Dropout(_ADAPTER_DROPOUT, deterministic=key is None)(hidden, rng=key)
        return _ADAPTER_SCALE * (hidden @ weights["up"] + weights["up_bias"])

    def _added(self, name: str, rank: int, biases: bool = False) -> dict[str, jax.Array]:
        """Returns the weights of a down and an up projection, whose output starts at zero."""

        def fresh() -> dict[str, jax.Array]:
            down = _UNIFORM_FAN_IN(self.make_rng("params"), (self.model.width, rank), jnp.float32)
            zeros = {"down_bias": jnp.zeros_like(down[0]), "up_bias": jnp.zeros_like(down[:, 0])}
            return {"down": down, "up": jnp.zeros_like(down.T)} | (zeros if biases else {})

        weights = self.variable(ADAPTERS, f"added_{name}", fresh).value
        return {part: array.astype(self.dtype) for part, array in weights.items()}

    def _dense(self, name: str, width: int, rows: jax.Array) -> jax.Array:
        return nn.Dense(width, dtype=self.dtype, name=name)(rows)

    def _scaled(self, name: str, branch: jax.Array) -> jax.Array:
        if self.model.backbone != "dinov2":
            return branch
        return self.param(name, nn.initializers.ones, branch.shape[-1:], "float32") * branch


@functools.partial(jax.jit, static_argnums=0)
def _fresh_block(block: Block, key: jax.Array) -> VariableDict:
    return block.init(key, jnp.zeros((1, 1, block.model.width), jnp.float32), 1, None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _applied_block(
    block: Block, outputs: int, variables: VariableDict, tokens: jax.Array, key: jax.Array | None
) -> jax.Array:
    return cast(jax.Array, block.apply(variables, tokens, outputs, key))


_recomputed_block = jax.checkpoint(_applied_block, static_argnums=(0, 1))


def _patches(images: jax.Array, size: int) -> jax.Array:
    """Returns the flattened patches, row by row. Pixels that fill no patch are dropped."""
    rows, columns = images.shape[1] // size, images.shape[2] // size
    shape = images.shape[0], rows, size, columns, size, -1
    grid = images[:, : rows * size, : columns * size].reshape(shape)
    return grid.swapaxes(2, 3).reshape(images.shape[0], rows * columns, -1)
