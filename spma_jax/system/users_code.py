"""Loads an object from a user's Python file, which a config names as FILE.py:NAME."""

import hashlib
import os
import runpy
import sys
from pathlib import Path
from typing import Any, NamedTuple

from spma_jax.system.errors import UsageError


class UsersCode(NamedTuple):
    path: Path
    name: str

    @classmethod
    def parse(cls, text: str, role: str) -> "UsersCode":
        file, _, name = text.rpartition(":")
        if not name.isidentifier() or not file:
            raise UsageError(f"{role} must be FILE.py:NAME, got {text!r}")
        if not (path := Path(os.path.expanduser(file))).is_file():
            raise UsageError(f"{role} names the file {file!r}, which does not exist")
        return cls(path, name)

    def digest(self) -> str:
        return f"{self.name} in sha256:{hashlib.sha256(self.path.read_bytes()).hexdigest()}"

    def run(self) -> Any:
        """Runs the file afresh, with no cached bytecode, and returns the named object."""
        # Appended last, so that the file can import its neighbours but they shadow no package.
        if (folder := str(self.path.parent.absolute())) not in sys.path:
            sys.path.append(folder)
        if (found := runpy.run_path(str(self.path)).get(self.name)) is None:
            raise ValueError(f"the file defines no {self.name}")
        return found
