"""Layers that initialise and normalise as PyTorch's do, since the papers' recipes assume it."""

from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from spma_jax.networks._cpu.convolution import convolve
from spma_jax.networks.batch_norm import EPSILON, batch_norm
from spma_jax.networks.draws import Distribution, KernelInit, random_param

_NORM_DECAY = 0.9


class Training(NamedTuple):
    """Puts a network in training mode. Given None instead, BatchNorm uses running statistics."""

    mask: jax.Array  # (n,), False for the rows that pad this device's batch
    axis_name: str | None = None


class Dense(nn.Module):
    """A dense layer with biases, and by default weights, uniform in +-1/sqrt(fan_in)."""

    features: int
    kernel_init: KernelInit = "uniform_fan_in"

    @nn.compact
    def __call__(self, rows: jax.Array) -> jax.Array:
        shape = rows.shape[-1], self.features
        kernel = random_param(self, "kernel", shape, self.kernel_init)
        bias = random_param(self, "bias", shape[1:], Distribution("uniform", shape[0] ** -0.5))
        return rows @ kernel + bias


@jax.custom_jvp
def relu(maps: jax.Array) -> jax.Array:
    """Applies a ReLU whose gradient reads the output, so a GPU can fuse it into a convolution."""
    return jnp.maximum(maps, 0)


# XLA would turn "greater than 0" back into a test of the input.
relu.defjvps(lambda tangent, outputs, _: jnp.where(outputs == 0, 0, tangent))


def max_pool(maps: jax.Array) -> jax.Array:
    """Max-pools 3x3 windows at stride 2, padded by 1. In a tie, the first gets the gradient.

    The gradient of `nn.max_pool` is a scatter, which a deterministic GPU runs as a serial loop.
    """
    for axis in (2, 1):
        padding = [(1, 1) if at == axis else (0, 0) for at in range(maps.ndim)]
        length = maps.shape[axis]
        if jax.export.is_symbolic_dim(maps.shape[0]):  # jax2onnx cannot pad a batch of any size.
            edges = [jax.lax.slice_in_dim(maps, at, at + 1, axis=axis) for at in (0, length - 1)]
            padded = jnp.concatenate([edges[0], maps, edges[1]], axis)
        else:
            padded = jnp.pad(maps, padding, constant_values=-jnp.inf)
        maps, *others = (jax.lax.slice_in_dim(padded, at, at + length, 2, axis) for at in range(3))
        for other in others:
            maps = jnp.where(other > maps, other, maps)
    return maps


class ConvNorm(nn.Module):
    """A bias-free convolution, its BatchNorm, and perhaps a ReLU.

    Unlike `nn.BatchNorm`, it stays exact when devices hold unequal numbers of real rows, and
    its running variance is unbiased. The convolution and the result have the images' type;
    weights and statistics are float32.
    """

    features: int
    size: int = 3
    stride: int = 1
    kernel_init: KernelInit = "he_fan_out"
    relu: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, training: Training | None) -> jax.Array:
        if self.has_variable("params", "folded"):
            return self._frozen(images, *self.get_variable("params", "folded"))
        shape = (self.size, self.size, images.shape[-1], self.features)
        kernel = random_param(self, "kernel", shape, self.kernel_init)
        scale = self.param("scale", nn.initializers.ones, shape[-1:], "float32")
        bias = self.param("bias", nn.initializers.zeros, shape[-1:], "float32")
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape[-1:], "float32")
        running_var = self.variable("batch_stats", "var", jnp.ones, shape[-1:], "float32")
        if training is None:
            statistics = running_mean.value, running_var.value
            return self._frozen(images, *_fold(images.dtype, kernel, scale, bias, *statistics))

        outputs = convolve(images, kernel.astype(images.dtype), self.stride)
        outputs, (mean, var, count) = batch_norm(outputs, scale, bias, *training, self.relu)
        unbiased_var = var * count / jnp.maximum(count - 1, 1)
        running_mean.value = _NORM_DECAY * running_mean.value + (1 - _NORM_DECAY) * mean
        running_var.value = _NORM_DECAY * running_var.value + (1 - _NORM_DECAY) * unbiased_var
        return outputs

    def _frozen(self, images: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        outputs = _add_bias(convolve(images, kernel, self.stride), bias)
        return relu(outputs) if self.relu else outputs


def folded(params: chex.ArrayTree, batch_stats: chex.ArrayTree, dtype: str) -> chex.ArrayTree:
    """Returns params for inference, with each `ConvNorm`'s BatchNorm folded into its kernel."""
    if "mean" in batch_stats:
        return {"folded": _fold(dtype, **params, **batch_stats)}
    return params | {name: folded(params[name], part, dtype) for name, part in batch_stats.items()}


def _fold(
    dtype: DTypeLike,
    kernel: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    var: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns a kernel and a bias with frozen BatchNorm folded in, to save passes over the maps."""
    gain = scale * jax.lax.rsqrt(var + EPSILON)
    return (kernel * gain).astype(dtype), (bias - mean * gain).astype(dtype)


@jax.custom_jvp
def _add_bias(maps: jax.Array, bias: jax.Array) -> jax.Array:
    """Adds the bias in the maps' type, as cuDNN does, but sums its gradient in float32."""
    return maps + bias


_add_bias.defjvps(
    lambda tangent, *_: tangent,
    lambda tangent, outputs, *_: jnp.broadcast_to(
        tangent.astype(jnp.float32), outputs.shape
    ).astype(outputs.dtype),
)
