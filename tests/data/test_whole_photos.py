import jax
import numpy as np
import pytest
from PIL import Image

import spma_jax
from spma_jax.data.augment.image_ops import centre_crop, photo_corner
from spma_jax.data.dataset import Dataset, View
from spma_jax.data.readers.photos import Framing
from spma_jax.data.sources import read_images
from spma_jax.settings.incremental import IncrementalData
from tests import tiny
from tests.photos import write_classes

# A central square of 32 px, with a margin of 8
WHOLE = dict(image_size=28, min_crop_area=0.08, whole_photo=True)
SETTINGS, SHAPE = IncrementalData(**WHOLE), (48, 48, 3)


def framed(photo):
    return Framing(margin=SETTINGS.margin).resized(photo, SHAPE)


def noise(*size):
    return np.random.RandomState(0).randint(1, 256, (*size, 3), np.uint8)


@pytest.mark.parametrize(
    ("size", "corner"),
    [((64, 64), [8, 8]), ((60, 80), [8, 3]), ((96, 64), [0, 8]), ((20, 90), [8, 0])],
)
def test_even_a_black_photo_is_found_in_its_frame(size, corner):
    assert photo_corner(framed(np.zeros((*size, 3), np.uint8))).tolist() == corner


@pytest.mark.parametrize("size", [(48, 48), (61, 80), (96, 64), (20, 90)])
def test_the_central_crop_is_as_without_a_frame(size):
    usual = centre_crop(Framing().resized(noise(*size), (32, 32, 3)), 28)
    np.testing.assert_allclose(centre_crop(framed(noise(*size)), 28), np.int32(usual), atol=1)


@pytest.mark.parametrize("is_upright", [False, True])
def test_random_crops_reach_both_ends_and_never_the_frame(is_upright):
    photo = np.zeros((32, 44, 3), np.uint8)
    photo[..., 0] = photo[:, :5, 1] = photo[:, -5:, 2] = 255  # The square cuts 6 px off each end.
    stored = framed(photo.swapaxes(0, 1) if is_upright else photo)
    data = Dataset(np.stack([stored] * 100), None, 0, View.for_training(SETTINGS, SHAPE))
    crops = jax.jit(Dataset.load)(data, np.arange(100), jax.random.key(0))
    np.testing.assert_allclose(crops[..., 0], 1, atol=1e-5)
    share_with_an_end = (crops[..., 1:].max((1, 2)) > 0.99).mean(0)
    assert ((share_with_an_end > 0.1) & (share_with_an_end < 0.6)).all()


@pytest.mark.parametrize("size", [(48, 48), (30, 40)])
def test_arrays_and_files_are_framed_once(size, tmp_path):
    photo = noise(*size)
    np.savez(tmp_path / "a.npz", x_train=[photo] * 2, y_train=[0, 1])
    for name in "01":
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(photo).save(tmp_path / "photos" / name / "a.png")
    for source in map(str, (tmp_path / "a.npz", tmp_path / "photos")):
        read_images(IncrementalData(source, image_size=48))  # caches others of the same shape
        inputs = read_images(IncrementalData(source, **WHOLE)).train.inputs
        np.testing.assert_array_equal(inputs, [framed(photo)] * 2)


def test_the_name_of_a_views_cached_features_never_changes():
    assert repr(View.for_training(SETTINGS, SHAPE).unaugmented()) == (
        "View(shift=None, crop_padding=0, flip=False, trivial_augment=False, mean=(0.0,), "
        "std=(1.0,), size=28, min_crop_area=0.0)"
    )


@pytest.mark.slow
def test_a_model_sees_the_same_crop_of_a_file_an_array_and_a_folder(tmp_path):
    def oblong(pixels):
        return np.hstack([pixels, pixels[:, :3] // 2])

    write_classes(tmp_path / "known", "abcd", change=oblong)
    later = write_classes(tmp_path / "later", "ef", change=oblong)
    data = WHOLE | dict(source=str(tmp_path / "known"), image_size=7, num_classes=0)
    changes = {f"data.{name}": value for name, value in data.items()}
    spma_jax.run(tiny.digits(changes | {"methods": "replay", "num_tasks": 2}), tmp_path / "run")
    model = spma_jax.export(tmp_path / "run").update(later)
    assert len(model.class_names) == 6
    paths = sorted(later.glob("*/*"))
    batch = np.stack([model.preprocess(path) for path in paths])
    pixels = np.asarray(Image.open(paths[0]))
    np.testing.assert_array_equal(model.preprocess(pixels), batch[0])
    np.testing.assert_array_equal(
        batch[0, 1:], Framing(margin=1).resized(pixels, (10, 10, 3))[2:8, 1:8]
    )
    np.testing.assert_allclose(model.embed(later)["features"], model.features(batch), atol=1e-5)
