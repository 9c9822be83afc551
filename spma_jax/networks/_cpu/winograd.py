"""A 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), for CPUs.

Each 4x4 tile of the output takes 36 multiplications for a pair of channels, and not 144. The result
differs from the direct sum only by rounding.

The transforms are sums of scaled slices, along the rows and then along the columns. XLA compiles
each pass to one loop that also does the tiling. The barriers keep it from fusing a pass with the
work before it, which it would then do six times over.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as barrier

_TILE = 4
_SPAN = _TILE + 2
_FEWEST_CHANNELS = 16  # With fewer, the transforms cost as much as they save.
# The interpolation points, besides infinity. They give less rounding error than 0, +-1 and +-2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)


def _evaluation(coefficients: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial with that many coefficients at each point."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


_FROM_KERNEL = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)  # both axes at once
_FROM_TILE = _evaluation(_TILE).astype(np.float32)
_WITHOUT_BORDER = np.pad(_FROM_TILE, ((0, 0), (1, 1)))
_FROM_PATCH = np.linalg.inv(_evaluation(_SPAN)).T.astype(np.float32)


def suits(images: jax.Array, kernel: jax.Array, stride: int) -> bool:
    """Returns True if Winograd applies to these NHWC images and HWIO kernel, and is fastest."""
    _, height, width, channels = images.shape
    is_tiled = height % _TILE == width % _TILE == 0
    return len(kernel) == 3 and stride == 1 and is_tiled and channels >= _FEWEST_CHANNELS


def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
    products = _to_points(images, _FROM_PATCH) @ _kernel_at_points(kernel, _FROM_KERNEL)
    return _to_images(products, images.shape)


def gradients(
    images: jax.Array, kernel: jax.Array, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of the images and the kernel, from one transform of the cotangent."""
    patches = _to_points(cotangent, _FROM_PATCH)
    mirrored = _kernel_at_points(kernel, _FROM_KERNEL[:, ::-1])
    image_gradient = _to_images(jnp.einsum("pto,pio->pti", patches, mirrored), images.shape)
    # Otherwise XLA transforms every layer's images during the forward pass, and keeps them all.
    images, patches = barrier((images, patches))
    products = jnp.einsum("pti,pto->pio", barrier(_to_points(images, _WITHOUT_BORDER)), patches)
    kernel_gradient = jnp.matmul(_FROM_KERNEL.T[::-1], products.reshape(_SPAN**2, -1))
    return image_gradient, kernel_gradient.reshape(kernel.shape)


def _kernel_at_points(kernel: jax.Array, transform: np.ndarray) -> jax.Array:
    return (transform @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


def _to_points(images: jax.Array, transform: np.ndarray) -> jax.Array:
    """Transforms each tile, together with its border, to (36, tiles, channels)."""
    rows = barrier(_mix(transform, _tile_pixels(barrier(images), 1), 0))
    return _mix(transform, _tile_pixels(rows, 3), 1).reshape(_SPAN**2, -1, images.shape[-1])


def _tile_pixels(maps: jax.Array, axis: int) -> list[jax.Array]:
    """Returns, along one axis, the pixel before every tile, its own four, and the one after it."""
    inside = [jax.lax.slice_in_dim(maps, at, None, _TILE, axis) for at in range(_TILE)]

    def moved(pixels: jax.Array, tiles: int) -> jax.Array:
        # XLA fuses this into the transform, whereas it would write padded maps out.
        widths = [(tiles, -tiles, 0) if at == axis else (0, 0, 0) for at in range(maps.ndim)]
        return jax.lax.pad(pixels, np.zeros((), maps.dtype), widths)

    return [moved(inside[-1], 1), *inside, moved(inside[0], -1)]


def _to_images(products: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Transforms (36, tiles, channels) back to NHWC, with the N, H and W of `shape`."""
    count, height, width, _ = shape
    by_point = products.reshape(_SPAN, _SPAN, *products.shape[1:])
    columns = _mix(_FROM_TILE.T, [by_point[:, point] for point in range(_SPAN)], 2)
    columns = barrier(columns).reshape(_SPAN, count * height // _TILE, -1)
    return barrier(_mix(_FROM_TILE.T, list(columns), 1)).reshape(count, height, width, -1)


def _mix(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Returns a weighted sum of `parts` for each row of `matrix`, stacked along a new `axis`."""
    shape = [-1 if at == axis else 1 for at in range(parts[0].ndim + 1)]
    weighted = zip(matrix.T, parts, strict=True)
    first, *others = (
        weights.reshape(shape) * jnp.expand_dims(part, axis) for weights, part in weighted
    )
    return sum(others, first)
