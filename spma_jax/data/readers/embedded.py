"""The benchmarks that need no download: a synthetic ribbon, and 8x8 digits."""

import numpy as np

from spma_jax.data.arrays import Domain, Split, first_per_class

CLASSES = 6
_TRAIN_PER_CLASS = 600
_TEST_PER_CLASS, _TEST_PER_DIGIT = 300, 50
_INPUT_DIM = 24
_NOISE = 0.1
_TURN = np.radians(25)
_WEIGHT_CHANGE = np.radians(20)


def ribbon_domains() -> tuple[Domain, Domain]:
    """Returns an old and a new domain for all seeds: a warped ribbon in 3-D, seen by two maps.

    The paper gives no construction, so this one is ours. The classes are wavy bands along the
    ribbon. Each map is a noisy random tanh layer; the new one sees the ribbon turned, through
    weights that partly differ.
    """
    # RandomState's stream is frozen across NumPy versions, and a workdir checks its data.
    rng = np.random.RandomState(0)
    weights, other_weights = rng.normal(scale=0.6, size=(2, 3, _INPUT_DIM))
    bias = rng.normal(scale=0.3, size=_INPUT_DIM)
    cos, sin = np.cos(_TURN), np.sin(_TURN)
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    new_weights = turn @ (np.cos(_WEIGHT_CHANGE) * weights + np.sin(_WEIGHT_CHANGE) * other_weights)

    def observe(input_map: np.ndarray, per_class: int) -> Split:
        labels = np.tile(np.arange(CLASSES, dtype=np.int32), per_class)
        clean = np.tanh(surface_points(labels, rng) @ input_map + bias)
        return Split((clean + rng.normal(scale=_NOISE, size=clean.shape)).astype("float32"), labels)

    names = tuple(f"band {label}" for label in range(CLASSES))
    old, new = (
        Domain(observe(input_map, _TRAIN_PER_CLASS), observe(input_map, _TEST_PER_CLASS), names)
        for input_map in (weights, new_weights)
    )
    return old, new


def surface_points(labels: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Returns a random point in each label's band of a rippled, twisting three-quarter ring."""
    across = rng.uniform(-1, 1, len(labels))
    along = (labels + rng.uniform(size=len(labels)) + 0.25 * np.sin(np.pi * across)) / CLASSES
    angle, twist = 1.5 * np.pi * along, np.pi * along
    radius = 1 + 0.35 * across * np.cos(twist)
    height = 0.35 * across * np.sin(twist) + 0.3 * np.sin(2 * angle)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], axis=1)


def read_digits() -> Domain:
    """Returns scikit-learn's copy of UCI's 8x8 digits, by Alpaydin and Kaynak."""
    from sklearn.datasets import load_digits  # It is slow to load.

    digits = load_digits()
    images = np.round(digits.images[..., None] * 255 / 16).astype(np.uint8)
    everything = Split(images, digits.target.astype(np.int32))
    test = first_per_class(everything.labels, _TEST_PER_DIGIT, np.random.RandomState(0))
    train = np.setdiff1d(np.arange(len(images)), test)
    return Domain(everything.take(train), everything.take(test), tuple("0123456789"))
