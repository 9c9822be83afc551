"""Ridge regression on a random layer, which gives way to a discriminant while classes are small."""

import functools

import numpy as np
from jax.typing import ArrayLike

from spma_jax._maths.linear_algebra import Array, namespace, product, unit_rows
from spma_jax._maths.sharding import by_row_on_any_mesh, on_any_mesh
from spma_jax.heads._solved import Linear
from spma_jax.heads._solvers import solve_lda, solve_ridge
from spma_jax.heads._sums import Sums

_SHORTEST_EMBEDDING = 32
_FEW_EXAMPLES = 5  # a class, up to which the discriminant alone is best


@functools.lru_cache(2)
def random_layer(dim: int, *, width: int = 3072, seed: int = 0) -> np.ndarray:
    """Returns the weights by which `widen` turns rows of `dim` features into rows of `width`.

    At least half of `width` is random, so very long rows come out wider. The same arguments give
    the same weights on every machine.
    """
    inputs = dim + (dim < _SHORTEST_EMBEDDING)
    shape = inputs, max(width - inputs, -(-width // 2))
    layer = np.random.RandomState(seed).standard_normal(shape).astype(np.float32)
    layer.flags.writeable = False
    return layer


@by_row_on_any_mesh
def widen(features: ArrayLike, layer: ArrayLike) -> Array:
    """Returns each (..., d) row at a fixed length, followed by its random ReLU features.

    A row of under 32 features first gets a further 1, since its length is likely to matter.
    """
    xp = namespace(features, layer)
    rows, weights = xp.asarray(features, xp.float32), xp.asarray(layer)
    if rows.shape[-1] < _SHORTEST_EMBEDDING:
        rows = xp.concat([rows, xp.ones_like(rows[..., :1])], axis=-1)
    if rows.shape[-1] != len(weights):
        raise ValueError(f"`layer` was not made for rows of {xp.shape(features)[-1]} features")
    rows = unit_rows(rows)
    # Both kinds of column have a mean square of a half.
    scaled, hidden = rows * (len(weights) / 2) ** 0.5, xp.maximum(product(rows, weights), 0)
    return xp.concat([scaled, hidden], axis=-1)


@on_any_mesh
def solve_random_ridge(sums: Sums, layer: ArrayLike, *, penalty: ArrayLike = 0.0) -> Linear:
    """Returns a head for rows from `widen`, given their sums and the layer that widened them.

    With n examples in a class on average, the scores are `solve_lda`'s of the plain rows to the
    share min(1, (5 / n)^2), and for the rest `solve_ridge`'s of all columns, with that `penalty`.
    """
    xp, seen, plain = namespace(sums, penalty), sums.counts > 0, slice(np.shape(layer)[0])
    classes = xp.maximum(seen.sum(), 1)
    share = xp.minimum(_FEW_EXAMPLES * classes / xp.maximum(sums.counts.sum(), 1), 1) ** 2
    own = Sums(sums.counts, sums.origin[plain], sums.offsets[:, plain], sums.shared_scatter(plain))
    # Like the regression, it is to score a class's mean about 1 above the other classes.
    weights, biases, means = (
        (values - xp.sum(values.T * seen, axis=-1) / classes).T * seen
        for values in (*solve_lda(own)[:2], own.means)
    )
    gap = xp.sum(weights * means) / classes
    scale = share / xp.where(gap > 0, gap, 1)
    weights = xp.pad(scale * weights.T, ((0, 0), (0, len(sums.origin) - len(weights))))
    if xp is not np or share < 1:
        # A wide layer fits more of a small class's noise than `solve_ridge` allows for.
        sizes = xp.maximum(sums.counts, 1)[:, None]
        regression = solve_ridge(sums, penalty=penalty).weights * (sizes + 2) / (sizes + 1)
        weights += (1 - share) * regression
    return Linear(weights, scale * biases, seen)
