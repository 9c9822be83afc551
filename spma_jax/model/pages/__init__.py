"""Renders the pages about a model. Each is one file, which loads nothing and runs no script."""

import base64
import io

import jinja2
import numpy as np
from PIL import Image

from spma_jax.data.arrays import Split
from spma_jax.storage.records import Json
from spma_jax.system.messages import as_text

_PICTURE_SIDE, _LONGEST_TEXT = 160, 400


def rendered(template: str, **values: object) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return as_text(pages.get_template(template).render(**values))


def card(examples: Split, row: int, **further: object) -> Json:
    """Returns what a page shows of one example: its place, and its picture or text."""
    text = "" if examples.texts is None else examples.texts[row]
    return {
        "path": "" if examples.paths is None else str(examples.paths[row]),
        "text": text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…",
        "picture": _picture(np.asarray(examples.inputs[row : row + 1])[0]),
    } | further


def _picture(pixels: np.ndarray) -> str:
    """Returns the image as a JPEG in base64, or no text for any other input."""
    if pixels.ndim != 3:
        return ""
    image, file = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    image.resize((_PICTURE_SIDE * image.width // image.height, _PICTURE_SIDE)).save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
