"""The embedded images: scikit-learn's 8x8 digits, from UCI's set by Alpaydin and Kaynak."""

import numpy as np

from spma_jax.data.arrays import Domain, Split, first_per_class

_TEST_PER_CLASS = 50


def read_digits() -> Domain:
    from sklearn.datasets import load_digits  # It is slow to load.

    digits = load_digits()
    images = np.round(digits.images[..., None] * 255 / 16).astype(np.uint8)
    everything = Split(images, digits.target.astype(np.int32))
    test = first_per_class(everything.labels, _TEST_PER_CLASS, np.random.RandomState(0))
    train = np.setdiff1d(np.arange(len(images)), test)
    return Domain(everything.take(train), everything.take(test), tuple("0123456789"))
