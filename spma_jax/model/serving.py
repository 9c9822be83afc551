"""Scores a few inputs at once, as a server must: on one device, with little Python or padding."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.data.dataset import Dataset, View
from spma_jax.method import Network
from spma_jax.method.calls import Traced
from spma_jax.model.learning import scoring
from spma_jax.training.programs import Program, jitted


class SmallBatches:
    """A scorer, behind any `frozen` backbone whose features it takes."""

    def __init__(self, scorer: scoring.Scorer, frozen: Network | None, view: View | None) -> None:
        # Flattened once, since that would take longer than a small network does.
        self._arrays, structure = jax.tree.flatten((frozen, scorer.state))
        self._settings = scorer.traced, structure, view
        self._by_size: dict[int, Program] = {}

    def assess(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns what `Scorer.assess` does, for stored inputs."""
        count = len(inputs)
        size = 2 ** (count - 1).bit_length()  # so that few sizes are ever compiled
        if size not in self._by_size:
            self._by_size[size] = program = jitted(_assessed, *self._settings)
            program.values = jax.device_put(program.values)
        padded = inputs if count == size else np.resize(inputs, (size, *inputs.shape[1:]))
        scores, familiarity = np.array(self._by_size[size](self._arrays, padded))[:, :count]
        return scores, familiarity


def _assessed(
    traced: Traced,
    structure: jax.tree_util.PyTreeDef,
    view: View | None,
    arrays: Sequence[jax.Array],
    stored: jax.Array,
) -> jax.Array:
    frozen, state = jax.tree.unflatten(structure, arrays)
    inputs = Dataset(stored, None, np.uint32(0), view, is_window=True).load(jnp.arange(len(stored)))
    features = state.network.features(frozen.features(inputs) if frozen else inputs)
    return jnp.stack(scoring.assessment(traced, state, features))
