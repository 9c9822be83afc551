"""Layers that initialise and normalise as PyTorch's do, since the papers' recipes assume it."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Initializer

from spma_jax.models.convolution import convolve

HE_FAN_OUT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
UNIFORM_FAN_IN = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")

_NORM_DECAY = 0.9
_NORM_EPSILON = 1e-5


class Training(NamedTuple):
    """Asks a network for batch statistics. Without one, it uses its running statistics."""

    mask: jax.Array  # (n,), False for the rows that pad this device's batch
    axis_name: str | None = None


class Dense(nn.Module):
    """A dense layer with biases, and by default weights, uniform in +-1/sqrt(fan_in)."""

    features: int
    kernel_init: Initializer = UNIFORM_FAN_IN

    @nn.compact
    def __call__(self, rows: jax.Array) -> jax.Array:
        bound = rows.shape[-1] ** -0.5
        kernel = self.param("kernel", self.kernel_init, (rows.shape[-1], self.features))
        bias = self.param(
            "bias", lambda key: jax.random.uniform(key, (self.features,), "float32", -bound, bound)
        )
        return rows @ kernel + bias


class ConvNorm(nn.Module):
    """A bias-free convolution and its BatchNorm.

    Unlike `nn.BatchNorm`, it stays exact when devices hold unequal numbers of real rows, and
    its running variance is unbiased. The convolution and the result have the images' type;
    weights and statistics are float32.
    """

    features: int
    size: int = 3
    stride: int = 1
    kernel_init: Initializer = HE_FAN_OUT

    @nn.compact
    def __call__(self, images: jax.Array, training: Training | None) -> jax.Array:
        shape = (self.size, self.size, images.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, "float32")
        scale = self.param("scale", nn.initializers.ones, shape[-1:], "float32")
        bias = self.param("bias", nn.initializers.zeros, shape[-1:], "float32")
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape[-1:], "float32")
        running_var = self.variable("batch_stats", "var", jnp.ones, shape[-1:], "float32")

        if training is None:
            # Frozen statistics fold into the kernel, which saves passes over the activations.
            gain = scale * jax.lax.rsqrt(running_var.value + _NORM_EPSILON)
            outputs = convolve(images, (kernel * gain).astype(images.dtype), self.stride)
            return (outputs + (bias - running_mean.value * gain)).astype(images.dtype)

        outputs = convolve(images, kernel.astype(images.dtype), self.stride).astype(jnp.float32)
        mean, var, count = _batch_moments(outputs, training)
        unbiased_var = var * count / jnp.maximum(count - 1, 1)
        running_mean.value = _NORM_DECAY * running_mean.value + (1 - _NORM_DECAY) * mean
        running_var.value = _NORM_DECAY * running_var.value + (1 - _NORM_DECAY) * unbiased_var
        outputs = (outputs - mean) * (scale * jax.lax.rsqrt(var + _NORM_EPSILON)) + bias
        return outputs.astype(images.dtype)


def _batch_moments(images: jax.Array, training: Training) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each channel's mean and variance over the real rows of all devices, and their count."""
    kept = training.mask[:, None]
    sums = (
        jnp.sum(images.sum((1, 2)), axis=0, where=kept),
        jnp.sum(jnp.square(images).sum((1, 2)), axis=0, where=kept),
        kept.sum(dtype=images.dtype) * images.shape[1] * images.shape[2],
    )
    if training.axis_name is not None:
        sums = jax.lax.psum(sums, training.axis_name)
    total, total_squares, count = sums
    mean = total / count
    return mean, jnp.maximum(total_squares / count - jnp.square(mean), 0), count
