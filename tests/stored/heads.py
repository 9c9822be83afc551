"""The launch behind each format's heads.zip, which runs in the current folder."""

from pathlib import Path

import numpy as np

from tests import photos, vits

METHODS = ("ncm", "lda", "ridge")
NAMES = ("cat", "Cat", "big  dog")
FLAGS = (
    *("--config=photos", "--workdir=run", "--config.model.pretrained=vit"),
    # At the weights' own image size, since format 1's digest of resampled ones depends on the CPU.
    "--config.data.train_per_class=6",
    f"--config.methods={','.join(METHODS)}",
)


def write_inputs():
    """Oblong photos, some of them twice, in classes of uneven size and doubtful names."""
    vits.write(Path("vit"))
    for name, count in zip(NAMES, (12, 9, 4), strict=True):
        for number in range(count):
            pixels = photos.picture(name, number % 7, (10, 20))
            photos.save(Path("photos", name, f"{number}.png"), pixels)


def scores(model):
    images = [model.preprocess(photos.picture(name, 50, (10, 20))) for name in NAMES]
    return np.asarray(model.predict(np.stack(images))).tolist()
