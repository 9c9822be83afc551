"""Turns an image file into the uint8 pixels that a network is given."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from spma_jax.data.readers import hdr
from spma_jax.settings.run import DataSettings
from spma_jax.system.errors import UsageError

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
        "hif",
    )
)
# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "DIB", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA")
_DECODED_PER_STORED = 2  # pixels along a side. With fewer, fine patterns would alias.
_JPEG_START, _HEADER_BYTES = b"\xff\xd8\xff", 2**14
# What turns an image upright, for the EXIF orientations from 2 on.
_TRANSPOSES = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_UPRIGHT = {tag: Image.Transpose[name] for tag, name in enumerate(_TRANSPOSES.split(), 2)}


@dataclass(frozen=True)
class Framing:
    """How an image is fitted to its stored shape. Caches key on its `repr`."""

    interpolation: str = "bilinear"
    pixel_range: Range = ()
    fit: str = "crop"  # as `data.fit`
    margin: int = 0  # The central square is so much smaller, and the photo's ends lie beside it.
    maps_hdr: bool = True
    reduces_jpegs: bool = True

    @classmethod
    def of(cls, settings: DataSettings) -> "Framing":
        fit = "crop" if settings.crops_centre else settings.fit
        maps_hdr = settings.pixels == "checked"
        return cls(
            settings.interpolation,
            settings.pixel_range,
            fit,
            settings.margin,
            maps_hdr,
            settings.reduce_jpegs,
        )

    def read(self, path: str | os.PathLike[str], shape: Shape) -> np.ndarray:
        """Reads an image file, and fits it to `shape` as `pixels` does."""
        with opened(path) as image:
            return self.decoded(image, shape)

    def decoded(self, image: Image.Image, shape: Shape) -> np.ndarray:
        """Returns `pixels` of a file just `opened`. Of a large JPEG, it skips the finest detail."""
        if self.reduces_jpegs and image.format == "JPEG":
            fitted = max(image.size) if self.fit == "pad" else min(image.size)
            share = _DECODED_PER_STORED * max(shape[:2]) / fitted
            image.draft(None, (math.ceil(share * image.width), math.ceil(share * image.height)))
        return self.pixels(image, shape)

    def pixels(self, image: Image.Image, shape: Shape) -> np.ndarray:
        """Rotates an image upright, fills transparency with white, and fits it to `shape`."""
        height, width, channels = shape
        image = self._opaque(image).convert("RGB" if channels == 3 else "L")
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.margin:
            return _framed(image, width - 2 * self.margin, self.margin, resampling).reshape(shape)
        fitted = _padded if self.fit == "pad" else ImageOps.fit
        return np.asarray(fitted(image, (width, height), resampling)).reshape(shape)

    def resized(self, pixels: np.ndarray, shape: Shape) -> np.ndarray:
        """Fits a uint8 array, with or without a channel axis, to `shape` as `pixels` does."""
        if pixels.shape == shape and not self.margin:
            return pixels
        is_grey = pixels.ndim == 3 and pixels.shape[-1] == 1
        return self.pixels(Image.fromarray(pixels[..., 0] if is_grey else pixels), shape)

    def _opaque(self, image: Image.Image) -> Image.Image:
        """Returns the image upright, with 8 bits a channel and no transparency."""
        if is_deep_colour(image) and self.pixel_range not in ((), (0, 65535)):
            raise UsageError(
                f"data.pixel_range cannot apply to 16-bit colour. {DEEP_COLOUR_ADVICE}"
            )
        image.load()  # Loading already applies a TIFF's orientation.
        # `exif_transpose` also rewrites the tags, and fails on any that is malformed.
        if (transpose := _UPRIGHT.get(_orientation(image))) is not None:
            image = image.transpose(transpose)
        colours = image.info.get(hdr.PROFILE) if self.maps_hdr else None
        if is_deep(image):  # `convert` would clip the values, and not scale them.
            image = Image.fromarray(eight_bit(np.asarray(image), self.pixel_range))
        if colours:
            image = hdr.to_srgb(image, colours)
        if not image.has_transparency_data:
            return image
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def upright_shape(path: str | os.PathLike[str]) -> Shape:
    with opened(path) as image:
        # Pillow gives a TIFF's size as it is once turned.
        is_sideways = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)
        return (image.width, image.height, 3) if is_sideways else (image.height, image.width, 3)


def is_deep(image: Image.Image) -> bool:
    """Returns True for pixels of floats or wide integers, whose scale the file does not say."""
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """Returns True for 16 bits in each of several channels. Pillow reads only the upper 8."""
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


def _padded(image: Image.Image, size: tuple[int, int], resampling: Image.Resampling) -> Image.Image:
    """Returns the whole photo, scaled to fit and centred on a grey background of `size`."""
    # `ImageOps.pad` fails on a strip that would be less than a pixel wide.
    scale = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(round(side * scale), 1) for side in image.size)
    ground = Image.new(image.mode, size, "grey")
    corner = (size[0] - width) // 2, (size[1] - height) // 2
    ground.paste(image.resize((width, height), resampling), corner)
    return ground


def _framed(image: Image.Image, side: int, margin: int, resampling: Image.Resampling) -> np.ndarray:
    """Returns the photo centred in a black square, with its shorter side scaled to `side`."""
    shorter = min(image.size)
    ends = [min((length - shorter) * side // (2 * shorter), margin) for length in image.size]
    size = side + 2 * ends[0], side + 2 * ends[1]
    pixels = np.atleast_3d(np.array(ImageOps.fit(image, size, resampling)))
    # A corner that is never black lets `image_ops.photo_corner` find the photo in its frame.
    pixels[0, 0] = np.maximum(pixels[0, 0], 1)
    return np.pad(pixels, [(margin - ends[1],) * 2, (margin - ends[0],) * 2, (0, 0)])


def _open(path: str | os.PathLike[str]) -> Image.Image:
    """Opens a file by its content and not its suffix, since photos are often just renamed."""
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    # The largest phone cameras pass the limit of `Image.open`, which is the whole process's.
    if header.startswith(_JPEG_START):
        return JpegImagePlugin.JpegImageFile(path)
    if _is_heic(header):
        import pillow_heif

        # Built directly, since registering the format would change Pillow for the whole process.
        return pillow_heif.HeifImageFile(os.fspath(path))
    image = Image.open(path, formats=_FORMATS)
    hdr.note_colours(image, header)
    return image


def _is_heic(header: bytes) -> bool:
    """Returns True for a HEIF container, unless its list of brands makes it an AVIF."""
    brands = header[8 : int.from_bytes(header[:4])]
    return header[4:8] == b"ftyp" and not re.search(b"avi[fs]", brands)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def usual_white(peak: float, *, is_float: bool) -> int:
    """Returns the value of white where no range is given."""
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
