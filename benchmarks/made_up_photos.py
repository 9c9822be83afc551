"""Writes folders of JPEGs of any size, from the two photos that scikit-learn ships."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

TWELVE_MEGAPIXELS = (4000, 3000)
_CLASSES, _GRAIN = 6, 7  # Without a sensor's grain, a large JPEG would be too quick to decode.


def write_photos(folder: Path, count: int, size: tuple[int, int], seed: int) -> list[Path]:
    """Writes `count` photos into class folders. A class is windows of one part of one photo."""
    rng, paths = np.random.RandomState(seed), []
    scenes = [Image.fromarray(scene) for scene in load_sample_images().images]
    grain = rng.normal(0, _GRAIN, (size[1], size[0], 3)).astype(np.int16)
    for number in range(count):
        part, scene = divmod(label := number % _CLASSES, len(scenes))
        left, top = 160 * part + rng.uniform(0, 40), 80 * part + rng.uniform(0, 40)
        window = scenes[scene].resize(size, box=(left, top, left + 280, top + 210))
        paths.append(folder / f"class{label}" / f"{number}.jpg")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        pixels = (np.asarray(window) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(paths[-1], quality=92)
    return paths
