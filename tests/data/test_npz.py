import numpy as np
import pytest

from spma_jax.config.settings import DataSettings
from spma_jax.data.arrays import fingerprint
from spma_jax.data.sources import read_images
from tests import tiny

CLEAN = tiny.image_arrays()


def read(path, changes=None, **settings):
    arrays = CLEAN | (changes or {})
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return read_images(DataSettings(source=str(path), **settings))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my images.npz"


def test_reads_names_and_keeps_the_first_images_of_each_class(path):
    domain = read(path, {"class_names": ["red", "grün", "blue"]}, train_per_class=2)
    assert domain.class_names == ("red", "grün", "blue")
    np.testing.assert_array_equal(domain.train.inputs, CLEAN["x_train"][:6])
    np.testing.assert_array_equal(domain.test.labels, CLEAN["y_test"])


@pytest.mark.parametrize(
    "relabel", [lambda y: y[:, None], lambda y: 5 * y + 1, lambda y: y.astype(np.uint8)]
)
def test_labels_as_people_save_them(path, relabel):
    changes = {name: relabel(CLEAN[name]) for name in ("y_train", "y_test")}
    assert fingerprint(read(path, changes)) == fingerprint(read(path))


def test_grey_images_need_no_channel_axis_and_names_may_be_bytes(path):
    grey = {name: CLEAN[name][..., 0] for name in ("x_train", "x_test")}
    domain = read(path, grey | {"class_names": [b"red", "grün".encode(), b"blue"]})
    np.testing.assert_array_equal(domain.train.inputs, CLEAN["x_train"][..., :1])
    assert domain.class_names == ("red", "grün", "blue")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "no array y_test"),
        ({"y_train": CLEAN["y_train"][1:]}, r"y_train must be \(18,\)"),
        ({"y_test": CLEAN["y_test"] + 1}, r"labels \[0, 3\] are in only one"),
        ({"x_test": CLEAN["x_test"][:, :4]}, r"x_test \(4, 8, 3\)"),
        ({"x_train": CLEAN["x_train"] * 1.0}, "x_train must hold uint8"),
        ({"class_names": ["red"]}, "class_names has shape"),
        (
            {"class_names": np.array(["a", "b", None])},
            "class_names must be saved as numbers or text",
        ),
        ({"y_train": 0 * CLEAN["y_train"], "y_test": 0 * CLEAN["y_test"]}, "only one class"),
    ],
)
def test_a_bad_array_is_named(path, changes, message):
    with pytest.raises(ValueError, match=message):
        read(path, changes)


def test_a_cut_off_file_is_named(path):
    read(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"cannot use .*my images\.npz"):
        read_images(DataSettings(source=str(path)))


def test_normalisation_must_fit_the_channels(path):
    with pytest.raises(ValueError, match=r"data\.mean has 2 values"):
        read(path, mean=(0.5, 0.5))
