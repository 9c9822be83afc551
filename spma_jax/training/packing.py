"""Encodes texts of any lengths in a few static shapes, by packing several into each row."""

from collections.abc import Iterator
from typing import cast

import jax
import numpy as np

from spma_jax.networks.architectures import Params
from spma_jax.networks.text_encoder import TextEncoder
from spma_jax.training.programs import jitted

_SHORTEST_ROW, _USUAL_ROW = 16, 64  # tokens. Attention over a longer row costs more than it saves.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 8192  # in one call


def text_features(encoder: TextEncoder, variables: Params, ids: np.ndarray) -> np.ndarray:
    """Returns the features of (n, tokens) ids, whose trailing zeros are padding."""
    lengths = ids.shape[1] - np.argmax(ids[:, ::-1] != 0, axis=1)
    features = np.zeros((len(ids), encoder.model.width), np.float32)
    for width, rows in _calls(lengths):
        tokens, positions = np.zeros((2, len(rows), width), np.int32)
        texts, starts = [], []
        for row, members in enumerate(rows):
            start = 0
            for text in members:
                end = start + lengths[text]
                tokens[row, start:end] = ids[text, : end - start]
                positions[row, start:end] = np.arange(end - start)
                texts.append(text)
                starts.append(row * width + start)
                start = end
        encoded = jitted(_encoded, encoder)(variables["params"], tokens, positions)
        features[texts] = np.asarray(encoded).reshape(tokens.size, -1)[starts]
    return features


def _calls(lengths: np.ndarray) -> Iterator[tuple[int, list[list[int]]]]:
    """Yields the width of each call's rows, and the texts in each of them."""
    is_on_cpu = jax.default_backend() == "cpu"
    for width, rows in _packed(lengths).items():
        size = max((_CPU_TOKENS if is_on_cpu else _ACCELERATOR_TOKENS) // width, 1)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            if len(part) == 1 or (is_on_cpu and len(part) < size):
                yield from ((width, [row]) for row in part)
            else:
                yield width, part + [[]] * (size - len(part))


def _packed(lengths: np.ndarray) -> dict[int, list[list[int]]]:
    """Returns rows of texts by their widths. Each row takes the longest texts that still fit."""
    waiting: dict[int, list[int]] = {}
    for text, length in enumerate(lengths.tolist()):
        waiting.setdefault(length, []).append(text)
    least = max(_SHORTEST_ROW, min(int(lengths.sum()), _USUAL_ROW))
    rows: dict[int, list[list[int]]] = {}
    while waiting:
        room = width = 2 ** (max(*waiting, least) - 1).bit_length()
        rows.setdefault(width, []).append(row := [])
        while length := max((length for length in waiting if length <= room), default=0):
            row.append(waiting[length].pop())
            room -= length
            if not waiting[length]:
                del waiting[length]
    return rows


def _encoded(
    encoder: TextEncoder, params: Params, ids: jax.Array, positions: jax.Array
) -> jax.Array:
    return cast(jax.Array, encoder.apply({"params": params}, ids, positions, method="packed"))
