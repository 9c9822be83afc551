import jax
import numpy as np
import pytest

from spma_jax.data.augment import image_ops
from spma_jax.data.dataset import Dataset, View
from spma_jax.settings.shift import ImageShift
from tests import tiny

IMAGES = tiny.image_arrays(size=16)["x_train"]


def load(view, rows, *, step=None, seed=0, images=IMAGES):
    data = Dataset(images, None, np.uint32(seed), view)
    key = None if step is None else jax.random.key(step)
    return np.asarray(jax.jit(Dataset.load)(data, np.array(rows), key))


def test_scales_and_normalises():
    view = View(mean=(0.1, 0.2, 0.3), std=(0.5,))
    np.testing.assert_allclose(load(view, [3]), (IMAGES[[3]] / 255 - view.mean) / 0.5, atol=1e-6)


def test_a_shifted_image_is_the_same_in_every_batch_and_epoch():
    view = View(shift=ImageShift(), crop_padding=2, flip=True)
    np.testing.assert_array_equal(load(view, [4, 1], step=0)[0], load(view, [2, 4], step=1)[1])
    assert (load(view, [4, 1], step=0) != load(view, [4, 1], step=0, seed=1)).any()


def test_the_noise_has_its_strength_and_differs_between_images():
    grey = np.full_like(IMAGES, 128)
    centres = load(View(shift=ImageShift()), range(18), images=grey)[:, 6:10, 6:10]
    assert centres.std(0, ddof=1).mean() == pytest.approx(0.03, rel=0.1)


def test_augmentation_draws_every_crop_and_flip_afresh():
    padded = np.pad(IMAGES[0], ((1, 1), (1, 1), (0, 0)))
    crops = [padded[top : top + 16, left : left + 16] for top in range(3) for left in range(3)]
    expected = {crop[:, ::direction].tobytes() for crop in crops for direction in (1, -1)}
    drawn = [load(View(crop_padding=1, flip=True), [0], step=step)[0] for step in range(200)]
    assert {np.rint(255 * image).astype(np.uint8).tobytes() for image in drawn} == expected


def test_a_resized_crop_is_a_window_of_the_asked_areas_and_ratios():
    ramps = np.dstack(np.mgrid[:64, :64]).astype(np.float32)
    keys = jax.random.split(jax.random.key(0), 200)
    crops = jax.vmap(lambda key: image_ops.random_resized_crop(key, ramps, 16, 0.25))(keys)
    height, width = 2 * (crops[:, 12, 12] - crops[:, 4, 4]).T / 64
    areas = height * width
    assert 0.24 < areas.min() < 0.3 < 0.9 < areas.max() < 1.01
    assert 0.74 < (width / height).min() < 0.8 < 1.25 < (width / height).max() < 1.35
    assert np.ptp(crops[:, 8, 8, 0]) > 16
    assert (np.diff(crops[:, :, 8, 0]) > 0.3 * 4 * height[:, None]).all()  # never past an edge


def test_without_augmentation_the_window_is_the_central_one():
    image = np.arange(64, dtype=np.uint8).reshape(8, 8, 1)
    view, key = View(size=6, min_crop_area=0.5).unaugmented(), jax.random.key(0)
    np.testing.assert_allclose(255 * view(image, key, key), image[1:7, 1:7], atol=1e-4)
