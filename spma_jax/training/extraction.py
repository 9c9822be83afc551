"""Turns images or texts into a frozen backbone's features once, so that methods learn from rows."""

import functools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np

from spma_jax.data.arrays import Domain, Inputs, row_digests
from spma_jax.data.caches.features import FeatureCache
from spma_jax.data.dataset import Dataset, View
from spma_jax.networks.architectures import Architecture, Embedding, Head, Network, Params
from spma_jax.networks.backbones import named_backbone, viewed_shape
from spma_jax.networks.frozen import FrozenBackbone, frozen_in, with_frozen
from spma_jax.networks.pretrained.checkpoint import digest_of
from spma_jax.networks.text_encoder import TextEncoder
from spma_jax.settings.run import Settings
from spma_jax.system import caches, hosts
from spma_jax.system.errors import DivergedError
from spma_jax.training.inference import chunk_size, features_of
from spma_jax.training.packing import text_features
from spma_jax.training.progress import Progress

CHUNKS_IN_A_FILE = 25  # at most what a killed extraction loses


class Extractor:
    """A frozen backbone, for inputs that are stored with `shape`. Every host must call it."""

    def __init__(self, settings: Settings, shape: tuple[int, ...], own: nn.Module | None) -> None:
        """`own` is the user's backbone, if there is one. Call `with_weights` before any use."""
        self._module = own or named_backbone(settings, shape)
        backbone = FrozenBackbone(self._module)
        architecture = Architecture(Embedding(backbone), Head(), viewed_shape(settings.data, shape))
        self.network = architecture.shapes
        self._unit = "texts" if settings.model.takes_texts else "images"
        self.row_shape = (architecture.feature_dim,)
        view = View.for_training(settings.data, shape)
        self._settings, self._shape, self._view = settings, shape, view and view.unaugmented()

    def with_weights(self, variables: Params) -> "Extractor":
        self.network = with_frozen(self.network, jax.device_put(variables))
        return self

    def computed(self, inputs: Inputs) -> np.ndarray:
        """Returns the features of each input, without the cache."""
        if isinstance(self._module, TextEncoder):
            return text_features(self._module, frozen_in(self.network), np.asarray(inputs))
        return features_of(self.network, Dataset(inputs, None, np.uint32(0), self._view))

    def features(self, *parts: Inputs, cached: bool = True) -> list[np.ndarray]:
        """Returns the features of each part's inputs, and computes only what the cache lacks."""
        sizes = list(map(len, parts))
        every_key = np.concatenate(list(map(row_digests, parts)))
        keys, firsts, places = np.unique(every_key, return_index=True, return_inverse=True)
        # Hosts compute together, and so must agree on what is missing.
        features, found = np.zeros((len(keys), *self.row_shape), "f"), np.zeros(len(keys), bool)
        if cached:
            features, found = hosts.from_leader(lambda: [*self._cache.read(keys, *self.row_shape)])
        features, missing = np.array(features), np.flatnonzero(~found)
        progress = Progress(len(missing), silent=not hosts.is_leader(), unit=self._unit)
        with closing(progress):
            progress.start_phase("", "features")
            for rows, inputs in self._batches(parts, np.sort(firsts[missing])):
                features[places[rows]] = fresh = self.computed(inputs)
                if not np.isfinite(fresh).all():
                    raise DivergedError(
                        "the frozen backbone gives features that are not finite. Check its "
                        "weights, and the scale of the inputs."
                    )
                if cached:
                    hosts.from_leader(functools.partial(self._cache.add, every_key[rows], fresh))
                progress.advance_by(len(rows))
        if cached and len(missing) and hosts.is_leader():
            caches.trim()
        return np.split(features[places], np.cumsum(sizes)[:-1])

    def domain(self, images: Domain, cached: bool = True) -> Domain:
        train, test = self.features(images.train.inputs, images.test.inputs, cached=cached)
        return replace(
            images,
            train=replace(images.train, inputs=train),
            test=replace(images.test, inputs=test),
        )

    def _batches(
        self, parts: tuple[Inputs, ...], rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Inputs]]:
        """Yields some `rows`, which count through all parts, and their inputs."""
        size, start = CHUNKS_IN_A_FILE * chunk_size(self._shape), 0
        for inputs in parts:
            own = rows[(start <= rows) & (rows < start + len(inputs))]
            for first in range(0, len(own), size):
                batch = own[first : first + size]
                yield batch, inputs[batch - start]
            start += len(inputs)

    @functools.cached_property
    def _cache(self) -> FeatureCache:
        model = self._settings.model
        code: object = model.heads, model.norm_epsilon, model.activation, model.pooling
        if model.takes_texts:
            code = code, model.text.unit_length
        if model.factory:  # Its whole computation, since the file may import others.
            inputs = np.zeros((1, *self.network.architecture.input_shape), np.float32)
            code = jax.jit(Network.features).lower(self.network, inputs).as_text()
        weights = digest_of(self.network.batch_stats), code, self._settings.precision
        # Each kind of device rounds in its own way, and hosts may share a home folder.
        return FeatureCache.of(weights, self._shape, self._view, jax.devices()[0].device_kind)
