"""The old examples that SPMA keeps, with the teacher's outputs and charts, and their replay."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spma_jax.charts import ChartMemory, build_chart_memory, select_anchors
from spma_jax.data.arrays import first_per_class, places_in_class
from spma_jax.data.dataset import Dataset, View
from spma_jax.networks.architectures import Outputs
from spma_jax.settings.shift import AnchorSettings


class Buffer(NamedTuple):
    """The stored examples that the anchors are made of."""

    inputs: np.ndarray  # never augmented
    labels: np.ndarray
    domains: np.ndarray  # 0 for the teacher's data, 1 for the first shift's, and so on

    @classmethod
    def draw(
        cls, data: Dataset, rows: np.ndarray, per_class: int, rng: np.random.RandomState
    ) -> "Buffer":
        labels = np.asarray(data.labels)
        drawn = rows[first_per_class(labels[rows], per_class, rng)]
        return cls(data.stored_inputs(drawn), labels[drawn], np.zeros(len(drawn), np.int32))

    def renewed(self, data: Dataset, per_class: int, rng: np.random.RandomState) -> "Buffer":
        """Takes in a further domain. A class's places go to the domains that have it, in turn."""
        fresh = Buffer.draw(data, np.arange(len(data.labels)), per_class, rng)
        fresh = fresh._replace(domains=fresh.domains + self.domains.max() + 1)
        order = rng.permutation(len(self.labels) + len(fresh.labels))
        both = Buffer(*(np.concatenate(pair)[order] for pair in zip(self, fresh, strict=True)))
        groups = both.labels * (fresh.domains[0] + 1) + both.domains
        queue = np.lexsort((both.domains, places_in_class(groups)))
        chosen = queue[first_per_class(both.labels[queue], per_class)]
        return Buffer(*(array[chosen] for array in both))


class Anchors(struct.PyTreeNode):
    """Stored old examples, with what the teacher made of them."""

    data: Dataset
    teacher: Outputs
    charts: ChartMemory

    @classmethod
    def build(
        cls, data: Dataset, teacher: Outputs, settings: AnchorSettings, seed: int
    ) -> "Anchors":
        charts = build_chart_memory(
            teacher.features,
            num_charts=settings.num_charts,
            rank=settings.chart_rank,
            eps=settings.chart_eps or None,
            seed=seed,
        )
        return cls(data, teacher, charts)

    @classmethod
    def structure(cls, view: View | None) -> "Anchors":
        """The pytree without its arrays, to restore a checkpoint into."""
        leaf: Any = 0
        charts = ChartMemory._make(leaf for _ in ChartMemory._fields)
        return cls(Dataset(leaf, leaf, leaf, view), Outputs(leaf, leaf), charts)


class Replay(struct.PyTreeNode):
    """The anchors that a method replays, in a cycle that is reshuffled on each pass."""

    data: Dataset
    teacher: Outputs
    # The selection can fall short of its budget. Padding keeps one shape for every seed.
    count: Any

    @classmethod
    def select(cls, anchors: Anchors, budget: int) -> "Replay":
        chosen = select_anchors(anchors.teacher.features, anchors.charts, budget=budget)
        rows = np.resize(chosen, min(budget, len(anchors.data.labels)))
        teacher = jax.tree.map(lambda array: array[rows], anchors.teacher)
        return cls(anchors.data.take(rows), teacher, np.array(len(chosen), np.int32))

    def batch(self, key: jax.Array, step: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """The rows and mask of the batch at `step`. The last batch of a pass may be short."""
        cycle, position = jnp.divmod(step, -(-self.count // size))
        capacity = len(self.data.labels)
        shuffled = jax.random.permutation(jax.random.fold_in(key, cycle), capacity)
        order = shuffled[jnp.argsort(shuffled >= self.count, stable=True)]
        slots = position * size + jnp.arange(size)
        return order[slots % capacity], slots < self.count
