"""A user's own method, from an entry of `methods` such as mine.py:method."""

import contextlib
import copy
import functools
import inspect
import logging
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.method import Arrays, Batch, CurrentTask, Method, Query, Setup
from spma_jax.settings.fields import freeze
from spma_jax.settings.run import MethodSettings, is_own, join_variant, split_variant
from spma_jax.storage.checkpoints import named_arrays
from spma_jax.system.errors import UsageError
from spma_jax.system.users_code import UsersCode

logger = logging.getLogger(__name__)

_ARGUMENTS = {"init_params": "setup", "start_epoch": "task", "select_examples": "task"}
# The loop and the shift protocol log these themselves.
_TAKEN_NAMES = {"total", "gradient_norm", "step", "epoch", "format_version", "alpha", "beta"}


@dataclass(frozen=True, eq=False)
class OwnMethod(Method):
    """Checks what the user's hooks return. It equals only itself, so it reuses no compiled step."""

    method: Method
    code: UsersCode
    digest: str
    is_class: bool

    _holds_settings = False  # The user's code gets its settings as plain values.

    @classmethod
    def load(cls, entry: str) -> "OwnMethod":
        code = UsersCode.parse(entry, "a method of your own")
        digest = code.digest()
        try:
            found = code.run()
            method = found() if callable(found) else found
            if not issubclass(kind := type(method), Method):
                raise TypeError(f"it must be or make a spma_jax.Method, not {kind.__name__}")
            if _has_settings(method):
                if "settings" in vars(method) and not isinstance(found, type):
                    raise TypeError("only the config gives `settings`, so name the class itself")
                freeze(method.Settings(), asdict(method.Settings()), "Settings.")
                _require_optimizer_read(method)
        except Exception as error:
            raise UsageError(f"cannot use {entry}: {type(error).__name__}: {error}") from error
        own = cls(method, code, digest, isinstance(found, type))
        for hook in (h for h in _ARGUMENTS if method._overrides(h) and not own._overrides(h)):
            logger.warning(f"{own.name}: {hook} is a hook only as {hook}(self, {_ARGUMENTS[hook]})")
        return own

    @property
    def name(self) -> str:
        """In results and folder names. As for data, the file's folder is no part of it."""
        return f"{self.code.path.name}:{self.code.name}"

    @property
    def entry(self) -> str:
        return f"{self.code.path}:{self.code.name}"

    def with_settings(self, settings: MethodSettings) -> "OwnMethod":
        if not _has_settings(self.method):
            return self
        method = object.__new__(type(self.method)) if self.is_class else copy.copy(self.method)
        vars(method)["settings"] = settings
        with self._blamed("__init__"):
            if self.is_class:  # It may read the settings.
                type(method).__init__(method)
            if method.settings is not settings:
                raise TypeError("only the config gives `settings`")
        return replace(self, method=method)

    def _overrides(self, hook: str) -> bool:
        """Classes older than some hooks may use their names for other things."""
        if not (self.method._overrides(hook) and callable(found := getattr(self.method, hook))):
            return False
        return hook not in _ARGUMENTS or [*inspect.signature(found).parameters] == [
            _ARGUMENTS[hook]
        ]

    def init_memory(self, setup: Setup) -> Arrays:
        first, second = (self._arrays("init_memory", setup) for _ in range(2))
        if _shapes(first) != _shapes(second):
            raise UsageError(f"init_memory of {self.name} must give the same shapes in every call")
        return first

    def init_params(self, setup: Setup) -> Arrays:
        return self._arrays("init_params", setup) if self._overrides("init_params") else {}

    def start_epoch(self, task: CurrentTask) -> Arrays:
        return self._new_memory("start_epoch", task)

    def end_task(self, task: CurrentTask) -> Arrays:
        return self._new_memory("end_task", task)

    def _final_head(self, task: CurrentTask) -> Arrays:
        return self.method._final_head(task)

    def _familiarity(self, query: Query) -> jax.Array:
        return self.method._familiarity(query)

    def _drawn_scores(self, memory: Arrays) -> tuple[np.ndarray, np.ndarray] | None:
        return self.method._drawn_scores(memory)

    def _after_removal(self, memory: Arrays) -> Arrays:
        return self.method._after_removal(memory)

    def select_examples(self, task: CurrentTask) -> np.ndarray:
        if not self._overrides("select_examples"):
            return super().select_examples(task)
        with self._blamed("select_examples"):
            rows, count = np.asarray(self.method.select_examples(task)), len(task.labels)
            is_vector = rows.ndim == 1 and rows.dtype.kind in "iu"
            if not (is_vector and np.isin(rows, range(count)).all()):
                raise ValueError(f"it must return a vector of indices from 0 to {count - 1}")
            return rows

    def loss(self, batch: Batch) -> dict[str, jax.Array]:
        with self._blamed("loss"):
            terms = self.method.loss(batch)
            if not (isinstance(terms, dict) and terms and all(isinstance(n, str) for n in terms)):
                raise TypeError("it must return a dict of one or more terms, by name")
            for name, term in terms.items():
                if jnp.ndim(term):
                    raise ValueError(f"{name} must be a scalar, but has the shape {term.shape}")
            if taken := terms.keys() & _TAKEN_NAMES:
                raise ValueError(f"the logs use the name {min(taken)!r} themselves")
            return {name: jnp.asarray(term, jnp.float32) for name, term in terms.items()}

    def scores(self, query: Query) -> jax.Array:
        with self._blamed("scores"):
            scores = jnp.asarray(self.method.scores(query), jnp.float32)
            if scores.shape != query.logits.shape:
                raise ValueError(f"it must return {query.logits.shape}, not {scores.shape}")
            return scores

    def _arrays(self, hook: str, setup: Setup) -> Arrays:
        with self._blamed(hook):
            if not isinstance(arrays := getattr(self.method, hook)(setup), dict):
                raise TypeError(f"it must return a dict, not {type(arrays).__name__}")
            return _of_numbers(arrays)

    def _new_memory(self, hook: str, task: CurrentTask) -> Arrays:
        expected = _shapes(task.memory)
        with self._blamed(hook):
            memory = getattr(self.method, hook)(task)
            if not isinstance(memory, dict) or _shapes(memory) != expected:
                found = _shapes(memory) if isinstance(memory, dict) else type(memory).__name__
                raise ValueError(f"it must return init_memory's shapes, {expected}, not {found}")
            return _of_numbers(memory)

    @contextlib.contextmanager
    def _blamed(self, hook: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise  # Running out of memory has advice of its own.
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" at line {f.lineno}" for f in frames if Path(f.filename) == self.code.path]
            cause = f"{''.join(lines[-1:])}: {type(error).__name__}: {error}"
            raise UsageError(f"{hook} of {self.name} failed{cause}") from error


