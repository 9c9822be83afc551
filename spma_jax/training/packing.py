"""Packs a pytree into fewer arrays, since each costs kernel launches in a loop of steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# cuDNN takes kernels with the output channels first.
_TO_CUDNN, _FROM_CUDNN = (3, 0, 1, 2), (1, 2, 3, 0)


def _is_vector(leaf: jax.Array) -> bool:
    return leaf.ndim == 1 and leaf.dtype == jnp.float32


def pack(tree: Any) -> tuple[jax.Array, list[jax.Array]]:
    """Joins the float vectors, so they update at once, and puts kernels in cuDNN's layout."""
    leaves = jax.tree.leaves(tree)
    vectors = [jnp.zeros(0, jnp.float32), *filter(_is_vector, leaves)]
    others = [leaf for leaf in leaves if not _is_vector(leaf)]
    return jnp.concatenate(vectors), [a.transpose(_TO_CUDNN) if a.ndim == 4 else a for a in others]


def unpack(packed: tuple[jax.Array, list[jax.Array]], like: Any) -> Any:
    """Rebuilds a packed pytree in the structure of `like`. XLA fuses the slices into their uses."""
    ends = np.cumsum([leaf.size for leaf in jax.tree.leaves(like) if _is_vector(leaf)], dtype=int)
    vectors = iter(jnp.split(packed[0], ends[:-1]))
    others = (a.transpose(_FROM_CUDNN) if a.ndim == 4 else a for a in packed[1])
    return jax.tree.map(lambda leaf: next(vectors if _is_vector(leaf) else others), like)
