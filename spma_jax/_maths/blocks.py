"""Cuts large work into blocks, so that its memory does not grow with the product of its sizes."""

from collections.abc import Callable
from typing import TypeVar

import chex
import jax
import jax.numpy as jnp
import optax

# The most values that an intermediate array should hold: 8 MB of float32.
BLOCK_VALUES = 2**21

Result = TypeVar("Result")
Summary = TypeVar("Summary", bound=chex.ArrayTree)  # a named tuple with a field `means`


def map_in_blocks(function: Callable[[jax.Array], Result], count: int, values_each: int) -> Result:
    """Stacks `function(index)` for each index below `count`, taking as many at once as fit."""
    is_open = jax.export.is_symbolic_dim(values_each)  # An exported batch has no size yet.
    size = count if is_open else max(BLOCK_VALUES // max(values_each, 1), 1)
    if size >= count:
        return jax.vmap(function)(jnp.arange(count))
    # A gradient computes each block again, and so need not keep them all.
    function = jax.checkpoint(function, prevent_cse=False)
    if size == 1:
        return jax.lax.map(function, jnp.arange(count))
    blocks = -(-count // size)
    size = -(-count // blocks)
    indices = jnp.minimum(jnp.arange(blocks * size), count - 1).reshape(blocks, size)
    results = jax.lax.map(jax.vmap(function), indices)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], results)


def summarise_groups(
    rows: jax.Array,
    groups: jax.Array,
    num_groups: int,
    block_rows: int,
    summarise: Callable[[jax.Array, jax.Array], Summary],
    merge: Callable[[Summary, Summary], Summary],
    finish: Callable[[Summary], Summary] = lambda summary: summary,
) -> Summary:
    """Summarises each group's rows, in time that grows with the rows and not with the groups.

    Args:
      rows: (n, d).
      groups: (n,) group of each row. A row with `num_groups` is left out.
      num_groups: how many there are.
      block_rows: how many rows of a group are read at once.
      summarise: returns the summary of a block of rows, given the block and its mask.
      merge: joins two such summaries.
      finish: returns a group's result, given its summary.

    Returns:
      The stacked results. Those of a group with no rows are zeros.
    """
    order, counts = jnp.argsort(groups, stable=True), jnp.bincount(groups, length=num_groups)
    starts, blocks = jnp.cumsum(counts) - counts, -(-counts // block_rows)
    last_blocks = jnp.cumsum(blocks) - 1
    # Offsets from a row of the group stay accurate far from the origin.
    origins = jnp.where(counts[:, None] > 0, jax.lax.stop_gradient(rows)[order[starts]], 0)

    def zeros(shapes: Summary, *stack: int) -> Summary:
        # Like `origins`, so that they vary over the same axes of a shard_map as the results.
        # A scalar that is made directly knows no mesh, and fails in a cond under vmap.
        return jax.tree.map(
            lambda a: jnp.zeros_like(origins, a.dtype, (1, *stack, *a.shape))[0], shapes
        )

    block = jnp.zeros_like(origins, shape=(block_rows, rows.shape[1]))
    blank = zeros(jax.eval_shape(summarise, block, block[:, 0] == 0))
    no_result = zeros(jax.eval_shape(finish, blank))

    def take_in(summary: Summary, group: jax.Array, number: jax.Array) -> tuple[Summary, Summary]:
        positions = number * block_rows + jnp.arange(block_rows)
        offsets = rows[order[starts[group] + positions]] - origins[group]
        fresh = summarise(offsets, positions < counts[group])
        summary = merge(optax.tree.where(number == 0, blank, summary), fresh)
        is_last = number == blocks[group] - 1
        return summary, jax.lax.cond(is_last, finish, lambda _: no_result, summary)

    def step(
        carry: tuple[Summary, Summary], index: jax.Array
    ) -> tuple[tuple[Summary, Summary], None]:
        (summary, results), group = carry, jnp.sum(last_blocks < index)
        number = index - last_blocks[group] + blocks[group] - 1
        summary, result = jax.lax.cond(
            group < num_groups, take_in, lambda *_: (blank, no_result), summary, group, number
        )
        results = jax.tree.map(lambda a, new: a.at[group].set(new, mode="drop"), results, result)
        return (summary, results), None

    # A loop of fixed length can be differentiated. Each group has at most one short block.
    most_blocks = len(rows) // block_rows + min(num_groups, len(rows))
    start = blank, zeros(no_result, num_groups)
    (_, results), _ = jax.lax.scan(step, start, jnp.arange(most_blocks))
    return results._replace(means=results.means + origins)
