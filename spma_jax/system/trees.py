"""Names the arrays of a pytree by their paths, as checkpoints and model files do."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")
Arrays = dict[str, np.ndarray]


def named_arrays(tree: object) -> Arrays:
    leaves = jax.tree.leaves_with_path(jax.device_get(tree))
    return {array_name(path): leaf for path, leaf in leaves}


def from_named_arrays(arrays: Mapping[str, np.ndarray], like: Tree) -> Tree:
    """Returns the arrays in the structure of `like`. Raises KeyError if one is missing."""
    return jax.tree.map_with_path(lambda path, _: arrays[array_name(path)], like)


def array_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def zeros_like(shapes: Tree) -> Tree:
    """Returns NumPy zeros, which take no memory until they are written."""
    return jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shapes)
