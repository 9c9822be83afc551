"""What a reader of PyTorch's layouts returns, and how it fills a module's variables."""

import hashlib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import numpy as np

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Ours, by timm's and Hugging Face's names
ACTIVATIONS = {name: name for name in ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")}
ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}

# These only concern training or the head, or else show in the tensors, which are checked.
_HARMLESS = re.compile(
    r".*drop.*|num_classes|in_chans|weight_init|fix_init|zero_init_last|layers|depth|embed_dim"
    r"|(dynamic_)?img_size|patch_size|mlp_ratio|qkv_bias|init_values|class_token|pretrained.*"
)

Tensors = dict[str, np.ndarray]
HubConfig = dict[str, Any]  # parsed from a model's JSON files on the hub


class Checkpoint(NamedTuple):
    architecture: dict[str, Any]  # fields of `ModelSettings`
    variables: dict[str, chex.ArrayTree]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int  # that the variables are for; 0 if any will do


def filled(
    module: nn.Module,
    shape: tuple[int, ...],
    tensors: Tensors,
    their_name: Callable[[Sequence[str]], str],
    *collections: str,
) -> dict[str, chex.ArrayTree]:
    """Returns the module's variables, each from the tensor at `their_name`. All must be used.

    `shape` is that of one input. If any `collections` are named, it fills only those.
    """
    unused = set(tensors)

    def take(path: Sequence[jax.tree_util.DictKey], expected: jax.ShapeDtypeStruct) -> np.ndarray:
        name = their_name([str(entry.key) for entry in path[1:]])
        unused.discard(name)
        if name not in tensors:
            raise ValueError(f"it has no {name}")
        tensor = tensors[name]
        if path[-1].key == "kernel":  # PyTorch has the outputs first, and then the inputs.
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        if tensor.shape != expected.shape:
            raise ValueError(f"{name} is {tensors[name].shape}")
        return np.ascontiguousarray(tensor, np.float32)

    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, *shape), "float32"))
    shapes = {name: shapes[name] for name in collections or shapes}
    variables = jax.tree.map_with_path(take, shapes)
    if unused:
        raise ValueError(f"it also has {min(unused)}")
    return variables


def scaling(
    config: HubConfig, *usual: Sequence[float]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the mean and standard deviation in the hub's JSON, or else the `usual` ones."""
    if not config.get("do_normalize", True):
        return (0.0,) * 3, (1.0,) * 3
    timm = config.get("pretrained_cfg", {})
    mean, std = (
        tuple(map(float, np.broadcast_to(config.get(f"image_{name}", timm.get(name, value)), 3)))
        for name, value in zip(("mean", "std"), usual, strict=True)
    )
    return mean, std


def timm_arguments(config: HubConfig, **readable: Collection[object] | None) -> HubConfig:
    """Returns the arguments that timm builds the model with, and refuses any that we would ignore.

    `readable` gives the values that the caller can honour, or None if it can any.
    """
    pooling = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    arguments = pooling | config.get("model_args", {})
    for name, value in arguments.items():
        allowed = readable.get(name, ())
        if not (allowed is None or value in allowed or _HARMLESS.fullmatch(name)):
            raise ValueError(f"its config.json has {name}={value!r}, which we do not compute")
    return arguments


def digest_of(variables: chex.ArrayTree) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(variables):
        digest.update(np.ascontiguousarray(array).data)
    return f"sha256:{digest.hexdigest()}"
