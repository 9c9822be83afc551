"""Versioned JSON."""

import json
from pathlib import Path
from typing import Any

from spma_jax.system.errors import DamagedError, UsageError
from spma_jax.system.files import write_whole

# Shared by config.json, results.json, the logs and the checkpoints.
FORMAT_VERSION = 2


def require_known_format(record: Any, origin: Path, newest: int = FORMAT_VERSION) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{origin} was not written by spma_jax. Choose another folder.")
    if version > newest:
        raise UsageError(
            f"{origin} has format version {version}, and this spma_jax reads up to {newest}. "
            "Upgrade spma_jax."
        )


def read_json(path: Path, keys: tuple[str, ...]) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        kind = UsageError if isinstance(error, OSError) else DamagedError
        raise kind(f"cannot read {path}: {error}") from error
    require_known_format(record, path)
    if missing := [key for key in keys if key not in record]:
        raise DamagedError(f"cannot read {path}: it has no {missing[0]!r}")
    return record


def write_json(path: Path, record: dict[str, Any], indent: int | None = 2) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=indent, allow_nan=False)
    write_whole(path, f"{text}\n")
