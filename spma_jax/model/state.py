"""What a model has learned, and the names under which its arrays are stored."""

from typing import Generic, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spma_jax.method import Network, Query, calls
from spma_jax.method.calls import Traced
from spma_jax.method.contexts import Memory
from spma_jax.networks.architectures import Params
from spma_jax.system.trees import Arrays, from_named_arrays, named_arrays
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

    def with_arrays(self, arrays: Arrays) -> Self:
        return self.with_stored(from_named_arrays(arrays, self.as_stored()))

    def resized_like(self, blank: "State[Memory]") -> "State[Memory]":
        """Returns it with room for as many classes as `blank`: cut short, or padded with zeros."""

        def resized(like: np.ndarray, array: np.ndarray) -> np.ndarray:
            if like.shape == array.shape:
                return array
            common = tuple(map(slice, np.minimum(array.shape, like.shape)))
            result = np.zeros(like.shape, array.dtype)
            result[common] = array[common]
            return result

        stored = blank.as_stored()
        return blank.with_stored(
            jax.tree.map(resized, stored, from_named_arrays(self.arrays(), stored))
        )


def features(traced: Traced, state: State, inputs: jax.Array) -> jax.Array:
    """Returns the (n, d) features that `scores` classifies."""
    return state.network.features(inputs)


def scores(traced: Traced, state: State, inputs: jax.Array) -> jax.Array:
    """Returns (n, classes) scores. Higher is better, and a class not yet learned gets -inf."""
    return scores_and_familiarity(traced, state, inputs)[0]


def scores_and_familiarity(
    traced: Traced, state: State, inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the scores, and how well each row fits each class, from one pass of the network."""
    network, classes = state.network, len(state.seen)
    found = network.features(inputs)
    logits = network.logits(found)[:, :classes] if "head" in network.params else None
    query = Query(found, logits, state.memory)  # type: ignore[arg-type]
    by_score = jnp.where(
        state.seen, calls.by_class(traced.method, "scores", query, classes), -jnp.inf
    )
    if not traced.method.overrides("familiarity"):
        return by_score, by_score
    return by_score, jnp.where(
        state.seen, calls.by_class(traced.method, "familiarity", query, classes), -jnp.inf
    )
