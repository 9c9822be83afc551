"""Training-mode BatchNorm, with a custom gradient that reads the feature maps only twice."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

EPSILON = 1e-5


class Moments(NamedTuple):
    """The statistics of each channel, over the unpadded rows of all devices."""

    mean: jax.Array
    variance: jax.Array
    pixels: jax.Array


_Sums = tuple[jax.Array, jax.Array]
_Saved = tuple[jax.Array, jax.Array, jax.Array, jax.Array, Moments]  # for the backward pass


def batch_norm(
    maps: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mask: jax.Array,
    axis_name: str | None,
    relu: bool,
) -> tuple[jax.Array, Moments]:
    """Normalises NHWC maps by the rows that `mask` keeps. The moments pass no further gradient."""
    moments = _moments(jax.lax.stop_gradient(maps), mask, axis_name)
    return _normalise(maps, scale, bias, mask, moments, axis_name, relu), moments


def _moments(maps: jax.Array, mask: jax.Array, axis_name: str | None) -> Moments:
    maps = maps.astype(jnp.float32)
    sums = _channel_sums(maps, jnp.square(maps), mask)
    count = mask.sum(dtype=maps.dtype) * maps.shape[1] * maps.shape[2]
    (total, total_squares), count = jax.lax.psum((sums, count), axis_name or ())
    mean = total / count
    return Moments(mean, jnp.maximum(total_squares / count - jnp.square(mean), 0), count)


def _channel_sums(first: jax.Array, second: jax.Array, mask: jax.Array | bool = True) -> _Sums:
    """Returns the per-channel sums of two NHWC arrays, over the images that `mask` keeps."""
    kept, zeros = jnp.reshape(mask, (-1, 1)), (np.float32(0),) * 2
    by_image = tuple(jnp.where(kept, maps.sum((1, 2)), 0) for maps in (first, second))
    # A joint reduction lets one small kernel finish both sums.
    return jax.lax.reduce(by_image, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))


def _affine(maps: jax.Array, scale: jax.Array, bias: jax.Array, moments: Moments) -> jax.Array:
    return (maps - moments.mean) * (scale * jax.lax.rsqrt(moments.variance + EPSILON)) + bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _normalise(
    maps: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mask: jax.Array,
    moments: Moments,
    axis_name: str | None,
    relu: bool,
) -> jax.Array:
    outputs = _affine(maps, scale, bias, moments)
    return (jnp.maximum(outputs, 0) if relu else outputs).astype(maps.dtype)


def _backward(
    axis_name: str | None, relu: bool, saved: _Saved, cotangent: jax.Array
) -> tuple[jax.Array | None, ...]:
    """Returns the gradients of `_normalise`, by one pass for the sums and one for the maps."""
    maps, scale, bias, mask, moments = saved
    inverse_std = jax.lax.rsqrt(moments.variance + EPSILON)

    def slope(cotangent: jax.Array, maps: jax.Array) -> jax.Array:
        is_active = _affine(maps, scale, bias, moments) > 0 if relu else True
        return jnp.where(is_active, cotangent.astype(jnp.float32), 0)

    slopes = slope(cotangent, maps)
    sums = _channel_sums(slopes, slopes * maps)
    # The second pass computes the slopes anew, which costs less than storing them.
    maps, cotangent, sums = jax.lax.optimization_barrier((maps, cotangent, sums))
    own = sums[0], sums[1] - moments.mean * sums[0]
    total, along_maps = jax.lax.psum(own, axis_name or ())
    through_moments = total + (maps - moments.mean) * (along_maps * jnp.square(inverse_std))
    weights = (mask / moments.pixels)[:, None, None, None]
    gradient = (slope(cotangent, maps) - weights * through_moments) * (scale * inverse_std)
    return gradient.astype(maps.dtype), own[1] * inverse_std, own[0], None, None


_normalise.defvjp(lambda *arguments: (_normalise(*arguments), arguments[:5]), _backward)
