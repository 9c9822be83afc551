"""Reads a model file's description alone. It loads neither JAX nor the arrays, and so is quick."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from spma_jax.errors import UsageError
from spma_jax.training.storage import require_known_format

FORMAT_VERSION = 1
KEY = "spma_jax"


@contextlib.contextmanager
def opened(location: str | os.PathLike[str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields the safetensors file and our metadata. Any damage becomes an error that names it."""
    if not (path := Path(os.path.expanduser(location))).is_file():
        hint = "is a folder; `spma-jax export` makes a model of a workdir"
        raise UsageError(f"the model {path} {hint if path.is_dir() else 'does not exist'}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if KEY not in (file.metadata() or {}):
                raise UsageError(f"{path} is not a model of spma_jax")
            metadata = json.loads(file.metadata()[KEY])
            require_known_format(metadata, path, FORMAT_VERSION)
            yield file, metadata
    except UsageError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged, or is not a model: {error}") from error


def inspect(location: str | os.PathLike[str]) -> dict[str, Any]:
    with opened(location) as (file, metadata):
        names, examples = file.keys(), 0
        if "memory.replay.count" in names:
            examples = int(file.get_tensor("memory.replay.count"))
        elif "memory.inputs" in names:
            examples = file.get_slice("memory.inputs").get_shape()[0]
        key = "memory.replay.inputs" if "memory.replay.count" in names else "memory.inputs"
        are_images = bool(examples) and len(file.get_slice(key).get_shape()) > 2
        return summary(metadata["description"], examples, are_images, metadata["format_version"])


def summary(
    description: dict[str, Any], examples: int, are_images: bool, format_version: int
) -> dict[str, Any]:
    """What `inspect` says. A value that an older file lacks is None."""
    settings, notes = description["settings"], description.get("notes", {})
    model, names = settings["model"], list(description["class_names"])
    shape, size = list(description["input_shape"]), settings["data"]["image_size"]
    built_in = model["backbone"] if len(shape) > 1 else "mlp"
    built_in = "none" if model.get("trainable") == "none" else built_in
    unknown = [None] * len(names)
    return {
        "class_names": names,
        "image_counts": notes.get("image_counts", unknown),
        "added_in_update": notes.get("added_in_update", unknown),
        "updates": notes.get("updates"),
        "protocol": settings["protocol"],
        "method": settings["methods"][0],
        "backbone": model["pretrained"] or model["factory"] or built_in,
        "trainable": model.get("trainable", "all"),
        "input_shape": [size, size, shape[2]] if size and len(shape) > 1 else shape,
        "holds_images": are_images,
        "stored_examples": examples,
        "calibration_examples": len((notes.get("calibration") or {}).get("labels", ())),
        "versions": {"format": format_version, **notes.get("versions", {})},
    }
