"""Converts users' arrays to standard inputs and labels, and rejects ambiguous ones."""

import numpy as np

from spma_jax.data.arrays import chunks
from spma_jax.data.readers.photos import Range, eight_bit

_CHANNELS = (1, 3)


def clean_inputs(arrays: dict[str, np.ndarray], pixel_range: Range = ()) -> list[np.ndarray]:
    """Converts arrays to uint8 NHWC images or float32 feature rows. They must share a scale."""
    for name, array in arrays.items():
        if array.dtype.kind not in "buif" or not array.size:
            raise ValueError(f"{name} must hold numbers, but is {array.dtype} of {array.shape}")
    if all(array.ndim == 2 for array in arrays.values()):
        return [_feature_rows(name, array) for name, array in arrays.items()]
    images = {name: _channels_last(name, array) for name, array in arrays.items()}
    if pixel_range and not all(_has_its_own_scale(a, pixel_range) for a in images.values()):
        return [np.stack([eight_bit(image, pixel_range) for image in a]) for a in images.values()]
    unit = {name: a.dtype.kind in "bf" and a.max() <= 1 for name, a in images.items()}
    cleaned = [_pixels(name, array, unit[name]) for name, array in images.items()]
    if len({unit[name] for name, array in images.items() if array.dtype.kind == "f"}) > 1:
        raise ValueError(f"only one of {' and '.join(arrays)} is scaled to 0..1")
    return cleaned


def clean_labels(name: str, labels: np.ndarray, count: int) -> np.ndarray:
    """Converts a vector, a column or one-hot rows of labels to a vector of integers or text."""
    if labels.ndim == 2 and labels.shape[1] > 1 and _is_one_hot(labels):
        labels = labels.argmax(1)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} must be ({count},), one for each input, not {labels.shape}")
    labels = labels.ravel()
    if labels.dtype.kind in "SU":
        text = as_text(labels)
        # Numeric text becomes integers, so that "10" sorts after "9".
        is_plain = all(v.isdecimal() and len(v) < 18 and v == str(int(v)) for v in np.unique(text))
        return text.astype(np.int64) if is_plain else text
    if labels.dtype.kind not in "buif" or not (np.isfinite(labels) & (labels % 1 == 0)).all():
        raise ValueError(f"{name} must hold whole numbers or text")
    return labels.astype(np.int64)


def as_text(values: np.ndarray) -> np.ndarray:
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)


def _is_one_hot(labels: np.ndarray) -> bool:
    is_binary = labels.dtype.kind in "buif" and np.isin(labels, (0, 1)).all()
    return bool(is_binary and (labels.sum(1) == 1).all())


def _feature_rows(name: str, rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32, copy=False)
    if not all(np.isfinite(part).all() for part in chunks(rows)):
        raise ValueError(f"{name} holds a NaN or an infinity")
    return rows


def _channels_last(name: str, images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    if images.ndim != 4 or not {images.shape[1], images.shape[3]} & set(_CHANNELS):
        raise ValueError(
            f"{name} must be feature rows, or images with 1 or 3 channels, not {images.shape}"
        )
    if images.shape[1] in _CHANNELS and images.shape[3] in _CHANNELS:
        raise ValueError(f"{name} is {images.shape}, so its channels could be first or last")
    return images if images.shape[3] in _CHANNELS else images.transpose(0, 2, 3, 1)


def _has_its_own_scale(images: np.ndarray, pixel_range: Range) -> bool:
    """Returns True if the pixels already lie in 0..255 or 0..1, so the range does not apply."""
    if images.dtype.kind in "iu":
        return images.dtype == np.uint8 or pixel_range[1] <= 1
    return pixel_range[1] >= 255 and bool(0 <= images.min() <= images.max() <= 1)


def _pixels(name: str, images: np.ndarray, is_unit: bool) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    low, high = images.min(), images.max()
    pixels = np.empty(images.shape, np.uint8)
    is_whole = 0 <= low <= high <= 255
    # One image at a time, since a float copy of them all may not fit.
    for row in range(len(images) if is_whole else 0):
        pixels[row] = np.round(images[row] * np.float32(255)) if is_unit else images[row]
        is_whole &= is_unit or np.array_equal(pixels[row], images[row])
    if not is_whole:
        raise ValueError(
            f"{name} must hold whole pixels in 0..255 or floats in 0..1, but its {images.dtype} "
            f"values run from {low:.4g} to {high:.4g}. The config's data.pixel_range "
            "sets another scale. In `fit`, a backbone of your own takes floats as they are."
        )
    return pixels
