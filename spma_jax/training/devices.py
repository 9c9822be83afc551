"""The devices of a run, and how arrays are laid out on them."""

from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from spma_jax.system.environment import is_ampere_or_later
from spma_jax.system.errors import UsageError
from spma_jax.system.trees import Tree

AXIS_NAME = "devices"


def fastest_safe_precision(device: jax.Device | None = None) -> str:
    """Returns "bfloat16" where it is native, and otherwise "float32", which is then faster."""
    device = device or jax.local_devices()[0]
    return "bfloat16" if device.platform == "tpu" or is_ampere_or_later(device) else "float32"


class Devices(NamedTuple):
    """Each device holds a copy of the state, and takes an equal share of every batch."""

    per_host: int
    hosts: int = 1

    @classmethod
    def all(cls) -> "Devices":
        counts = [len(jax.local_devices(host)) for host in range(jax.process_count())]
        if len(set(counts)) > 1:
            raise UsageError(f"every host needs the same number of devices, but they have {counts}")
        return cls(jax.local_device_count(), len(counts))

    @property
    def size(self) -> int:
        return self.per_host * self.hosts

    def place(self, tree: Tree) -> Tree:
        """Gives each device a copy of a read-only pytree that is equal on all hosts."""
        if self.size == 1:
            return jax.device_put(tree)
        return self.scatter(self._repeated(tree))

    def place_state(self, tree: Tree) -> Tree:
        """Gives each device a writable copy. All take host 0's, since hosts round differently."""
        if self.size == 1:
            return jax.device_put(tree)
        tree = multihost_utils.broadcast_one_to_all(jax.device_get(tree))
        return self.scatter(jax.tree.map(np.copy, self._repeated(tree)))

    def _repeated(self, tree: Tree) -> Tree:
        def repeat(leaf: np.ndarray) -> np.ndarray:
            return np.broadcast_to(leaf, (self.per_host, *np.shape(leaf)))

        return jax.tree.map(repeat, jax.device_get(tree))

    def scatter(self, tree: Tree) -> Tree:
        """Gives each of this host's devices its own entry of the leaves' first axis."""
        if self.size == 1:
            return jax.device_put(jax.tree.map(lambda leaf: leaf[0], tree))
        # With an axis name that differs from its outputs', the step would be traced twice.
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[: self.per_host]), (AXIS_NAME,))
        return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(AXIS_NAME)))

    def local_shares(self, batch: np.ndarray) -> np.ndarray:
        """Returns this host's part of a batch of row indices, as (devices, share)."""
        host = jax.process_index() if self.hosts > 1 else 0
        return batch.reshape(self.hosts, self.per_host, -1)[host]

    def single_copy(self, tree: Tree) -> Tree:
        """Returns one copy of a pytree that `place` has replicated over the devices."""
        if self.size == 1:
            return tree
        # Through the host, which leaves the arrays free to be placed again.
        return jax.tree.map(lambda leaf: jax.device_get(leaf.addressable_data(0))[0], tree)

    def require_shareable(self, field: str, batch_size: int) -> None:
        if batch_size % self.size:
            raise UsageError(
                f"{field} is {batch_size}, which {self.size} devices cannot share. Make it a "
                f"multiple of {self.size}."
            )
