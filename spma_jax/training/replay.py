"""The training examples that a `Method` stores, to replay them in later tasks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.data.arrays import places_in_class
from spma_jax.data.dataset import Dataset, View
from spma_jax.training.procedure import Step


class StoredExamples(NamedTuple):
    """A fixed number of places, of which the first `count` are filled."""

    inputs: Any  # as the source holds them, and so never augmented
    labels: Any
    count: Any
    logits: Any = None  # as each was stored, and 0 for the classes that were still to come

    @classmethod
    def blank(cls, size: int, shape: tuple[int, ...], logits: int = 0) -> "StoredExamples":
        inputs = np.zeros((size, *shape), np.uint8 if len(shape) > 1 else np.float32)
        outputs = np.zeros((size, logits), np.float32) if logits else None
        return cls(inputs, np.zeros(size, np.int32), np.zeros((), np.int32), outputs)

    def renewed(self, data: Dataset, rows: np.ndarray, logits: Any = None) -> "StoredExamples":
        """Takes in `rows` of the data, best first. The classes take the places in turn."""
        size, count = len(self.labels), int(self.count)
        labels = np.concatenate([self.labels[:count], np.asarray(data.labels)[rows]])
        chosen = np.sort(np.lexsort((labels, places_in_class(labels)))[:size])
        inputs = np.asarray(self.inputs)[chosen[chosen < count]]
        inputs = np.concatenate([inputs, data.stored_inputs(rows[chosen[len(inputs) :] - count])])
        renewed = self.blank(size, inputs.shape[1:], 0 if logits is None else logits.shape[1])
        renewed.inputs[: len(chosen)], renewed.labels[: len(chosen)] = inputs, labels[chosen]
        if logits is not None:
            renewed.logits[: len(chosen)] = np.concatenate([self.logits[:count], logits])[chosen]
        return renewed._replace(count=np.array(len(chosen), np.int32))

    def data(self, view: View | None) -> Dataset:
        return Dataset(self.inputs, self.labels, np.uint32(0), view)

    def drawn(self, step: Step, size: int) -> jax.Array:
        """The places of this step's examples, for all devices."""
        return jax.random.randint(jax.random.split(step.key("replay"))[0], (size,), 0, self.count)

    def local_batch(self, step: Step, view: View | None, size: int) -> tuple[Any, Any, Any]:
        """This device's inputs, labels and mask, of `size` examples drawn and augmented anew."""
        rows, view_key = step.share(self.drawn(step, size)), jax.random.split(step.key("replay"))[1]
        mask = jnp.full(len(rows), self.count > 0)
        return self.data(view).load(rows, view_key), self.labels[rows], mask
