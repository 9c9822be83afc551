"""The vision transformer of ViT and DINOv2, with optional LoRA or AdaptFormer weights."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from spma_jax.networks.layers import UNIFORM_FAN_IN, Training
from spma_jax.settings.run import ModelSettings

# The collection of the added weights, which train while "params" stays frozen.
ADAPTERS = "adapters"

_ADAPTER_SCALE, _ADAPTER_DROPOUT = 0.1, 0.1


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
            tokens = Block(model, self.dtype, name=f"block{index}")(tokens, outputs, training)
        if model.pooling == "mean":
            return _norm(model, "norm")(tokens[:, 1:]).mean(1)
        return _norm(model, "norm")(tokens[:, 0])


class Block(nn.Module):
    model: ModelSettings
    dtype: str

    @nn.compact
    def __call__(self, tokens: jax.Array, outputs: int, training: Training | None) -> jax.Array:
        """Returns the first `outputs` of the (n, tokens, d) tokens, after attention and the MLP."""
        model = self.model
        attended = self._attention(_norm(model, "norm1")(tokens), outputs)
        tokens = tokens[:, :outputs] + self._scaled("scale1", attended)
        hidden = self._dense("expand", 4 * model.width, _norm(model, "norm2")(tokens))
        mixed = self._dense("contract", model.width, _ACTIVATIONS[model.activation](hidden))
        adapted = self._adapter(tokens, training) if model.trainable == "adapter" else 0
        return tokens + self._scaled("scale2", mixed) + adapted

    def _attention(self, tokens: jax.Array, outputs: int) -> jax.Array:
        def heads(name: str, rows: jax.Array) -> jax.Array:
            projected = self._dense(name, self.model.width, rows)
            if self.model.trainable == "lora" and name != "key":
                low_rank = self._added(name, self.model.lora_rank)
                projected += rows.astype(self.dtype) @ low_rank["down"] @ low_rank["up"]
            return projected.reshape(*rows.shape[:2], self.model.heads, -1)

        parts = heads("query", tokens[:, :outputs]), heads("key", tokens), heads("value", tokens)
        mixed = _attention_by_head(*parts)
        return self._dense("output", self.model.width, mixed.reshape(*mixed.shape[:2], -1))

    def _adapter(self, tokens: jax.Array, training: Training | None) -> jax.Array:
        weights = self._added("adapter", self.model.adapter_width, biases=True)
        hidden = nn.relu(tokens.astype(self.dtype) @ weights["down"] + weights["down_bias"])
        hidden = nn.Dropout(_ADAPTER_DROPOUT, deterministic=training is None)(hidden)
        return _ADAPTER_SCALE * (hidden @ weights["up"] + weights["up_bias"])

    def _added(self, name: str, rank: int, biases: bool = False) -> dict[str, jax.Array]:
        """Returns the weights of a down and an up projection, whose output starts at zero."""

        def fresh() -> dict[str, jax.Array]:
            down = UNIFORM_FAN_IN(self.make_rng("params"), (self.model.width, rank), jnp.float32)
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


def _patches(images: jax.Array, size: int) -> jax.Array:
    """Returns the flattened patches, row by row. Pixels that fill no patch are dropped."""
    rows, columns = images.shape[1] // size, images.shape[2] // size
    shape = images.shape[0], rows, size, columns, size, -1
    grid = images[:, : rows * size, : columns * size].reshape(shape)
    return grid.swapaxes(2, 3).reshape(images.shape[0], rows * columns, -1)


def _attention_by_head(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Computes attention with the heads before the tokens, which a CPU runs a third faster.

    `jax.nn.dot_product_attention` asks for bfloat16 kernels that GPUs before Ampere lack.
    """
    query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(value.dtype)
    return (weights @ value).swapaxes(1, 2)


def _norm(model: ModelSettings, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(model.norm_epsilon, use_fast_variance=False, name=name)


def _gelu(values: jax.Array) -> jax.Array:
    """Computes GELU by erf, which is several times faster on a CPU than the erfc of `nn.gelu`."""
    wide = values.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(values.dtype)


_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": _gelu,
    "gelu_tanh": nn.gelu,
    "quick_gelu": lambda values: values * nn.sigmoid(1.702 * values),
    "relu": nn.relu,
    "silu": nn.silu,
}
