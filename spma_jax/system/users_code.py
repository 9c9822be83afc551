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
    """Returns a digest of an object's plain attributes, its classes' code, and `more`'s repr."""
    parts = [repr(more), *_plain_attributes(vars(own))]
    for kind in type(own).__mro__:
        if kind.__module__.partition(".")[0] not in (
            "spma_jax",
            "flax",
            "typing",
            "abc",
            "builtins",
        ):
            members = [getattr(member, "fget", member) for member in vars(kind).values()]
            functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
            # Those that a dataclass generates differ between Python's versions.
            written = [
                each for each in functions if "__create_fn__" not in each.__code__.co_qualname
            ]
            parts += [_code_of(each) for each in written if each.__module__ == kind.__module__]
            parts += _plain_attributes(dict(vars(kind)))
    return f"{type(own).__name__} in code:{_digest(parts)}"


def _plain_attributes(attributes: dict[str, object]) -> list[str]:
    return [
        f"{name}={value!r}"
        for name, value in sorted(attributes.items())
        if isinstance(value, int | float | str | tuple) and not name.startswith("__")
        if " at 0x" not in repr(value)
    ]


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
