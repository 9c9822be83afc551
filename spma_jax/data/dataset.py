"""A split, and the view that turns its stored rows into network inputs."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spma_jax.config.shift import ImageShift
from spma_jax.data import image_ops
from spma_jax.data.store import StoredImages
from spma_jax.data.trivial_augment import trivial_augment


@dataclass(frozen=True)
class View:
    """What happens to a uint8 image on its way to the network, in this order."""

    shift: ImageShift | None = None
    crop_padding: int = 0
    flip: bool = False
    trivial_augment: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __call__(self, image: jax.Array, own_key: jax.Array, step_key: jax.Array) -> jax.Array:
        """`own_key` is the same whenever this image is loaded; `step_key` is new each time."""
        image = image.astype(jnp.float32) / 255
        if self.shift is not None:
            # A shifted image is a fixed example of the new domain, its augmentation included.
            noise_key, step_key = jax.random.split(own_key)
            image = image_ops.shift_image(noise_key, image, self.shift)
        crop_key, flip_key = jax.random.split(step_key)
        if self.crop_padding:
            image = image_ops.random_crop(crop_key, image, self.crop_padding)
        if self.flip:
            image = image_ops.random_flip(flip_key, image)
        if self.trivial_augment:
            image = trivial_augment(jax.random.fold_in(step_key, 2), image)
        return (image - jnp.array(self.mean, image.dtype)) / jnp.array(self.std, image.dtype)


class Dataset(struct.PyTreeNode):
    """A pytree, so that compiled functions take it as an argument and not as a constant."""

    inputs: Any  # an array, or `StoredImages`, which reach the device only as windows
    labels: Any
    seed: Any  # of the randomness that is fixed for each image
    view: View | None = struct.field(pytree_node=False)  # None for feature rows
    # `inputs` holds just the rows that will be loaded, in their order.
    is_window: bool = struct.field(pytree_node=False, default=False)

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.inputs, StoredImages)

    def on_device(self) -> "Dataset":
        """Streamed data stays where it is."""
        return self if self.is_streamed else jax.device_put(self)

    def in_memory(self) -> "Dataset":
        return self.replace(inputs=np.asarray(self.inputs)) if self.is_streamed else self

    def take(self, rows: np.ndarray) -> "Dataset":
        """A copy of some rows. They are renumbered, so a shifted view draws other noise."""
        return self.replace(inputs=self.inputs[rows], labels=self.labels[rows])

    def first_row(self) -> "Dataset":
        """Enough to initialise a network by."""
        return self.take(np.arange(1)).in_memory()

    def unaugmented(self) -> "Dataset":
        plain = self.view and replace(self.view, crop_padding=0, flip=False, trivial_augment=False)
        return self.replace(view=plain)

    def load(self, rows: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """The network inputs of `rows`. Each depends on its own index, not on its batch."""
        inputs = self.inputs if self.is_window else self.inputs[rows]
        if self.view is None:
            return inputs
        fold_rows = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
        own_keys = fold_rows(jax.random.key(self.seed), rows)
        step_keys = own_keys if key is None else fold_rows(key, rows)
        return jax.vmap(self.view)(inputs, own_keys, step_keys)
