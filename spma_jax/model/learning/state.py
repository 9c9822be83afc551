"""What a model has learned, and the names under which its arrays are stored."""

from typing import Generic, Self

import jax
import numpy as np
from flax import struct

from spma_jax.method import Network
from spma_jax.method.contexts import Memory
from spma_jax.networks.architectures import Params
from spma_jax.system.errors import DivergedError
from spma_jax.system.trees import Arrays, array_name, from_named_arrays, named_arrays
from spma_jax.training.replay import StoredExamples


class State(struct.PyTreeNode, Generic[Memory]):
    """A model between two tasks. Its structure and shapes are the same after each of them."""

    network: Network
    seen: np.ndarray  # a mask of the classes that it has learned
    memory: Memory  # the method's
    replay: StoredExamples | None

    def as_stored(self) -> Params:
        """Returns the pytree that is saved. In it, every axis of classes has one entry for each."""
        head, classes = self.network.params.get("head", {}), len(self.seen)
        by_turn = {
            n: a.reshape(*a.shape[:-1], -1, classes) if a.ndim else a for n, a in head.items()
        }
        return {
            "params": {"network": self.network.params["network"]},
            "batch_stats": self.network.batch_stats,
            "memory": dict(seen=self.seen, head=by_turn, method=self.memory, replay=self.replay),
        }

    def with_stored(self, stored: Params) -> Self:
        """Returns the state that `as_stored` made that pytree of."""
        params, memory = stored["params"], stored["memory"]
        if head := memory["head"]:
            head = {n: a.reshape(*a.shape[:-2], -1) if a.ndim else a for n, a in head.items()}
            params = params | {"head": head}
        network = self.network.replace(params=params, batch_stats=stored["batch_stats"])
        return type(self)(network, memory["seen"], memory["method"], memory["replay"])

    def arrays(self) -> Arrays:
        return named_arrays(self.as_stored())

    def finite_arrays(self) -> Arrays:
        """Returns `arrays` for a new model, which must hold no NaN or infinity."""
        arrays = self.arrays()
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise DivergedError(
                "the new model is not finite. Try a lower learning rate, or check the scale of "
                "the inputs."
            )
        return arrays

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of `arrays`."""
        return {
            array_name(path): a.shape for path, a in jax.tree.leaves_with_path(self.as_stored())
        }

    def resized_like(self, blank: "State[Memory]") -> "State[Memory]":
        """Returns it with room for as many classes as `blank`: cut short, or padded from that."""

        def resized(like: np.ndarray, array: np.ndarray) -> np.ndarray:
            if like.shape == array.shape:
                return array
            common = tuple(map(slice, np.minimum(array.shape, like.shape)))
            result = np.array(like, array.dtype)
            result[common] = array[common]
            return result

        stored = blank.as_stored()
        return blank.with_stored(
            jax.tree.map(resized, stored, from_named_arrays(self.arrays(), stored))
        )
