"""Puts data on the devices: all at once if it fits, and otherwise one batch at a time."""

from collections.abc import Iterable, Iterator

import jax
import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.system.threads import in_parallel
from spma_jax.training.devices import Devices

_BATCHES_AHEAD = 2


class Feed:
    def __init__(self, data: Dataset, devices: Devices, *, read_once: bool = False) -> None:
        """`read_once` streams data to several devices, as one pass is not worth a copy on each."""
        self._streams = data.is_streamed or (read_once and devices.size > 1)
        data = jax.device_get(data) if self._streams and not data.is_streamed else data
        self._data, self._devices = data, devices
        # The labels stay on the devices even where the images do not.
        self._placed = devices.place(data.replace(inputs=None) if self._streams else data)

    def batches(self, batches: Iterable[np.ndarray]) -> Iterator[Dataset]:
        """Yields, for each batch of row indices, a data set on the devices that has those rows."""
        if self._streams:
            # The order is a function of the step, so a checkpoint need not hold the reader's state.
            return in_parallel(self._window, batches, ahead=_BATCHES_AHEAD, threads=1)
        return (self._placed for _ in batches)

    def _window(self, batch: np.ndarray) -> Dataset:
        shares = self._devices.local_shares(np.where(batch >= 0, batch, batch[0]))
        images = np.asarray(self._data.inputs[shares.ravel()])
        images = self._devices.scatter(images.reshape(*shares.shape, *images.shape[1:]))
        return self._placed.replace(inputs=images, is_window=True)
