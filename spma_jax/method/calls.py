"""Calls a method's hooks and checks what they return, so that a mistake names its hook and line."""

import contextlib
import copy
import inspect
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from spma_jax.method.base import Method, MethodSettings, is_built_in, name_of
from spma_jax.method.contexts import Batch, CurrentTask, Memory, Query
from spma_jax.method.phases import Weighted
from spma_jax.settings.fields import Section
from spma_jax.system.errors import DivergedError, UsageError
from spma_jax.system.trees import named_arrays

_TAKEN_NAMES = {"total", "gradient_norm", "step", "epoch", "format_version"}  # by the logs


@dataclass(frozen=True, eq=False)
class _Itself:
    """Holds a method, and equals only itself."""

    method: Method


class Traced(Section):
    """A method as a compiled program takes it, with its weights and rates as arguments."""

    settings: MethodSettings
    # A user's code may read more than its settings, and so shares no program with another's.
    origin: type[Method] | _Itself

    @classmethod
    def of(cls, method: Method) -> Self:
        is_plain = is_built_in(method) and vars(method).keys() <= {"settings", "_name", "_stated"}
        return cls(method.settings, type(method) if is_plain else _Itself(method))

    @property
    def method(self) -> Method:
        origin = self.origin
        return with_settings(
            origin.method if isinstance(origin, _Itself) else origin, self.settings
        )


def with_settings(given: Method | type[Method], settings: MethodSettings, name: str = "") -> Method:
    """Returns a copy of a method, or an instance of its class, that has those settings."""
    method = object.__new__(given) if isinstance(given, type) else copy.copy(given)
    vars(method).update({"settings": settings} | ({"_name": name} if name else {}))
    with blamed(method, "__init__"):
        if isinstance(given, type):  # It may read the settings.
            given.__init__(method)
        if method.settings is not settings:
            raise TypeError("only the config gives `settings`")
    return method


@contextlib.contextmanager
def blamed(method: Method, hook: str) -> Iterator[None]:
    """Turns an error in a user's hook into one that names the hook and the line."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, DivergedError):
        raise  # These have advice of their own.
    except Exception as error:
        if is_built_in(method):
            raise
        code = getattr(inspect.unwrap(getattr(type(method), hook)), "__code__", None)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {f.lineno}" for f in frames if code and f.filename == code.co_filename]
        cause = f"{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        raise UsageError(f"{hook} of {name_of(method)} failed{cause}") from error


def call(method: Method, hook: str, *arguments: object) -> Any:
    with blamed(method, hook):
        return getattr(method, hook)(*arguments)


def new_arrays(method: Method, hook: str, context: object) -> Any:
    """Returns the pytree that a hook makes, with its arrays in the types that a device holds."""
    with blamed(method, hook):
        arrays = jax.device_get(getattr(method, hook)(context))
        if arrays is None or jax.tree_util.all_leaves([arrays]):
            raise TypeError(f"it must return a dict or a NamedTuple, not {type(arrays).__name__}")
        _require_numbers(arrays)
    return jax.tree.map(_as_a_device_holds, arrays)


def new_memory(method: Method, hook: str, context: object, like: Memory) -> Memory:
    """Returns the memory that a hook makes, which must have the shapes of `like`, in its types."""
    expected = _shapes(like)
    with blamed(method, hook):
        memory = jax.device_get(getattr(method, hook)(context))
        if type(memory) is not type(like) or _shapes(memory) != expected:
            found = _shapes(memory) if type(memory) is type(like) else type(memory).__name__
            raise ValueError(f"it must return init_memory's shapes, {expected}, not {found}")
        _require_numbers(memory)
    return jax.tree.map(lambda old, new: np.asarray(new, old.dtype), like, memory)


def selected_examples(method: Method, task: CurrentTask) -> np.ndarray:
    with blamed(method, "select_examples"):
        rows, count = np.asarray(method.select_examples(task)), len(task.labels)
        if not (rows.ndim == 1 and rows.dtype.kind in "iu" and np.isin(rows, range(count)).all()):
            raise ValueError(f"it must return a vector of indices from 0 to {count - 1}")
        return rows


def loss_terms(method: Method, batch: Batch) -> dict[str, Weighted]:
    with blamed(method, "loss"):
        terms = method.loss(batch)
        if not (isinstance(terms, dict) and terms and all(isinstance(name, str) for name in terms)):
            raise TypeError("it must return a dict of one or more terms, by name")
        if taken := terms.keys() & _TAKEN_NAMES:
            raise ValueError(f"the logs use the name {min(taken)!r} themselves")
        found = {}
        for name, term in terms.items():
            weight, value = term if isinstance(term, Weighted) else (1, term)
            if jnp.ndim(value):
                raise ValueError(f"{name} must be a scalar, but has the shape {value.shape}")
            found[name] = Weighted(weight, jnp.asarray(value, jnp.float32))
        return found


def by_class(method: Method, hook: str, query: Query, classes: int) -> jax.Array:
    """Returns what `scores` or `familiarity` gives: a value for each row and class."""
    with blamed(method, hook):
        values = jnp.asarray(getattr(method, hook)(query), jnp.float32)
        if values.shape != (expected := (query.features.shape[0], classes)):
            raise ValueError(f"it must return {expected}, not {values.shape}")
        return values


def _require_numbers(arrays: object) -> None:
    for name, value in named_arrays(arrays).items():
        if np.asarray(value).dtype.kind not in "biuf" or not np.size(value):
            raise TypeError(f"{name} must be an array of one or more numbers")


def _shapes(memory: object) -> object:
    return jax.tree.map(lambda array: list(np.shape(array)), memory)


def _as_a_device_holds(value: np.ndarray) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
