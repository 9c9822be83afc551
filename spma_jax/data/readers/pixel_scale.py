"""Checks the scale of images with more than 8 bits, where the user has given none."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from spma_jax.data.readers import photos
from spma_jax.system.errors import UsageError

_FAINTEST = 1 / 16  # of white, which would leave 17 grey levels at most
_ADVICE = "Give the values of black and white, as in --config.data.pixel_range=0,{:.7g}"


class Peaks:
    """The brightest value of each deep image that is not all black."""

    def __init__(self) -> None:
        self._by_kind: dict[str, list[tuple[float, Path]]] = {"I": [], "F": [], "colour": []}

    def add(self, image: Image.Image, path: Path) -> None:
        if photos.is_deep_colour(image):
            self._by_kind["colour"].append((257.0 * np.asarray(image.convert("RGB")).max(), path))
        elif photos.is_deep(image) and (peak := float(np.asarray(image).max())):
            self._by_kind[image.mode[0]].append((peak, path))

    def require_usual_scale(self, *, of_most: bool) -> None:
        """Refuses the images if all, or with `of_most` half of them, would be nearly black."""
        floats = self._by_kind["F"]
        if floats and min(floats)[0] <= 1 < max(floats)[0]:
            mixed = f"{min(floats)[1]} has floats up to 1, but {max(floats)[1]} above"
            raise UsageError(f"{mixed}. {_ADVICE.format(max(floats)[0])}")
        for kind, peaks in self._by_kind.items():
            if not peaks:
                continue
            (usual, _), (most, path) = sorted(peaks)[(len(peaks) - 1) // 2], max(peaks)
            white = photos.usual_white(most, is_float=kind == "F")
            if most < _FAINTEST * white:
                fitting = most if kind == "F" else max(2 ** int(most).bit_length() - 1, 255)
                advice = photos.DEEP_COLOUR_ADVICE if kind == "colour" else _ADVICE.format(fitting)
                raise UsageError(
                    f"in images such as {path} no value is above {most:g} of {white}, so they "
                    f"would be nearly black. {advice}"
                )
            if of_most and usual < _FAINTEST * white:
                raise UsageError(
                    f"half of the images have no value above {usual:g} of {white}, so they would "
                    f"be nearly black, but {path} reaches {most:g}. Save them all on one scale. "
                    f"If they are meant to be so dark, give --config.data.pixel_range=0,{white}"
                )


def float_range(paths: Iterable[Path]) -> photos.Range:
    """Returns black and white for a source of floats that `Peaks` has checked, or else ()."""
    for path in paths:
        with photos.opened(path) as image:
            if image.mode != "F":
                break
            if peak := np.asarray(image).max():
                return 0.0, float(photos.usual_white(peak, is_float=True))
    return ()
