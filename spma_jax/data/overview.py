"""Shows what was understood of a source, so that a misreading shows before any training."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from spma_jax.data.arrays import Domain, first_per_class, row_digests
from spma_jax.data.readers.photos import Framing

_ORIGINS = {
    "test": "the source's test set",
    "held-out": "held out",
    "cross-validated": "by cross-validation",
    "training": "the training set",
}
_TILE, _CAPTION, _SHEET_CLASSES, _SHEET_IMAGES = 96, 18, 60, 10


def listed(items: Sequence[str], most: int | None = 12) -> str:
    rest = len(items) - len(shown := items[:most])
    return ", ".join(shown) + (f" and {rest} more" if rest else "") or "none"


def understood(data: Any, most_classes: int | None = 12, found: Any = None) -> str:
    """Of a `Domain`, or of a protocol's data. `found` replaces what its `describe` gives."""
    found, classes = found or data.describe(), len(data.class_names)
    share = (
        f" A run learns {found['learned']} classes."
        if found.get("learned", classes) < classes
        else ""
    )
    counts = zip(data.class_names, found["image_counts"], strict=True)
    tests = " and ".join(
        f"{count} ({_ORIGINS[origin]})" for count, origin in found["scored_on"] if count
    )
    scored = f" Scored on {tests}." if tests else ""
    return (
        f"{len(data.class_names)} classes, with their training images: "
        f"{listed([f'{name} {count}' for name, count in counts], most_classes)}\n"
        f"Inputs of {'x'.join(map(str, data.input_shape))}.{scored}{share}"
    )


def duplicates(domain: Domain) -> list[list[str]]:
    """Each group of equal inputs that lie in different classes or splits, by their places."""
    groups: dict[bytes, list[tuple[str, str]]] = {}
    splits = {"train": domain.train} | (
        {} if domain.test is domain.train else {"test": domain.test}
    )
    for name, split in splits.items():
        paths = range(len(split.labels)) if split.paths is None else split.paths
        for key, label, path in zip(row_digests(split.inputs), split.labels, paths, strict=True):
            groups.setdefault(key, []).append((f"{name}, {domain.class_names[label]}", str(path)))
    spread = (group for group in groups.values() if len({place for place, _ in group}) > 1)
    return [[f"{path} ({place})" for place, path in group] for group in spread]


def contact_sheet(domain: Domain) -> bytes:
    """A PNG with a row of the first training images of each of the first classes."""
    names, train = domain.class_names[:_SHEET_CLASSES], domain.train
    sheet = Image.new("RGB", (_SHEET_IMAGES * _TILE, len(names) * (_TILE + _CAPTION)), "white")
    shown = first_per_class(train.labels, _SHEET_IMAGES)
    for label, name in enumerate(names):
        top = label * (_TILE + _CAPTION)
        ImageDraw.Draw(sheet).text((2, top + 3), name.encode(errors="replace").decode(), "black")
        for place, pixels in enumerate(
            np.asarray(train.inputs[shown[train.labels[shown] == label]])
        ):
            whole = Image.fromarray(Framing().resized(pixels, (*pixels.shape[:2], 3)))
            tile = ImageOps.contain(whole, (_TILE - 2, _TILE - 2))
            sheet.paste(tile, (place * _TILE, top + _CAPTION))
    sheet.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
