"""Makes the maths give the one-device result on a mesh, and under pmap or shard_map."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import chex
import jax
import jax.numpy as jnp

Function = TypeVar("Function", bound=Callable[..., object])
Tree = TypeVar("Tree")


def whole_batch(axis_name: str | None, mask: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    """Returns the mask and each array, with leading axes flattened and all devices' rows joined."""
    flat = [array.reshape(mask.size, *array.shape[mask.ndim :]) for array in (mask, *arrays)]
    return flat if axis_name is None else [_joined(array, axis_name) for array in flat]


def _joined(local: jax.Array, axis_name: str) -> jax.Array:
    # Not `all_gather`: shard_map knows that a sum is the same on all devices, and so lets a
    # loss out through P(), and counts its gradient once.
    is_own = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)
    placed = jnp.where(is_own.reshape(-1, *[1] * local.ndim), local, 0)
    return jax.lax.psum(placed, axis_name).reshape(-1, *local.shape[1:]).astype(local.dtype)


def replicated(tree: Tree) -> Tree:
    """Gives every device of an explicit mesh the whole of each array."""

    def whole(leaf: jax.Array) -> jax.Array:
        if not _is_split(leaf):
            return leaf
        return jax.sharding.reshard(leaf, jax.NamedSharding(_sharding(leaf).mesh, jax.P()))

    return jax.tree.map(whole, tree)


def on_any_mesh(function: Function) -> Function:
    """Leaves the sharding inside `function` to the compiler. Its result is replicated."""
    return _with_auto_axes(function, lambda first: jax.P())


def by_row_on_any_mesh(function: Function) -> Function:
    """Works as `on_any_mesh`, but shards the result's leading axes as the first argument's."""
    return _with_auto_axes(function, lambda first: jax.P(*_spec(first)[:-1]))


def elementwise_on_any_mesh(function: Function) -> Function:
    """Works as `on_any_mesh`, but shards the resulting pytree as the first argument."""
    return _with_auto_axes(function, lambda first: jax.tree.map(_spec, first))


def _with_auto_axes(
    function: Function, result_specs: Callable[[chex.ArrayTree], object]
) -> Function:
    @functools.wraps(function)
    def wrapped(*arguments: object, **keywords: object) -> object:
        leaves, structure = jax.tree.flatten((arguments, keywords))
        split = next(filter(_is_split, leaves), None)
        if split is None:
            return function(*arguments, **keywords)
        if (mesh := _sharding(split).mesh).manual_axes:
            # `auto_axes` has no gradient inside a shard_map over some of the axes.
            return function(*replicated(arguments), **replicated(keywords))
        # Only arrays pass through `auto_axes`, so that static arguments stay static.
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

        def call(arrays: dict[int, jax.Array]) -> object:
            merged = [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]
            arguments, keywords = jax.tree.unflatten(structure, merged)
            return function(*arguments, **keywords)

        first = arguments[0] if arguments else keywords[function.__code__.co_varnames[0]]
        result = jax.tree.map(functools.partial(jax.NamedSharding, mesh), result_specs(first))
        return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=result)(arrays)

    return cast(Function, wrapped)


def _sharding(array: jax.Array) -> jax.NamedSharding:
    return jax.typeof(array).sharding


def _spec(leaf: object) -> jax.sharding.PartitionSpec:
    return _sharding(leaf).spec if isinstance(leaf, jax.Array) else jax.P()


def _is_split(leaf: object) -> bool:
    """Returns True if it is sharded along an explicit axis. Only those show in an array's type."""
    return any(axis is not None for axis in _spec(leaf))
