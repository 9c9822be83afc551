"""Runs a method's `predict` over a data set, in chunks of one fixed size."""

import functools
from typing import Any

import jax
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.training.method import Learner, Method

_CHUNK_SIZE = 128


def predict_rows(
    method: Method, learner: Learner, data: Dataset, rows: np.ndarray | None = None
) -> Any:
    """The outputs for `rows` of the data (by default all), as NumPy arrays."""
    rows = np.arange(len(data.labels)) if rows is None else rows
    chunks = np.pad(rows, (0, -len(rows) % _CHUNK_SIZE)).astype(np.int32).reshape(-1, _CHUNK_SIZE)
    learner = jax.device_put(learner)
    outputs = jax.device_get([_predict_chunk(method, learner, data, chunk) for chunk in chunks])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *outputs)


def accuracy(scores: np.ndarray, labels: np.ndarray | jax.Array) -> float:
    return float(np.mean(scores.argmax(1) == np.asarray(labels)))


@functools.partial(jax.jit, static_argnums=0)
def _predict_chunk(method: Method, learner: Learner, data: Dataset, rows: jax.Array) -> Any:
    return method.predict(learner, data.load(rows))
