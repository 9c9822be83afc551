"""Reads a model file's description alone. It loads neither JAX nor the arrays, and so is quick."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import SupportsInt

import safetensors

from spma_jax.storage.records import Json, require_known_format
from spma_jax.system.errors import UsageError

logger = logging.getLogger(__name__)

KEY, PRIVATE_KEY = "spma_jax", "spma_jax_private"
REPLAY_COUNT = "memory.replay.count"


@contextlib.contextmanager
def opened(
    location: str | os.PathLike[str], key: str = KEY
) -> Iterator[tuple[safetensors.safe_open, Json]]:
    """Yields the safetensors file and our metadata. Any damage becomes an error that names it."""
    if not (path := Path(os.path.expanduser(location))).is_file():
        hint = "is a folder; `spma-jax export` makes a model of a workdir"
        raise UsageError(f"the model {path} {hint if path.is_dir() else 'does not exist'}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if key not in (file.metadata() or {}):
                raise UsageError(
                    f"{path} is not a model of spma_jax. Give a file that `export` or "
                    "`Model.save` wrote."
                )
            metadata = json.loads(file.metadata()[key])
            require_known_format(metadata, path)
            yield file, metadata
    except UsageError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged, or is not a model: {error}") from error


def private_path(model: str | os.PathLike[str]) -> Path:
    """Returns where a model's training examples, and their digests, lie. It follows a link."""
    path = Path(os.path.expanduser(model))
    beside = Path(f"{path}.private")
    return (
        Path(f"{path.resolve()}.private") if path.is_symlink() and not beside.exists() else beside
    )


@contextlib.contextmanager
def if_private_is_usable(model: str | os.PathLike[str]) -> Iterator[None]:
    """Goes on without a private file that cannot be read, since a model predicts without one."""
    try:
        yield
    except (UsageError, OSError) as error:
        if private_path(model).exists():
            logger.warning(f"{model} is opened without its private file: {error}")


@contextlib.contextmanager
def opened_private(
    model: str | os.PathLike[str], checksum: str
) -> Iterator[tuple[safetensors.safe_open, Json]]:
    """Opens the private file of the model that has that checksum, as `opened` does."""
    with opened(path := private_path(model), PRIVATE_KEY) as (file, metadata):
        if metadata["description"]["model"] != checksum:
            raise UsageError(
                f"{path} belongs to another model. Move it away, or restore this model's own."
            )
        yield file, metadata


def inspect(location: str | os.PathLike[str]) -> Json:
    with opened(location) as (file, metadata):
        description, version = metadata["description"], metadata["format_version"]
        found = summary(description, version, _private_sizes(file))
    with (
        if_private_is_usable(location),
        opened_private(location, metadata["checksum"]) as (file, _),
    ):
        found = summary(description, version, _private_sizes(file))
    return found


def _private_sizes(file: safetensors.safe_open) -> dict[str, tuple[int, ...]]:
    shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    count = file.get_tensor(REPLAY_COUNT) if REPLAY_COUNT in shapes else None
    return private_sizes(shapes, count)


def private_sizes(
    shapes: Mapping[str, Sequence[int]], replay_count: SupportsInt | None
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the "stored" examples and of the "learned" ones' labels."""
    stored = tuple(shapes.get("memory.inputs", (0,)))  # a shift's, before format 3
    if replay_count is not None:
        stored = int(replay_count), *shapes["memory.replay.inputs"][1:]
    return {"stored": stored, "learned": tuple(shapes.get("learned.labels", ()))}


def summary(description: Json, format_version: int, sizes: Mapping[str, tuple[int, ...]]) -> Json:
    """Returns what `inspect` says, given `private_sizes`. A value that is not recorded is None."""
    (examples, *example_shape), learned = sizes["stored"], sizes["learned"]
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
        "holds_images": format_version == 1 and examples > 0 and len(example_shape) > 1,
        "stored_examples": examples,
        "learned_examples": learned[0] if learned and not notes.get("partial_record") else None,
        "calibration_examples": len((notes.get("calibration") or {}).get("labels", ())),
        "versions": {"format": format_version, **notes.get("versions", {})},
    }
