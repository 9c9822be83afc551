"""Turns images into a frozen backbone's features once, so that methods learn from rows."""

import functools
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np

from spma_jax.data.arrays import Domain, row_digests
from spma_jax.data.caches.features import FeatureCache
from spma_jax.data.dataset import Dataset, View
from spma_jax.networks.architectures import Embedding
from spma_jax.networks.backbones import named_backbone, viewed_shape
from spma_jax.networks.frozen import KEY, FrozenBackbone
from spma_jax.networks.pretrained.checkpoint import digest_of
from spma_jax.settings.run import Settings
from spma_jax.system import caches, hosts
from spma_jax.system.errors import DivergedError
from spma_jax.training.inference import chunk_size, map_rows
from spma_jax.training.procedure import Learner
from spma_jax.training.progress import Progress

logger = logging.getLogger(__name__)

_CHUNKS_IN_A_FILE = 25  # at most what a killed extraction loses


def frozen_learner(variables: Any) -> Learner:
    """A learner that holds only a frozen backbone, under the names that any other gives it."""
    return Learner({}, {"backbone": {KEY: variables}})


def frozen_network(settings: Settings, shape: tuple[int, ...]) -> Embedding:
    backbone = FrozenBackbone(named_backbone(settings, shape))
    return Embedding.unprojected(backbone, viewed_shape(settings.data, shape))


def frozen_features(network: Embedding, learner: Learner, inputs: jax.Array) -> jax.Array:
    return cast(jax.Array, network.apply(learner.variables, inputs))


class Extractor:
    """A frozen backbone, for inputs that are stored with `shape`. Every host must call it."""

    def __init__(self, settings: Settings, shape: tuple[int, ...], variables: Any) -> None:
        self.network = frozen_network(settings, shape)
        self.learner = frozen_learner(jax.device_put(variables))
        self.row_shape = (self.network.feature_dim,)
        view = View.for_training(settings.data, shape)
        self._settings, self._shape, self._view = settings, shape, view and view.unaugmented()

    def computed(self, inputs: Any) -> np.ndarray:
        """The features of each input, without the cache."""
        data = Dataset(inputs, np.zeros(len(inputs), np.int32), np.uint32(0), self._view)
        return map_rows(frozen_features, self.network, self.learner, data, np.arange(len(inputs)))

    def features(self, *parts: Any) -> list[np.ndarray]:
        """The features of each part's inputs. It computes only those that the cache lacks."""
        sizes = list(map(len, parts))
        every_key = np.concatenate(list(map(row_digests, parts)))
        keys, firsts, places = np.unique(every_key, return_index=True, return_inverse=True)
        # Hosts compute together, and so must agree on what is missing.
        features, found = hosts.from_leader(lambda: list(self._cache.read(keys, *self.row_shape)))
        features, missing = np.array(features), np.flatnonzero(~found)
        progress = Progress(len(missing), silent=not hosts.is_leader(), unit="images")
        with closing(progress):
            progress.start_phase("", "features")
            for rows, inputs in self._batches(parts, np.sort(firsts[missing])):
                features[places[rows]] = fresh = self.computed(inputs)
                if not np.isfinite(fresh).all():
                    raise DivergedError("the frozen backbone gives features that are not finite")
                hosts.from_leader(functools.partial(self._cache.add, every_key[rows], fresh))
                progress.advance_by(len(rows))
        if len(missing) and hosts.is_leader():
            caches.trim()
        return np.split(features[places], np.cumsum(sizes)[:-1])

    def domain(self, images: Domain) -> Domain:
        train, test = self.features(images.train.inputs, images.test.inputs)
        return replace(
            images,
            train=replace(images.train, inputs=train),
            test=replace(images.test, inputs=test),
        )

    def _batches(self, parts: tuple[Any, ...], rows: np.ndarray) -> Iterator[tuple[Any, Any]]:
        """Yields some `rows`, which count through all parts, and their inputs."""
        size, start = _CHUNKS_IN_A_FILE * chunk_size(self._shape), 0
        for inputs in parts:
            own = rows[(start <= rows) & (rows < start + len(inputs))]
            for first in range(0, len(own), size):
                batch = own[first : first + size]
                yield batch, inputs[batch - start]
            start += len(inputs)

    @functools.cached_property
    def _cache(self) -> FeatureCache:
        model = self._settings.model
        code: Any = model.heads, model.norm_epsilon, model.activation, model.pooling
        if model.factory:  # Its whole computation, since the file may import others.
            inputs = np.zeros((1, *viewed_shape(self._settings.data, self._shape)), np.float32)
            code = jax.jit(self.network.apply).lower(self.learner.variables, inputs).as_text()
        weights = digest_of(self.learner.batch_stats), code, self._settings.precision
        # Each kind of device rounds in its own way, and hosts may share a home folder.
        return FeatureCache.of(weights, self._shape, self._view, jax.devices()[0].device_kind)
