"""Trains a first task that ends with the weights of its best epoch."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.method import CurrentTask, Method, Network, Params
from spma_jax.training.inference import features_of


class Best(NamedTuple):
    params: Params
    batch_stats: Params
    accuracy: np.ndarray


class BestEpoch(Method[Best]):
    def __init__(self, held_out: Dataset) -> None:
        self.held_out = held_out

    def start_task(self, task: CurrentTask[Best]) -> Best:
        return Best(task.network.params, task.network.batch_stats, np.array(-1, np.float32))

    def start_epoch(self, task: CurrentTask[Best]) -> Best:
        if task.epoch == 0:
            return task.memory
        network, data = task.network, self.held_out
        guesses = np.argmax(network.logits(jnp.asarray(features_of(network, data))), 1)
        accuracy = np.array(np.mean(guesses == np.asarray(data.labels)), np.float32)
        is_better = accuracy > task.memory.accuracy
        return Best(network.params, network.batch_stats, accuracy) if is_better else task.memory

    def final_network(self, task: CurrentTask[Best]) -> Network:
        best = self.start_epoch(task)
        return task.network.replace(params=best.params, batch_stats=best.batch_stats)