def load_own_methods(entries: Sequence[str]) -> tuple[tuple[str, ...], dict[str, OwnMethod]]:
    """The entries of `methods` as results name them, and the users' own ones by those names."""
    names, own = [], {}
    for entry in entries:
        if is_own(entry):
            # A folder's name may hold the @ that begins a variant.
            file, colon, rest = entry.rpartition(":")
            name, variant = split_variant(rest)
            method = OwnMethod.load(file + colon + name)
            if "@" in method.name:
                raise UsageError(f"the name of {method.code.path.name} must hold no @")
            entry = join_variant(method.name, variant)
            own[entry] = method
        if entry in names:
            raise UsageError(f"two of the methods are named {entry}. Rename one.")
        names.append(entry)
    return tuple(names), own


@functools.lru_cache(256)
def with_settings(kind: type[Method], settings: MethodSettings) -> Method:
    """One of our own methods. Equal settings give the same object, and so share compiled steps."""
    method = kind()
    method.settings = settings
    return method


def _has_settings(method: Method) -> bool:
    return isinstance(method.Settings, type) and MethodSettings in method.Settings.__mro__[1:]


def _require_optimizer_read(method: Method) -> None:
    """Refuses a field that looks as if it chose the optimizer, but that no code reads."""
    if "optimizer" not in vars(method.Settings()) or hasattr(method.Settings, "batch_share"):
        return
    hooks = (hook for kind in type(method).__mro__ for hook in vars(kind).values())
    files = {Path(hook.__code__.co_filename) for hook in hooks if inspect.isfunction(hook)}
    if not any(b".optimizer" in file.read_bytes() for file in files if file.is_file()):
        raise TypeError("nothing reads its setting `optimizer`: the config sets how it is trained")


def _of_numbers(arrays: Arrays) -> Arrays:
    for name, value in named_arrays(arrays).items():
        if np.asarray(value).dtype.kind not in "biuf" or not np.size(value):
            raise TypeError(f"{name} must be an array of one or more numbers")
    return arrays


def _shapes(memory: dict[str, Any]) -> Any:
    return jax.tree.map(lambda array: list(np.shape(array)), memory)
