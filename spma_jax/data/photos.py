"""Turns an image file into the uint8 pixels that a network is given."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from spma_jax.errors import UsageError

Shape = tuple[int, ...]  # (height, width, channels)
# Given the shapes that a source's images have, returns the one that they are all brought to.
ChooseShape = Callable[[Iterator[Shape]], Shape]

Range = tuple[float, ...]  # the values of black and white, or empty for the type's usual ones

MAX_PIXELS = 250_000_000  # above the largest phone cameras
DEEP_COLOUR_ADVICE = "Save such images with 8 bits, or with all of 0..65535, or in an .npz."
LARGEST_KEPT_SIDE = 256  # of images that keep their own size
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "bmp", "dib", "tif", "tiff"),
        *("webp", "avif", "jp2", "j2k", "ppm", "pgm", "pbm", "pnm", "tga", "heic", "heif"),
    )
)
# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "DIB", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA")
_JPEG_START = b"\xff\xd8\xff"
# What turns an image upright, for the EXIF orientations from 2 on.
_TURNS = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_UPRIGHT = {tag: Image.Transpose[name] for tag, name in enumerate(_TURNS.split(), 2)}


def read_photo(
    path: str | os.PathLike[str],
    shape: Shape,
    interpolation: str = "bilinear",
    pixel_range: Range = (),
    margin: int = 0,
) -> np.ndarray:
    with opened(path) as image:
        return to_pixels(image, shape, interpolation, pixel_range, margin)


def upright_shape(path: str | os.PathLike[str]) -> Shape:
    with opened(path) as image:
        # Pillow gives a TIFF's size as it is once turned.
        is_sideways = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)
        return *image.size[:: 1 if is_sideways else -1], 3


def is_deep(image: Image.Image) -> bool:
    """Whether its pixels are floats or wide integers, whose scale the file does not say."""
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """Whether it has 16 bits in each of several channels. Pillow reads only the upper 8."""
    return not is_deep(image) and bool(re.search(";16[BLN]", repr(getattr(image, "tile", ""))))


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Opens an image lazily. Any error, also in later decoding, becomes one that names the file."""
    try:
        with _open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"it has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}"
                )
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders raises its own types.
        raise UsageError(f"cannot read the image {path}: {error}") from error


def to_pixels(
    image: Image.Image,
    shape: Shape,
    interpolation: str = "bilinear",
    pixel_range: Range = (),
    margin: int = 0,
) -> np.ndarray:
    """Turns an image upright, fills transparency with white, then resizes and centre-crops it.

    With a `margin`, the central square is so much smaller, and the photo's ends lie beside it.
    """
    height, width, channels = shape
    if is_deep_colour(image) and pixel_range not in ((), (0, 65535)):
        raise UsageError(f"data.pixel_range cannot apply to 16-bit colour. {DEEP_COLOUR_ADVICE}")
    image.load()  # Loading already applies a TIFF's orientation.
    # `exif_transpose` also rewrites the tags, and fails on any that is malformed.
    if (turn := _UPRIGHT.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if is_deep(image):  # `convert` would clip the values, and not scale them.
        image = Image.fromarray(eight_bit(np.asarray(image), pixel_range))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    resampling = Image.Resampling[interpolation.upper()]
    if margin:
        return _framed(image, width - 2 * margin, margin, resampling).reshape(shape)
    return np.asarray(ImageOps.fit(image, (width, height), resampling)).reshape(shape)


def _framed(image: Image.Image, side: int, margin: int, resampling: Image.Resampling) -> np.ndarray:
    """The photo in the middle of a black square, with its shorter side scaled to `side`."""
    shorter = min(image.size)
    ends = [min((length - shorter) * side // (2 * shorter), margin) for length in image.size]
    size = side + 2 * ends[0], side + 2 * ends[1]
    pixels = np.atleast_3d(np.array(ImageOps.fit(image, size, resampling)))
    # A corner that is never black lets `image_ops.photo_corner` find the photo in its frame.
    pixels[0, 0] = np.maximum(pixels[0, 0], 1)
    return np.pad(pixels, [(margin - ends[1],) * 2, (margin - ends[0],) * 2, (0, 0)])


def resized(
    pixels: np.ndarray, shape: Shape, interpolation: str = "bilinear", margin: int = 0
) -> np.ndarray:
    """Applies `to_pixels` to a uint8 array, with or without a channel axis."""
    if pixels.shape == shape and not margin:
        return pixels
    is_grey = pixels.ndim == 3 and pixels.shape[-1] == 1
    image = Image.fromarray(pixels[..., 0] if is_grey else pixels)
    return to_pixels(image, shape, interpolation, margin=margin)


def _open(path: str | os.PathLike[str]) -> Image.Image:
    with open(path, "rb") as file:
        start = file.read(len(_JPEG_START))
    # The largest phone cameras pass the limit of `Image.open`, which is the whole process's.
    if start == _JPEG_START:
        return JpegImagePlugin.JpegImageFile(path)
    if not os.fspath(path).lower().endswith((".heic", ".heif")):
        return Image.open(path, formats=_FORMATS)
    import pillow_heif

    # Built directly, since registering the format would change Pillow for the whole process.
    return pillow_heif.HeifImageFile(os.fspath(path))


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def usual_white(peak: float, *, is_float: bool) -> int:
    """The value of white where no range is given."""
    if not is_float:
        return 65535
    return 1 if peak <= 1 else 255


def eight_bit(values: np.ndarray, pixel_range: Range) -> np.ndarray:
    least, most = float(values.min()), float(values.max())
    black, white = pixel_range or (0, usual_white(most, is_float=values.dtype.kind == "f"))
    slack = (white - black) / 510  # what rounding hides
    if not black - slack <= least <= most <= white + slack:
        raise UsageError(
            f"its values run from {least:g} to {most:g}, outside {black:g}..{white:g}. "
            "data.pixel_range=LOW,HIGH gives the values of black and white."
        )
    scaled = (values - np.float64(black)) * 255 / (white - black)
    return np.clip(np.round(scaled), 0, 255).astype(np.uint8)
