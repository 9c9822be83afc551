"""Reads a ResNet in torchvision's and timm's layout."""

from collections.abc import Sequence

from spma_jax.networks.backbones import ResNet
from spma_jax.networks.pretrained import checkpoint
from spma_jax.networks.pretrained.checkpoint import Checkpoint, HubConfig, Tensors

# Our name for each layer of a block, and torchvision's for its convolution and its BatchNorm.
_LAYERS = {
    "first": ("conv1", "bn1"),
    "second": ("conv2", "bn2"),
    "third": ("conv3", "bn3"),
    "shortcut": ("downsample.0", "downsample.1"),
}
_NORM_PARTS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def read(tensors: Tensors, config: HubConfig, image_size: int) -> Checkpoint:
    kind = "resnet34" if "layer3.5.conv1.weight" in tensors else "resnet18"
    kind = "resnet50" if "layer1.0.conv3.weight" in tensors else kind
    width, *_, size = tensors["conv1.weight"].shape
    stem = "imagenet" if size == 7 else "cifar"
    body = ("conv1.", "bn1.", "layer")
    tensors = {n: t for n, t in tensors.items() if n.startswith(body) and "num_batches" not in n}
    variables = checkpoint.filled(ResNet(width, stem, kind=kind), (32, 32, 3), tensors, _their_name)
    architecture = {"backbone": kind, "width": width, "stem": stem}
    if config.get("architecture", kind) != kind:
        raise ValueError(f"it is a {config['architecture']}")
    checkpoint.timm_arguments(config, global_pool=["avg"], act_layer=["relu"], output_stride=[32])
    # A ResNet-18 also serves for small images, and so keeps the data's own size.
    timm = config.get("pretrained_cfg", {})
    usual = 0 if kind == "resnet18" else timm.get("input_size", [224])[-1]
    mean, std = checkpoint.scaling(config, checkpoint.IMAGENET_MEAN, checkpoint.IMAGENET_STD)
    return Checkpoint(architecture, variables, mean, std, image_size or usual)


def _their_name(path: Sequence[str]) -> str:
    if path[0] == "stem":
        prefix, (convolution, norm) = "", _LAYERS["first"]
    else:
        stage, number = path[0].removeprefix("stage").split("_block")
        prefix, (convolution, norm) = f"layer{stage}.{int(number) - 1}.", _LAYERS[path[1]]
    if path[-1] == "kernel":
        return f"{prefix}{convolution}.weight"
    return f"{prefix}{norm}.{_NORM_PARTS[path[-1]]}"
