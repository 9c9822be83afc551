"""Reads a ResNet-18 in torchvision's and timm's layout, from safetensors."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from spma_jax.config.settings import DataSettings, ModelSettings
from spma_jax.errors import UsageError
from spma_jax.models.backbones import ResNet18

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# Our name for each layer of a block, and torchvision's for its convolution and its BatchNorm.
_LAYERS = {
    "first": ("conv1", "bn1"),
    "second": ("conv2", "bn2"),
    "shortcut": ("downsample.0", "downsample.1"),
}
_NORM_PARTS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class Pretrained(NamedTuple):
    backbone: ResNet18
    variables: dict[str, Any]
    digest: str

    def demands(
        self, model: ModelSettings, data: DataSettings
    ) -> tuple[ModelSettings, DataSettings]:
        """Returns settings with the weights' architecture, and by default ImageNet's statistics."""
        model = replace(
            model, backbone="resnet18", width=self.backbone.width, stem=self.backbone.stem
        )
        if (data.mean, data.std) == ((0,), (1,)):
            data = replace(data, mean=IMAGENET_MEAN, std=IMAGENET_STD)
        # Three values also give a grey image three channels.
        return model, replace(data, mean=data.mean * 3) if len(data.mean) == 1 else data


def load_pretrained(name: str) -> Pretrained:
    """Loads a ResNet-18 from a .safetensors file, or a repository on the Hugging Face Hub."""
    path = weights_file(name)
    try:
        return _convert(safetensors.numpy.load_file(path))
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot use model.pretrained {name!r}: {error}") from error


def weights_file(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt"):
        raise UsageError(f"model.pretrained {name!r} is a pickle. Save it as safetensors.")
    if path.suffix.lower() == ".safetensors" or path.is_file():
        return path
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # The client passes on whatever its HTTP library raised.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"cannot download model.pretrained {name!r} ({type(error).__name__}: {cause}). "
            "On a host with no network, give the path of its model.safetensors."
        ) from error


def _convert(tensors: dict[str, np.ndarray]) -> Pretrained:
    stem = tensors.get("conv1.weight")
    if stem is None or stem.ndim != 4:
        raise ValueError("it has no conv1.weight, so it is not a ResNet-18 in torchvision's layout")
    backbone = ResNet18(len(stem), "imagenet" if stem.shape[-1] == 7 else "cifar")
    unused = {name for name in tensors if name.startswith("layer") and "num_batches" not in name}
    digest = hashlib.sha256()

    def take(path: Any, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        name = _their_name(*(entry.key for entry in path[1:]))
        unused.discard(name)
        if name not in tensors:
            raise ValueError(f"it has no {name}, so it is not a ResNet-18")
        tensor = tensors[name].transpose(2, 3, 1, 0) if tensors[name].ndim == 4 else tensors[name]
        if tensor.shape != expected.shape:
            raise ValueError(f"{name} is {tensors[name].shape}, so it is not a ResNet-18")
        tensor = np.ascontiguousarray(tensor, np.float32)
        digest.update(tensor.data)
        return tensor

    shapes = jax.eval_shape(backbone.init, jax.random.key(0), np.zeros((1, 32, 32, 3), "float32"))
    variables = jax.tree.map_with_path(take, shapes)
    if unused:
        raise ValueError(f"it also has {min(unused)}, so it is not a ResNet-18")
    return Pretrained(backbone, variables, f"sha256:{digest.hexdigest()}")


def _their_name(block: str, *rest: str) -> str:
    if block == "stem":
        prefix, (convolution, norm) = "", _LAYERS["first"]
    else:
        stage, number = block.removeprefix("stage").split("_block")
        prefix, (convolution, norm) = f"layer{stage}.{int(number) - 1}.", _LAYERS[rest[0]]
    if rest[-1] == "kernel":
        return f"{prefix}{convolution}.weight"
    return f"{prefix}{norm}.{_NORM_PARTS[rest[-1]]}"
