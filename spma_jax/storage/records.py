"""Versioned JSON."""

import json
from pathlib import Path
from typing import Any

from spma_jax.system.errors import DamagedError, UsageError
from spma_jax.system.files import write_whole

Json = dict[str, Any]

# Shared by config.json, results.json, the logs, the checkpoints and the model files.
FORMAT_VERSION = 3


def require_known_format(record: object, origin: Path) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{origin} was not written by spma_jax. Choose another folder.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{origin} has format version {version}, and this spma_jax reads up to "
            f"{FORMAT_VERSION}. Upgrade spma_jax."
        )


def read_json(path: Path, keys: tuple[str, ...]) -> Json:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        kind = UsageError if isinstance(error, OSError) else DamagedError
        raise kind(f"cannot read {path}: {error}") from error
    require_known_format(record, path)
    if missing := [key for key in keys if key not in record]:
        raise DamagedError(f"cannot read {path}: it has no {missing[0]!r}")
    return record


def write_json(path: Path, record: Json, indent: int | None = 2) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=indent, allow_nan=False)
    write_whole(path, f"{text}\n")
