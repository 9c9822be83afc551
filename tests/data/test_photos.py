import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from spma_jax.data.readers import photos

COLOURS = np.array([[250, 10, 10], [10, 200, 10], [255, 255, 255], [0, 30, 120]], np.uint8)
INDICES = np.random.RandomState(0).randint(0, 4, (6, 6)).astype(np.uint8)
CLEAN, GREY = COLOURS[INDICES], COLOURS[INDICES][..., 1]
HIDDEN = (INDICES == 2)[..., None]


def palette(colours):
    image = Image.fromarray(INDICES)
    image.putpalette(colours.tobytes())
    return image


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return {"exif": exif}


SAVED = {
    "a.BMP": (Image.fromarray(CLEAN), {}),
    "a.webp": (Image.fromarray(CLEAN), {"lossless": True}),
    "really a png.jpg": (Image.fromarray(CLEAN), {"format": "PNG"}),
    "palette.gif": (palette(COLOURS), {}),
    "palette.png": (palette(COLOURS * np.uint8([[1], [1], [0], [1]])), {"transparency": 2}),
    "cmyk.tif": (Image.fromarray(CLEAN).convert("CMYK"), {}),
    "alpha.png": (Image.fromarray(np.dstack([CLEAN * ~HIDDEN, np.uint8(255) * ~HIDDEN])), {}),
    "turned.png": (Image.fromarray(np.rot90(CLEAN)), orientation(6)),
    "turned.tif": (Image.fromarray(np.rot90(CLEAN, -1)), orientation(8)),
    "grey.png": (Image.fromarray(GREY), {}),
    "grey 16.png": (Image.fromarray(GREY * np.uint16(257)), {}),
    "grey 16.pgm": (Image.fromarray(GREY * np.uint16(257)), {}),
    "grey floats.tif": (Image.fromarray(GREY / np.float32(255)), {}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_photo_as_people_save_it_gives_the_clean_pixels(name, tmp_path):
    image, options = SAVED[name]
    image.save(tmp_path / name, **options)
    expected = np.dstack([GREY] * 3) if "grey" in name else CLEAN
    np.testing.assert_array_equal(photos.Framing().read(tmp_path / name, CLEAN.shape), expected)


@pytest.mark.parametrize("value", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(value, tmp_path):
    Image.fromarray(CLEAN).save(tmp_path / "a.jpg", **orientation(value))
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg"))
    np.testing.assert_array_equal(photos.Framing().read(tmp_path / "a.jpg", CLEAN.shape), expected)


def test_a_wide_photo_is_cut_about_its_centre():
    wide = np.pad(CLEAN, ((0, 0), (3, 3), (0, 0)))
    np.testing.assert_array_equal(photos.Framing().resized(wide, CLEAN.shape), CLEAN)


def test_too_many_pixels_are_refused_by_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as the command does
    (tmp_path / "huge.pgm").write_bytes(b"P5 16000 16000 255 ")
    with pytest.raises(ValueError) as raised:
        photos.Framing().read(tmp_path / "huge.pgm", CLEAN.shape)
    assert "huge.pgm: it has 16000x16000 pixels, and the limit is 250,000,000" in str(raised.value)


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_a_large_jpeg_is_decoded_smaller_and_looks_the_same(fit, tmp_path):
    scene = Image.fromarray(load_sample_images().images[0][:424])
    exif = Image.Exif()
    exif[0x0112] = 6  # It lies on its side.
    scene.save(path := tmp_path / "large.jpg", exif=exif)
    full, reduced = (
        photos.Framing(fit=fit, reduces_jpegs=on).read(path, (24, 24, 3)) for on in (False, True)
    )
    assert 0 < np.abs(np.int16(full) - reduced).mean() < 2
    with Image.open(path) as image:  # A caller's own image is left as it is.
        np.testing.assert_array_equal(photos.Framing(fit=fit).pixels(image, (24, 24, 3)), full)
        assert image.size == scene.size
    shape = (200, 200, 3)  # That is over a quarter of its side.
    np.testing.assert_array_equal(
        *(photos.Framing(fit=fit, reduces_jpegs=on).read(path, shape) for on in (False, True))
    )
