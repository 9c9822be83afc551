"""The usual input pipeline of PyTorch: a DataLoader whose workers transform images by Pillow."""

import math
import os
import random
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor

from benchmarks.pillow_operations import PILLOW, affine

_OPERATIONS = tuple(PILLOW.values())


class Images(torch.utils.data.Dataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray, settings: Any) -> None:
        self.images, self.labels, self.settings = images, labels, settings
        self.mean, self.std = (
            torch.tensor(settings["data"][name])[:, None, None] for name in ("mean", "std")
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        view = self._shifted if self.settings["protocol"] == "shift" else self._augmented
        pixels = view(Image.fromarray(self.images[row]))
        return (pixels - self.mean) / self.std, int(self.labels[row])

    def plain(self) -> Tensor:
        """All images, with no shift or augmentation."""
        return (torch.from_numpy(self.images).permute(0, 3, 1, 2) / 255 - self.mean) / self.std

    def viewed(self) -> Tensor:
        return torch.stack([self[row][0] for row in range(len(self))])

    def _shifted(self, image: Image.Image) -> Tensor:
        shift = self.settings["shift"]
        angle, centre = math.radians(shift["degrees"]), image.width / 2
        cos, sin = math.cos(angle) / shift["scale"], math.sin(angle) / shift["scale"]
        u, v = centre + shift["right"], centre + shift["down"]
        image = affine(
            image, cos, sin, centre - u * cos - v * sin, -sin, cos, centre + u * sin - v * cos
        )
        pixels = _tensor(image.filter(ImageFilter.GaussianBlur(shift["blur_sigma"])))
        return (pixels + shift["noise"] * torch.randn_like(pixels)).clamp(0, 1)

    def _augmented(self, image: Image.Image) -> Tensor:
        padding = self.settings["data"]["crop_padding"]
        left, top = (random.randint(-padding, padding) for _ in range(2))
        image = image.crop((left, top, left + image.width, top + image.height))
        image = ImageOps.mirror(image) if random.random() < 0.5 else image
        return _tensor(random.choice(_OPERATIONS)(image, random.randint(-30, 30) / 30))


def loader(data: Images, batch_size: int, device: str) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(
        data,
        batch_size,
        shuffle=True,
        num_workers=len(os.sched_getaffinity(0)),
        drop_last=True,
        persistent_workers=True,
        pin_memory=device != "cpu",
    )


def _tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
