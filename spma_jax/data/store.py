"""Images that stay on the host or on disk, and are read a batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class StoredImages:
    """Some rows of a uint8 NHWC array. Indexing picks rows, and only `np.asarray` reads them."""

    # Called for each read, since an open memory map's pages would count as the process's memory.
    open: Callable[[], np.ndarray]
    rows: np.ndarray
    image_shape: tuple[int, ...]

    @classmethod
    def of(cls, open_array: Callable[[], np.ndarray]) -> "StoredImages":
        count, *image_shape = open_array().shape
        return cls(open_array, np.arange(count), tuple(image_shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.image_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> "StoredImages":
        return replace(self, rows=self.rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.open()[self.rows], dtype)
