"""TrivialAugmentWide's operations in Pillow, called as torchvision calls them."""

from PIL import Image, ImageEnhance, ImageOps


def affine(image: Image.Image, *coefficients: float) -> Image.Image:
    return image.transform(
        image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    )


# `m` runs from -1 to 1.
PILLOW = {
    "identity": lambda image, m: image,
    "shear_x": lambda image, m: affine(image, 1, 0.99 * m, 0, 0, 1, 0),
    "shear_y": lambda image, m: affine(image, 1, 0, 0, 0.99 * m, 1, 0),
    "translate_x": lambda image, m: affine(image, 1, 0, -int(32 * m), 0, 1, 0),
    "translate_y": lambda image, m: affine(image, 1, 0, 0, 0, 1, -int(32 * m)),
    "rotate": lambda image, m: image.rotate(135 * m, Image.Resampling.BILINEAR),
    "brightness": lambda image, m: ImageEnhance.Brightness(image).enhance(1 + 0.99 * m),
    "colour": lambda image, m: ImageEnhance.Color(image).enhance(1 + 0.99 * m),
    "contrast": lambda image, m: ImageEnhance.Contrast(image).enhance(1 + 0.99 * m),
    "sharpness": lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + 0.99 * m),
    "posterize": lambda image, m: ImageOps.posterize(image, 8 - round(6 * abs(m))),
    "solarize": lambda image, m: ImageOps.solarize(image, round(255 * (1 - abs(m)), 6)),
    "autocontrast": lambda image, m: ImageOps.autocontrast(image),
    "equalize": lambda image, m: ImageOps.equalize(image),
}
