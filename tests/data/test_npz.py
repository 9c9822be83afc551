import zipfile

import numpy as np
import pytest

from spma_jax.data.arrays import fingerprint
from spma_jax.data.sources import read_images
from spma_jax.settings.run import DataSettings
from tests import tiny

CLEAN = tiny.image_arrays()


def read(path, changes=None, **settings):
    arrays = CLEAN | (changes or {})
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return read_images(DataSettings(source=str(path), **settings))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my images.npz"


def test_reads_names_and_can_keep_the_first_images_of_each_class(path):
    domain = read(path, {"class_names": ["red", "grün", "blue"]}, train_per_class=2, sample="first")
    assert domain.class_names == ("red", "grün", "blue")
    np.testing.assert_array_equal(domain.train.inputs, CLEAN["x_train"][:6])
    np.testing.assert_array_equal(domain.test.labels, CLEAN["y_test"])


@pytest.mark.parametrize(
    "relabel",
    [
        lambda y: y[:, None],
        lambda y: 5 * y + 1,
        lambda y: y.astype(np.uint8),
        lambda y: y + 1.0,
        lambda y: np.eye(3)[y],
        lambda y: np.array(["ant", "bee", "cat"])[y],
        lambda y: np.array([b"8", b"9", b"10"])[y],
    ],
)
def test_labels_as_people_save_them(path, relabel):
    changes = {name: relabel(CLEAN[name]) for name in ("y_train", "y_test")}
    assert fingerprint(read(path, changes)) == fingerprint(read(path))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        lambda x: (x / 255).astype(np.float16),
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int64),
        lambda x: x.transpose(0, 3, 1, 2),
        np.asfortranarray,
    ],
)
def test_pixels_as_people_save_them(path, convert):
    changes = {name: convert(CLEAN[name]) for name in ("x_train", "x_test")}
    assert fingerprint(read(path, changes)) == fingerprint(read(path))


def test_text_labels_take_the_order_of_class_names(path):
    names = np.array(["red", "green", "blue"])
    domain = read(
        path, {n: names[CLEAN[n]] for n in ("y_train", "y_test")} | {"class_names": names}
    )
    assert domain.class_names == tuple(names)
    assert fingerprint(domain) == fingerprint(read(path))


@pytest.mark.parametrize(
    ("values", "class_names", "expected"),
    [
        (["1", "2", "10"], ["1", "10", "2"], ["1", "2", "10"]),
        ([0, 2, 3], list("abcd"), list("acd")),
    ],
)
def test_class_names_in_another_order_or_of_more_classes(path, values, class_names, expected):
    labels = {name: np.array(values)[CLEAN[name]] for name in ("y_train", "y_test")}
    domain = read(path, labels | {"class_names": class_names})
    assert [domain.class_names[label] for label in domain.train.labels[:3]] == expected


def test_image_size_scales_arrays_too(path):
    images = read(path, image_size=4).train.inputs
    assert images.shape == (18, 4, 4, 3)
    np.testing.assert_array_equal(images.mean((1, 2)).argmax(1), CLEAN["y_train"])


@pytest.mark.parametrize(("rows", "message"), [(10**11, "limit is 64"), (10**10, "is cut off")])
def test_an_array_is_refused_by_its_header(path, rows, message):
    with zipfile.ZipFile(path, "w") as archive, archive.open("x_train.npy", "w") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (rows, 4)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match=f"x_train.*{message}"):
        read_images(DataSettings(source=str(path)))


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
        ({"y_test": CLEAN["y_test"] + 1}, r"classes \[3\] are in only the test set"),
        ({"x_test": CLEAN["x_test"][:, :4]}, r"x_test \(4, 8, 3\)"),
        ({"x_train": CLEAN["x_train"] / 128 - 1}, "x_train must hold whole pixels.*from -1"),
        ({"x_train": CLEAN["x_train"] / 2}, "x_train must hold whole pixels"),
        ({"x_train": CLEAN["x_train"] * np.nan}, "x_train must hold whole pixels"),
        ({"x_train": CLEAN["x_train"] / 255, "x_test": CLEAN["x_test"] * 1.0}, "only one of"),
        ({"x_train": CLEAN["x_train"][:, :3]}, "channels could be first or last"),
        ({"x_train": np.full((18, 4), np.inf), "x_test": np.ones((18, 4))}, "x_train holds a NaN"),
        ({"y_train": CLEAN["y_train"] / 2}, "y_train must hold whole numbers or text"),
        ({"class_names": ["red"]}, "must name each of the 3 classes"),
        ({"class_names": ["red", "red", "blue"]}, "2 different names"),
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
