"""NHWC convolution with symmetric padding, and its faster forms for CPUs."""

import functools

import jax
import jax.numpy as jnp

from spma_jax.models.winograd import TILE, winograd_convolve

# With fewer channels, Winograd's transforms cost more than they save.
_WINOGRAD_CHANNELS = 16


def convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves with an odd, square HWIO kernel, padded by half its size on every side."""
    implementation = cpu_convolve if jax.default_backend() == "cpu" else plain_convolve
    return implementation(images, kernel, stride)


def plain_convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    # "SAME" would pad lopsidedly at stride 2.
    padding = [(len(kernel) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(
        images, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def cpu_convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`plain_convolve` up to rounding. It sums in float32, as accelerators do for bfloat16."""
    _, height, width, channels = images.shape
    operands = images.astype(jnp.float32), kernel.astype(jnp.float32)
    tiled = len(kernel) == 3 and stride == 1 and height % TILE == width % TILE == 0
    if tiled and channels >= _WINOGRAD_CHANNELS:
        return winograd_convolve(*operands).astype(images.dtype)
    return _direct_convolve(*operands, stride).astype(images.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _direct_convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`plain_convolve` with its kernel gradient as one matrix product, which XLA runs faster."""
    return plain_convolve(images, kernel, stride)


def _forward(
    images: jax.Array, kernel: jax.Array, stride: int
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return plain_convolve(images, kernel, stride), (images, kernel)


def _backward(
    stride: int, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    images, kernel = saved
    size, _, inputs, outputs = kernel.shape
    (image_gradient,) = jax.vjp(lambda x: plain_convolve(x, kernel, stride), images)[1](cotangent)
    by_row = _shifted_copies(images, 1, size, stride)
    if stride == 1:
        # Shifting the cotangent's columns instead of the image's copies each side `size`
        # times, where patches would copy the image `size` squared times.
        by_column = _shifted_copies(cotangent, 2, size, 1)
        product = by_row.reshape(-1, size * inputs).T @ by_column.reshape(-1, size * outputs)
        kernel_gradient = product.reshape(size, inputs, size, outputs).swapaxes(1, 2)[:, ::-1]
    else:
        patches = _shifted_copies(by_row, 2, size, stride).reshape(-1, size * size * inputs)
        product = patches.T @ cotangent.reshape(-1, outputs)
        kernel_gradient = product.reshape(kernel.shape).swapaxes(0, 1)
    return image_gradient, kernel_gradient


def _shifted_copies(images: jax.Array, axis: int, size: int, stride: int) -> jax.Array:
    """The view from each of `size` kernel offsets along `axis`, joined along the channels."""
    padded = jnp.pad(images, [(size // 2,) * 2 if at == axis else (0, 0) for at in range(4)])
    length = images.shape[axis]
    views = [jax.lax.slice_in_dim(padded, at, at + length, stride, axis) for at in range(size)]
    return jnp.concatenate(views, axis=-1)


_direct_convolve.defvjp(_forward, _backward)
