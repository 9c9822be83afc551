"""The heads that solving gives, and their scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from spma_jax._maths.blocks import map_in_blocks
from spma_jax._maths.linear_algebra import Array
from spma_jax._maths.rows import as_rows, product, unit_rows
from spma_jax._maths.sharding import by_row_on_any_mesh


class Linear(NamedTuple):
    """Scores z as z @ weights.T + biases. `seen` masks the classes that have examples."""

    weights: Array
    biases: Array
    seen: Array


class Cosine(NamedTuple):
    """Scores z by its cosine with each mean."""

    means: Array
    seen: Array


class Whitened(NamedTuple):
    """Scores z as minus the squared length of (z - mean) @ whitening, for each class."""

    means: Array
    whitenings: Array
    seen: Array


def scores(head: Linear | Cosine | Whitened, features: ArrayLike) -> jax.Array:
    """Returns the (..., n, classes) scores of (..., n, d) features. Higher is better.

    A class with no examples gets -inf.
    """
    return _scores(as_rows("features", features, columns=head[0].shape[1]), head)


@by_row_on_any_mesh
def _scores(rows: jax.Array, head: Linear | Cosine | Whitened) -> jax.Array:
    head = jax.tree.map(jnp.asarray, head)
    if isinstance(head, Linear):
        found = product(rows, head.weights.T) + head.biases
    elif isinstance(head, Cosine):
        found = product(unit_rows(rows), unit_rows(head.means).T)
    else:
        found = -_distances(head, rows)
    return jnp.where(head.seen, found, -jnp.inf)


def _distances(head: Whitened, rows: jax.Array) -> jax.Array:
    def of_class(label: jax.Array) -> jax.Array:
        return jnp.square(product(rows - head.means[label], head.whitenings[label])).sum(-1)

    by_class = map_in_blocks(of_class, len(head.means), rows.size + rows.shape[-1] ** 2)
    return jnp.moveaxis(by_class, 0, -1)
