"""Maps HDR photos to sRGB, so that their white paper is white and not grey.

The curves are those of ITU-R BT.2100, and the level of white is that of BT.2408.
"""

import functools
import re
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageFilter

PROFILE = "nclx_profile"  # the key of an image's `info` under which pillow-heif puts its colour tag
_PQ, _HLG = 16, 18  # transfer functions, as ITU-T H.273 numbers them
_WHITE_NITS, _HLG_WHITE = 203, 0.75
# From linear BT.2020 and Display P3 to linear sRGB, by H.273's numbers for their primaries.
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_TABLE_SIDE = 65  # the most that Pillow takes
# Pillow reads neither an AVIF's nor a PNG's tag. Each holds the primaries and the transfer.
_TAGS = {
    "AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL),
    "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL),
}


def note_colours(image: Image.Image, header: bytes) -> None:
    """Copies the colour tag of a file's `header` to where pillow-heif puts a HEIC's."""
    tag = _TAGS.get(image.format or "")
    # With a gain map, the image that is decoded is an ordinary one, and the tag may be the map's.
    if tag and b"tmap" not in header and (found := tag.search(header)):
        primaries, transfer = map(ord, found.groups())
        profile = {"color_primaries": primaries, "transfer_characteristics": transfer}
        image.info[PROFILE] = profile


def to_srgb(image: Image.Image, profile: Mapping[str, int]) -> Image.Image:
    """Converts an HDR image to sRGB, clipped at white. Any other image is returned as it is."""
    transfer = profile.get("transfer_characteristics")
    if transfer not in (_PQ, _HLG):
        return image
    coloured = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return coloured.filter(_table(transfer, profile.get("color_primaries")))


@functools.cache
def _table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    signal = np.linspace(0, 1, _TABLE_SIDE)
    if transfer == _PQ:
        levels = _pq_nits(signal) / _WHITE_NITS
    else:
        levels = _hlg_light(signal) / _hlg_light(np.array(_HLG_WHITE))
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    light = np.stack([red, green, blue], -1) @ np.transpose(_TO_SRGB.get(primaries, np.eye(3)))
    # Pillow clips after it interpolates, so that white is met exactly. Its table ends at 2.
    light = np.clip(light, 0, 2)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, encoded.astype(np.float32))


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (32 / 2523)
    ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
    return 10_000 * ratio ** (8192 / 1305)


def _hlg_light(signal: np.ndarray) -> np.ndarray:
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, upper)
