"""Reads a vision transformer in the layout of timm, or of Hugging Face's ViT or DINOv2."""

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from spma_jax.networks.pretrained import checkpoint
from spma_jax.networks.pretrained.checkpoint import Checkpoint, HubConfig, Tensors
from spma_jax.networks.vit import ViT
from spma_jax.settings.fields import changed
from spma_jax.settings.run import ModelSettings
from spma_jax.system.errors import UsageError

_HEAD_WIDTH, _WIDEST = 64, 1024  # Past that width, heads are no longer all of one size.
_NOT_THE_BACKBONE = ("head.", "classifier.", "pooler.", "embeddings.mask_token")
_QKV = ("query", "key", "value")


class _Layout(NamedTuple):
    """A library's name for each of our layers, and its defaults where no config gives them."""

    names: dict[str, str]
    backbone: str = "vit"
    norm_epsilon: float = 1e-6
    mean: tuple[float, ...] = (0.5,) * 3
    std: tuple[float, ...] = (0.5,) * 3


_MLP = {"norm1": "norm1", "norm2": "norm2", "expand": "mlp.fc1", "contract": "mlp.fc2"}
_TIMM = _Layout(
    {"patches": "patch_embed.proj", "class_token": "cls_token", "positions": "pos_embed"}
    | {"block": "blocks", "norm": "norm", "output": "attn.proj", **_MLP}
    | {name: f"attn.{name}" for name in _QKV}
)
_HUGGING_FACE = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "block": "encoder.layer",
    "norm": "layernorm",
    "output": "attention.output.dense",
} | {name: f"attention.attention.{name}" for name in _QKV}
_GOOGLE = _Layout(
    _HUGGING_FACE
    | {"norm1": "layernorm_before", "norm2": "layernorm_after"}
    | {"expand": "intermediate.dense", "contract": "output.dense"},
    norm_epsilon=1e-12,
)
_GOOGLE_IN_MEMORY = _GOOGLE._replace(  # as in a `state_dict` of transformers 5
    names=_GOOGLE.names
    | {"block": "layers", "output": "attention.o_proj", "expand": "mlp.fc1", "contract": "mlp.fc2"}
    | {name: f"attention.{name[0]}_proj" for name in _QKV}
)
_DINOV2 = _Layout(
    _HUGGING_FACE | _MLP | {"scale1": "layer_scale1.lambda1", "scale2": "layer_scale2.lambda1"},
    "dinov2",
    mean=checkpoint.IMAGENET_MEAN,
    std=checkpoint.IMAGENET_STD,
)


def read(tensors: Tensors, config: HubConfig, image_size: int) -> Checkpoint:
    """Reads a ViT, with its positions resampled for `image_size`. 0 keeps the model's own size."""
    tensors = {re.sub(r"^(vit|dinov2)\.", "", name): tensor for name, tensor in tensors.items()}
    tensors = {n: tensor for n, tensor in tensors.items() if not n.startswith(_NOT_THE_BACKBONE)}
    layout = _DINOV2 if "encoder.layer.0.layer_scale1.lambda1" in tensors else _GOOGLE
    layout = _GOOGLE_IN_MEMORY if "layers.0.layernorm_before.weight" in tensors else layout
    layout = _TIMM if "cls_token" in tensors else layout
    names = layout.names
    patches = f"{names['patches']}.weight"
    if missing := {patches, names["class_token"], names["positions"]} - tensors.keys():
        raise ValueError(f"it has neither conv1.weight nor {min(missing)}")
    width, *_, patch_size = tensors[patches].shape
    given = checkpoint.timm_arguments(
        config, num_heads=None, act_layer=None, global_pool=["token", "avg"], fc_norm=[False, None]
    )
    activation = given.get("act_layer") or config.get("hidden_act", "gelu")
    if width > _WIDEST or activation not in checkpoint.ACTIVATIONS:
        raise ValueError(f"it is {width} wide, with the activation {activation}")
    if not (depth := sum(name.endswith(f".{names['expand']}.weight") for name in tensors)):
        raise ValueError("its blocks have other names. Write it by `save_pretrained`")
    heads = given.get("num_heads", config.get("num_attention_heads"))

    positions = tensors[names["positions"]].reshape(-1, width)
    own_side = math.isqrt(len(positions) - 1) * patch_size
    # DINOv2 stores positions for 518 px, but is used at 224.
    crop = config.get("crop_size", 224) if layout is _DINOV2 else own_side
    usual = crop["height"] if isinstance(crop, dict) else crop
    if (side := image_size or usual) < patch_size:
        raise UsageError(f"data.image_size is {side}, less than one patch of {patch_size} px")
    tensors |= _split_qkv(tensors)
    tensors = {name: tensor for name, tensor in tensors.items() if ".qkv." not in name}
    tensors[names["positions"]] = _resampled(positions, side // patch_size, layout is _TIMM)
    tensors[names["class_token"]] = tensors[names["class_token"]].ravel()
    tensors[patches] = tensors[patches].transpose(0, 2, 3, 1).reshape(width, -1)

    architecture = {
        "backbone": layout.backbone,
        "width": width,
        "depth": depth,
        "heads": max(width // _HEAD_WIDTH, 1) if heads is None else heads,
        "activation": checkpoint.ACTIVATIONS[activation],
        "pooling": "mean" if given.get("global_pool") == "avg" else "token",
        "patch_size": patch_size,
        "norm_epsilon": config.get("layer_norm_eps", layout.norm_epsilon),
    }
    module = ViT(changed(ModelSettings(), architecture, "its config's "))
    their_name = functools.partial(_their_name, names)
    mean, std = checkpoint.scaling(config, layout.mean, layout.std)
    variables = checkpoint.filled(module, (side, side, 3), tensors, their_name)
    return Checkpoint(architecture, variables, mean, std, side)


def _their_name(names: dict[str, str], path: Sequence[str]) -> str:
    if path[0].startswith("block"):
        return f"{names['block']}.{path[0].removeprefix('block')}.{_their_name(names, path[1:])}"
    if len(path) == 1:
        return names[path[0]]
    return names[path[0]] + (".bias" if path[1] == "bias" else ".weight")


def _split_qkv(tensors: Tensors) -> Tensors:
    joined = {name: np.split(tensor, 3) for name, tensor in tensors.items() if ".qkv." in name}
    return {n.replace("qkv", _QKV[i]): parts[i] for n, parts in joined.items() for i in range(3)}


def _resampled(positions: np.ndarray, side: int, as_in_timm: bool) -> np.ndarray:
    """Resizes the grid of patch positions as the weights' own library does."""
    own_side, width = math.isqrt(len(positions) - 1), positions.shape[1]
    grid = positions[1:].reshape(own_side, own_side, width).astype(np.float32)
    if side != own_side and as_in_timm:
        grid = np.asarray(jax.image.resize(grid, (side, side, width), "cubic"))
    elif side != own_side:
        weights = _bicubic_weights(own_side, side)
        grid = np.einsum("ai,bj,ijd->abd", weights, weights, grid, optimize=True)
    return np.concatenate([positions[:1], grid.reshape(-1, width)])


def _bicubic_weights(length: int, new_length: int) -> np.ndarray:
    """Returns the (new, old) matrix of Keys's kernel: a = -0.75, clamped, with no antialiasing."""
    a, centres = -0.75, (np.arange(new_length) + 0.5) * length / new_length - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x = np.abs(centres[:, None] - taps)
    shares = np.where(x <= 1, ((a + 2) * x - a - 3) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    return np.einsum("nt,nto->no", shares, np.eye(length)[taps.clip(0, length - 1)])
