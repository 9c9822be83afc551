"""Loads a user's code from FILE.py:NAME, and tells whether such code has changed."""

import ast
import hashlib
import inspect
import os
import runpy
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from spma_jax.system.errors import UsageError

_WRITTEN = ("__init__", "__post_init__", "__call__")  # Python adds other such names itself.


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

    def digest(self, stored: str = "") -> str:
        """Returns a digest of the file's code, which comments and formatting do not change.

        Formats 1 and 2 took it of the file's bytes. Such a `stored` one stands while they do.
        """
        content = self.path.read_bytes()
        if stored == f"{self.name} in sha256:{hashlib.sha256(content).hexdigest()}":
            return stored
        return f"{self.name} in code:{_digest([_bare(content)])}"

    def run(self) -> Any:
        """Runs the file afresh, with no cached bytecode, and returns the named object."""
        # Appended last, so that the file can import its neighbours but they shadow no package.
        if (folder := str(self.path.parent.absolute())) not in sys.path:
            sys.path.append(folder)
        if (found := runpy.run_path(str(self.path)).get(self.name)) is None:
            raise ValueError(f"the file defines no {self.name}")
        return found


def digest_of_object(own: object, *more: object) -> str:
    """Returns a digest of an object's attributes and its classes' code, and of `more`."""
    classes = [vars(kind) for kind in type(own).__mro__ if not _is_of_a_library(kind)]
    members = [
        {name: value for name, value in each.items() if name in _WRITTEN or name[:2] != "__"}
        for each in (vars(own), *classes)
    ]
    return f"{type(own).__name__} in code:{_digest([_described([*members, more], type(own))])}"


def digest_of_value(value: object) -> str:
    """Returns a digest of data or of a library's closures, such as an optimizer of optax."""
    return _digest([_described(value, object)])


def _is_of_a_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("spma_jax", "flax", "typing", "abc", "builtins")


def _described(value: object, owner: type, seen: tuple[object, ...] = ()) -> str:
    """Returns text that stands for a value: data by its content, and a function by what it uses."""
    value = getattr(value, "fget", getattr(value, "__func__", value))
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind in "biuf":
        return hashlib.sha256(value.tobytes()).hexdigest()
    if any(value is outer for outer in seen):
        return ""
    seen = (*seen, value)
    if isinstance(value, dict):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return repr([_described(item, owner, seen) for item in value])
    function = inspect.unwrap(value) if callable(value) and not isinstance(value, type) else value
    # Functions that a dataclass generates differ between Python's versions.
    if not inspect.isfunction(function) or "__create_fn__" in function.__code__.co_qualname:
        return getattr(function, "__name__", type(function).__name__)
    uses = inspect.getclosurevars(function)
    if function.__module__ not in (
        kind.__module__ for kind in owner.__mro__ if not _is_of_a_library(kind)
    ):
        return function.__qualname__ + _described(dict(uses.nonlocals), owner, seen)
    return _code_of(function) + _described({**uses.nonlocals, **uses.globals}, owner, seen)


def _code_of(function: Callable[..., object]) -> str:
    try:
        return _bare(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # It was typed at a prompt, or generated.
        code = function.__code__
        return repr(
            [code.co_code, code.co_names, *(c for c in code.co_consts if not inspect.iscode(c))]
        )


def _bare(source: str | bytes) -> str:
    """Returns Python source in one fixed layout, without its comments and docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.unparse(tree)


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
