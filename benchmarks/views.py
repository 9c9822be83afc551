"""Compares ways to fit a photo into a network's square, by `lda` on a frozen backbone."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from spma_jax.config.defaults import defaults
from spma_jax.config.settings import DataSettings, ModelSettings
from spma_jax.data import photos
from spma_jax.models.pretrained import load_pretrained
from spma_jax.training.extraction import Extractor

SIDE, PER_CLASS, SHOTS, DRAWS = 224, 14, 5, 200
_SIZE, _BICUBIC = (SIDE, SIDE), Image.Resampling.BICUBIC
VIEWS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "central 7/8": lambda photo: ImageOps.crop(ImageOps.fit(photo, (256, 256), _BICUBIC), 16),
    "grey pad": lambda photo: ImageOps.pad(photo, _SIZE, _BICUBIC, "grey"),
    "stretch": lambda photo: photo.resize(_SIZE, _BICUBIC),
    "black pad": lambda photo: ImageOps.pad(photo, _SIZE, _BICUBIC, "black"),
}


def extractor(name: str) -> Extractor:
    given = ModelSettings(pretrained=name, trainable="none"), DataSettings(image_size=SIDE)
    model, data, variables, _ = load_pretrained(*given)
    settings = replace(defaults("incremental"), model=model, data=data, precision="float32")
    return Extractor(settings, (*_SIZE, 3), variables)


def sample(folder: Path) -> tuple[list[Image.Image], np.ndarray]:
    """Returns some photos of each class folder, drawn at random, and their labels."""
    rng, found = np.random.RandomState(0), []
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    for paths in (sorted(each.iterdir()) for each in classes):
        for index in rng.choice(len(paths), PER_CLASS, replace=False):
            with photos.opened(paths[index]) as photo:
                found.append(photo.convert("RGB"))
    return found, np.repeat(np.arange(len(classes)), PER_CLASS)
