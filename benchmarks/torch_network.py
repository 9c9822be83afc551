"""The library's networks in PyTorch, on the library's own weights."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def under(arrays: Mapping[str, np.ndarray], prefix: str, device: str) -> dict[str, Tensor]:
    return {
        name.removeprefix(prefix): torch.tensor(array, device=device)
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


class Setup(NamedTuple):
    device: str
    layout: torch.memory_format
    autocast: bool = False  # the backbone alone, as on our side


class Network:
    def __init__(self, arrays: Mapping[str, np.ndarray], prefix: str, setup: Setup) -> None:
        self.setup, self.stats = setup, under(arrays, f"{prefix}batch_stats.", setup.device)
        self.params = {
            name.removeprefix("network.").removeprefix("method."): (
                value.permute(3, 2, 0, 1).contiguous(memory_format=setup.layout)
                if value.ndim == 4
                else value
            ).requires_grad_()
            for name, value in under(arrays, f"{prefix}params.", setup.device).items()
        }

    def backbone(self, images: Tensor, training: bool = False) -> Tensor:
        with torch.autocast(self.setup.device, torch.bfloat16, self.setup.autocast):
            return self._maps(images, training).mean((2, 3), dtype=torch.float32)

    def _maps(self, images: Tensor, training: bool) -> Tensor:
        def conv_norm(name: str, maps: Tensor, stride: int = 1) -> Tensor:
            kernel, scale, bias = (
                self.params[f"backbone.{name}.{part}"] for part in ("kernel", "scale", "bias")
            )
            mean, var = (self.stats[f"backbone.{name}.{part}"] for part in ("mean", "var"))
            maps = functional.conv2d(maps, kernel, None, stride, kernel.shape[-1] // 2)
            return functional.batch_norm(maps, mean, var, scale, bias, training)

        maps = conv_norm("stem", images.contiguous(memory_format=self.setup.layout)).relu_()
        for stage in range(1, 5):
            for block in (1, 2):
                name, stride = f"stage{stage}_block{block}", 2 if stage > 1 and block == 1 else 1
                branch = conv_norm(
                    f"{name}.second", conv_norm(f"{name}.first", maps, stride).relu_()
                )
                shortcut = conv_norm(f"{name}.shortcut", maps, stride) if stride > 1 else maps
                maps = branch.add_(shortcut).relu_()
        return maps

    def dense(self, name: str, rows: Tensor) -> Tensor:
        return torch.addmm(self.params[f"{name}.bias"], rows, self.params[f"{name}.kernel"])

    def feature_map(self, name: str, rows: Tensor) -> Tensor:
        return self.dense(f"{name}.last", functional.gelu(self.dense(f"{name}.first", rows)))
