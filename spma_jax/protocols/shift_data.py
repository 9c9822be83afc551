"""The shift protocol's data: an old and a new domain with the same classes."""

from dataclasses import dataclass, replace

import numpy as np

from spma_jax.config.shift import ShiftSettings
from spma_jax.data.arrays import Domain, Split, fingerprint
from spma_jax.data.dataset import Dataset, View
from spma_jax.data.ribbon import ribbon_domains
from spma_jax.data.sources import read_images
from spma_jax.training.method import derive_seed


@dataclass(frozen=True)
class ShiftData:
    old_train: Dataset
    old_train_unaugmented: Dataset
    old_test: Dataset
    new_train: Dataset
    new_test: Dataset
    class_names: tuple[str, ...]
    fingerprint: str

    def seeded(self, seed: int) -> "ShiftData":
        """The same arrays, with this run seed's draw of the shift's noise."""
        return replace(
            self,
            new_train=self.new_train.replace(seed=derive_seed(seed, "new train")),
            new_test=self.new_test.replace(seed=derive_seed(seed, "new test")),
        )


def load_shift_data(settings: ShiftSettings) -> ShiftData:
    data = settings.data
    if data.source == "ribbon":
        old, new = (d.capped(data.train_per_class, data.test_per_class) for d in ribbon_domains())
        train, test = _on_device(old)
        return ShiftData(
            train, train, test, *_on_device(new), old.class_names, fingerprint(old, new)
        )

    domain = read_images(data)
    train, test = _on_device(domain)
    plain = View(mean=data.mean, std=data.std)
    augmented = replace(plain, crop_padding=data.crop_padding, flip=data.flip)
    return ShiftData(
        old_train=train.replace(view=augmented),
        old_train_unaugmented=train.replace(view=plain),
        old_test=test.replace(view=plain),
        new_train=train.replace(view=replace(augmented, shift=settings.shift)),
        new_test=test.replace(view=replace(plain, shift=settings.shift)),
        class_names=domain.class_names,
        fingerprint=fingerprint(domain),
    )


def _on_device(domain: Domain) -> tuple[Dataset, Dataset]:
    def place(split: Split) -> Dataset:
        return Dataset(split.inputs, split.labels, np.uint32(0), view=None).on_device()

    return place(domain.train), place(domain.test)
