"""The model file: safetensors, with a JSON description and a checksum in its metadata.

Training examples, and the digests by which they are recognised, go in a private file of the same
form beside it. That file names its model's checksum, and the model says nothing of it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from spma_jax.data import learned
from spma_jax.data.learned import Learned
from spma_jax.settings.applied_scale import applied_scale, usual_size
from spma_jax.settings.run import Settings
from spma_jax.storage import header
from spma_jax.storage.format1 import stored_settings
from spma_jax.storage.format2 import upgraded
from spma_jax.storage.records import FORMAT_VERSION, Json
from spma_jax.system import files, limits
from spma_jax.system.errors import UsageError
from spma_jax.system.trees import Arrays

EXAMPLES = "memory.replay."  # begins the names of the arrays that hold training examples
_CALIBRATED = f"{learned.PREFIX}calibrated"  # which example each of the calibration's scores is of


@dataclass(frozen=True)
class ModelFile:
    settings: Settings  # with the model's one method and seed
    class_names: tuple[str, ...]
    input_shape: tuple[int, ...]  # as stored, and so before any central crop
    factory_digest: str
    arrays: Arrays  # a `State`'s by their paths, and those of a `Learned`
    method_digest: str = ""  # of a user's own method
    # Where known: `image_counts`, `added_in_update`, `tasks`, `updates`, `versions`, `calibration`,
    # the `row_size` of its data, its backbone's `probe`, the labels' `spellings`, and whether it
    # has `integer_labels`, needs the user's `own_optimizer`, or has only a `partial_record` or
    # `inexact_sums`
    notes: Json = dataclasses.field(default_factory=dict)
    # Of the file that it was read from. No copy with changes has them.
    stored: Json = dataclasses.field(default_factory=dict, init=False)

    @property
    def method(self) -> str:
        return self.settings.methods[0]

    @property
    def stored_examples(self) -> int:
        """Returns how many training examples it has, as anchors or for replay."""
        return self._private_sizes()["stored"][0]

    @functools.cached_property
    def learned(self) -> Learned | None:
        return Learned.from_arrays(self.arrays)

    @property
    def knows_all_learned(self) -> bool:
        return self.learned is not None and not self.notes.get("partial_record")

    @property
    def private_name(self) -> str:
        """The private file, as a message names it."""
        return str(header.private_path(self.stored.get("path", "MODEL")))

    def summary(self) -> Json:
        version = self.stored.get("format_version", FORMAT_VERSION)
        return header.summary(self._description(), version, self._private_sizes())

    def without_examples(self) -> "ModelFile":
        arrays = {name: a for name, a in self.arrays.items() if not name.startswith(EXAMPLES)}
        return dataclasses.replace(self, arrays=arrays)

    def with_applied_scale(self) -> "ModelFile":
        """Returns it without any statistics of its training rows that it does not apply."""
        found = self.settings.data
        data = applied_scale(found, self.settings.trains_network)
        notes = {"row_size": usual_size(found, data)} | self.notes
        settings = dataclasses.replace(self.settings, data=data)
        return dataclasses.replace(self, settings=settings, notes=notes)

    def checksum(self) -> str:
        return _checksum(self._description(), self._parts()[0])

    def write(self, path: Path, *, repeats: bool = False) -> None:
        """Writes the model and any private file. It replaces no file, but accepts identical ones.

        A command that `repeats` an earlier one also accepts the same model with other notes.
        """
        model = self.with_applied_scale()
        if repeats and path.is_file():
            with contextlib.suppress(UsageError), header.opened(path) as (_, metadata):
                stored = metadata["description"].get("notes", {})
                if stored.get("calibration") == model._description()["notes"].get("calibration"):
                    stored |= {n: v for n, v in model.notes.items() if n == "calibration"}
                model = dataclasses.replace(model, notes=stored)
        public, private = model._parts()
        content = _serialized(header.KEY, model._description(), public)
        if not _holds(path, content):
            files.require_new(path)
        # First, so that a kill leaves no model that lacks it.
        beside, is_new = header.private_path(path), False
        if private:
            owner = {"model": model.checksum()}
            is_new = _write_once(beside, _serialized(header.PRIVATE_KEY, owner, private), 0o600)
        try:
            _write_once(path, content, 0o666)
        except (UsageError, OSError):
            if is_new:
                beside.unlink()
            raise

    def _parts(self) -> tuple[Arrays, Arrays]:
        """Returns the arrays of the model file, and those of the private one."""
        prefixes = EXAMPLES, learned.PREFIX
        private = {name: a for name, a in self.arrays.items() if name.startswith(prefixes)}
        public = {name: a for name, a in self.arrays.items() if name not in private}
        if any(examples := (self.notes.get("calibration") or {}).get("examples", ())):
            private[_CALIBRATED] = np.array(examples, np.int64)
        return public, private

    def _private_sizes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: np.shape(array) for name, array in self.arrays.items()}
        return header.private_sizes(shapes, self.arrays.get(header.REPLAY_COUNT))

    def _description(self) -> Json:
        notes = self.notes
        if calibration := notes.get("calibration"):
            notes = notes | {
                "calibration": {n: v for n, v in calibration.items() if n != "examples"}
            }
        return {
            "settings": dataclasses.asdict(self.settings),
            "class_names": self.class_names,
            "input_shape": self.input_shape,
            "factory_digest": self.factory_digest,
            "method_digest": self.method_digest,
            "notes": notes,
        }


def read_model_file(path: str | os.PathLike[str]) -> ModelFile:
    """Reads a model, with its private file if that lies beside it."""
    with header.opened(path) as (file, metadata):
        arrays, description = _checked_arrays(file, metadata), metadata["description"]
        names, shape = (tuple(description[key]) for key in ("class_names", "input_shape"))
        digests = description["factory_digest"], description["method_digest"]
    checksum = metadata["checksum"]
    with header.if_private_is_usable(path), header.opened_private(path, checksum) as private:
        arrays |= _checked_arrays(*private)
    try:
        settings = stored_settings(description["settings"])
    except (UsageError, KeyError) as error:
        raise UsageError(f"{path} needs a newer spma_jax: {error}") from error
    notes = description.get("notes", {})
    if _CALIBRATED in arrays:
        notes["calibration"]["examples"] = arrays.pop(_CALIBRATED).tolist()
    arrays = upgraded(arrays) if metadata["format_version"] < 3 else arrays
    model = ModelFile(settings, names, shape, digests[0], arrays, digests[1], notes)
    model.stored.update(path=path, checksum=checksum, format_version=metadata["format_version"])
    _require_credible_shape(model, path)
    return model


def _require_credible_shape(model: ModelFile, path: str | os.PathLike[str]) -> None:
    """Refuses an input shape that is too large for the arrays, before a network is built for it."""
    shape, values = model.input_shape, sum(array.size for array in model.arrays.values())
    if len(shape) == 1:  # Only a user's own code can read a column with no weight for it.
        has_own_code = model.factory_digest or model.method_digest
        most = [max(values, limits.ARRAY_SIDE**2) if has_own_code else values]
    else:
        most = [limits.ARRAY_SIDE, limits.ARRAY_SIDE, 3]
    if len(shape) != len(most) or not all(0 < n <= m for n, m in zip(shape, most, strict=True)):
        raise UsageError(f"{path} is damaged: its arrays cannot be for inputs of {shape}")


def _checked_arrays(file: safetensors.safe_open, metadata: Json) -> Arrays:
    arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _checksum(metadata["description"], arrays) != metadata["checksum"]:
        raise ValueError("its checksum is wrong")
    return arrays


def _serialized(key: str, description: Json, arrays: Arrays) -> bytes:
    metadata = {"format_version": FORMAT_VERSION, "checksum": _checksum(description, arrays)}
    text = json.dumps(metadata | {"description": description})
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(ordered, {key: text})


def _write_once(path: Path, content: bytes, mode: int) -> bool:
    """Returns False if the file is there already, with that content."""
    try:
        files.write_new(path, content, mode)
    except UsageError:
        if not _holds(path, content):
            raise
        return False
    return True


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _checksum(description: Json, arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return f"sha256:{digest.hexdigest()}"
