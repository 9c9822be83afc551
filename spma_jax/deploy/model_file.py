"""The model file: safetensors, with a JSON description and a checksum in its metadata."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from spma_jax.config.settings import Settings
from spma_jax.config.stored import stored_settings
from spma_jax.deploy import header
from spma_jax.errors import UsageError
from spma_jax.files import write_whole
from spma_jax.training.calibration import Calibration

# For each protocol, the name prefix of the arrays that hold training examples.
_EXAMPLES = {"shift": "memory.", "incremental": "memory.replay."}


@dataclass(frozen=True)
class ModelFile:
    settings: Settings  # with the model's one method and seed
    class_names: tuple[str, ...]
    input_shape: tuple[int, ...]  # as stored, and so before any central crop
    factory_digest: str
    arrays: dict[str, np.ndarray]  # a `Learner`'s, by their paths
    method_digest: str = ""  # of a user's own method
    stored_checksum: str = ""  # as read from the file; `checksum()` changes with new config fields
    # `image_counts`, `added_in_update`, `updates`, `versions` and `calibration`, where known
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def method(self) -> str:
        return self.settings.methods[0]

    @property
    def stored_examples(self) -> int:
        """Returns how many training examples the file holds, as anchors or for replay."""
        anchors = self.arrays.get("memory.inputs", ())
        return int(self.arrays.get("memory.replay.count", len(anchors)))

    @property
    def examples_prefix(self) -> str:
        return _EXAMPLES[self.settings.protocol]

    @property
    def holds_images(self) -> bool:
        return bool(self.stored_examples) and self.arrays[f"{self.examples_prefix}inputs"].ndim > 2

    @functools.cached_property
    def calibration(self) -> Calibration | None:
        return Calibration.from_json(self.notes.get("calibration"))

    def summary(self) -> dict[str, Any]:
        examples = self.stored_examples, self.holds_images
        return header.summary(self._description(), *examples, header.FORMAT_VERSION)

    def without_examples(self) -> "ModelFile":
        prefix = self.examples_prefix
        arrays = {name: a for name, a in self.arrays.items() if not name.startswith(prefix)}
        return dataclasses.replace(self, arrays=arrays)

    def checksum(self) -> str:
        return _checksum(self._description(), self.arrays)

    def write(self, path: Path, *, repeats: bool = False) -> None:
        """Writes the model. It refuses to overwrite a file, unless the content is identical.

        A command that `repeats` an earlier one also accepts the same model with other notes.
        """
        if repeats and path.is_file():
            with contextlib.suppress(UsageError):
                if (
                    dataclasses.replace(read_model_file(path), notes=self.notes).checksum()
                    == self.checksum()
                ):
                    return
        metadata = {"format_version": header.FORMAT_VERSION, "checksum": self.checksum()}
        metadata["description"] = self._description()
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        content = safetensors.numpy.save(arrays, {header.KEY: json.dumps(metadata)})
        if path.is_file() and path.read_bytes() == content:
            return
        write_new(path, content)

    def _description(self) -> dict[str, Any]:
        return {
            "settings": dataclasses.asdict(self.settings),
            "class_names": self.class_names,
            "input_shape": self.input_shape,
            "factory_digest": self.factory_digest,
            "method_digest": self.method_digest,
            "notes": self.notes,
        }


def require_unused(path: Path, replaces: str | None = None) -> None:
    """A file with the suffix `replaces` may exist, as a new report replaces an old one."""
    if os.path.lexists(path) and not (path.is_file() and path.suffix.lower() == replaces):
        raise UsageError(f"{path} exists already. Delete it, or choose another --output.")


def write_new(path: Path, content: bytes | str, replaces: str | None = None) -> None:
    require_unused(path, replaces)
    write_whole(path, content)


def read_model_file(path: str | os.PathLike[str]) -> ModelFile:
    with header.opened(path) as (file, metadata):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        description = metadata["description"]
        if _checksum(description, arrays) != metadata["checksum"]:
            raise ValueError("its checksum is wrong")
    try:
        settings = stored_settings(description["settings"])
    except (UsageError, KeyError) as error:
        raise UsageError(f"{path} needs a newer spma_jax: {error}") from error
    names, shape = (tuple(description[key]) for key in ("class_names", "input_shape"))
    digests = description["method_digest"], metadata["checksum"], description.get("notes", {})
    return ModelFile(settings, names, shape, description["factory_digest"], arrays, *digests)


def _checksum(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return f"sha256:{digest.hexdigest()}"
