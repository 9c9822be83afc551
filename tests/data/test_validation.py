import zipfile

import numpy as np
import pytest
from PIL import Image

from spma_jax.data.sources import read_images
from spma_jax.settings.run import DataSettings
from tests import tiny

ARRAYS = tiny.image_arrays(per_class=10)


def npz(folder):
    np.savez(path := folder / "data.npz", x_train=ARRAYS["x_train"], y_train=ARRAYS["y_train"])
    with zipfile.ZipFile(path, "a") as archive:
        for name in ("x_test.npy", "y_test.npy"):
            archive.writestr(name, "unreadable")
    return path


def npy_folder(folder):
    for name in ("x", "y"):
        np.save(folder / f"{name}_train.npy", ARRAYS[f"{name}_train"])
        (folder / f"{name}_test.npy").write_text("unreadable")
    return folder


def photos(folder, splits=("train", "test")):
    for row, (image, label) in enumerate(zip(ARRAYS["x_train"], ARRAYS["y_train"], strict=True)):
        for split in splits:
            (path := folder / split / str(label) / f"{row}.png").parent.mkdir(0o777, True, True)
            path.write_text("unreadable") if split == "test" else Image.fromarray(image).save(path)
    return folder


def images(split):
    return {image.tobytes() for image in np.asarray(split.inputs)}


@pytest.mark.parametrize("write", [npz, npy_folder, photos])
def test_validation_splits_the_training_images_and_reads_no_test_image(write, tmp_path):
    source = str(write(tmp_path))
    domain = read_images(DataSettings(source, validation=True))
    assert [np.bincount(s.labels).tolist() for s in (domain.train, domain.test)] == [
        [8] * 3,
        [2] * 3,
    ]
    assert images(domain.train) | images(domain.test) == {x.tobytes() for x in ARRAYS["x_train"]}
    with pytest.raises(ValueError, match=r"test|magic"):
        read_images(DataSettings(source))


def test_validation_stays_clear_of_the_hold_out_of_a_source_with_no_test_set(tmp_path):
    source = str(photos(tmp_path, ["all"]) / "all")
    plain, validation = (read_images(DataSettings(source, validation=v)) for v in (False, True))
    assert images(validation.train) | images(validation.test) == images(plain.train)
