"""Compiles functions of settings, so that few programs are made and few are kept.

A setting that is declared a `Weight` or a `Rate` reaches the program as an argument, and so a sweep
over it compiles once. A weight of 0 stays a constant, which lets the code leave its term out.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from spma_jax.settings.fields import traced_fields
from spma_jax.system.cpu_tuning import usable_cores
from spma_jax.training.devices import AXIS_NAME, Devices

# Each holds up to some hundred memory maps, of which Linux allows a process 65,530.
_PROGRAMS_KEPT = 48
# XLA otherwise leaves half of an AVX-512 register unused.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def is_on(weight: Any) -> bool:
    """Whether a `Weight` is above 0. Unlike `bool`, it also works inside a program."""
    return isinstance(weight, jax.Array) or bool(weight)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """All that decides a program, but for the shapes of its arguments."""

    function: Callable[..., Any]
    outline: Hashable  # of `static`, without its weights and rates
    device_count: int  # 0 for a plain jit, which may stand inside another
    donates: bool
    static: tuple[Any, ...] = dataclasses.field(compare=False)

    def __call__(self, values: jax.Array, *arguments: Any) -> Any:
        remaining = iter(values)
        return self.function(*_replaced(self.static, lambda _: next(remaining)), *arguments)


class Program:
    """A compiled function, for arguments that always have the shapes of its first call's."""

    def __init__(self, recipe: _Recipe, values: Any) -> None:
        self._recipe, self.values = recipe, values
        self._compiled: Any = None

    def for_arguments(self, *arguments: Any) -> Any:
        """JAX's function, which takes `values` first."""
        if self._compiled is None:
            shapes = tuple(map(np.shape, jax.tree.leaves(arguments)))
            self._compiled = _compiled(self._recipe, shapes)
        return self._compiled

    def __call__(self, *arguments: Any) -> Any:
        return self.for_arguments(*arguments)(self.values, *arguments)


def jitted(function: Callable[..., Any], *static: Hashable) -> Program:
    """`function(*static, ...)`, under `jax.jit`."""
    outline, values = _split(static)
    return Program(_Recipe(function, outline, 0, False, static), values)


def compiled(
    function: Callable[..., Any], devices: Devices, *static: Hashable, donates: bool = False
) -> Program:
    """`function(*static, axis_name, ...)`, by jit for one device, or by pmap for several.

    `devices` must place the other arguments. With `donates`, the first of them may be overwritten.
    """
    outline, values = _split(static := (*static, AXIS_NAME if devices.size > 1 else None))
    return Program(_Recipe(function, outline, devices.size, donates, static), devices.place(values))


@functools.lru_cache(_PROGRAMS_KEPT)
def _compiled(recipe: _Recipe, shapes: Hashable) -> Any:
    # JAX keeps a program for as long as its function lives, so each gets a function of its own.
    def program(*arguments: Any) -> Any:
        return recipe(*arguments)

    # XLA splits a CPU's loops among the cores as it compiles, but JAX's cache key lacks their
    # number. The key does hold the name, so code for one core never serves a launch with many.
    is_on_cpu = jax.default_backend() == "cpu"
    program.__name__ = recipe.function.__name__ + f"_on_{usable_cores()}_cores" * is_on_cpu
    donated = (1,) if recipe.donates else ()
    if recipe.device_count > 1:
        return jax.pmap(program, AXIS_NAME, donate_argnums=donated)
    options = _CPU_OPTIONS if recipe.device_count and is_on_cpu else None
    return jax.jit(program, donate_argnums=donated, compiler_options=options)


class _Parts(NamedTuple):
    """Stands for an object in an outline, since a method equals only itself."""

    kind: type
    parts: tuple[Any, ...]


def _split(static: tuple[Any, ...]) -> tuple[Hashable, np.ndarray]:
    values: list[float] = []
    outline = _outline(_replaced(static, values.append))
    return outline, np.array(values or [0], np.float32)


def _replaced(value: Any, replace: Callable[[float], Any], is_traced: bool = False) -> Any:
    """A copy in which `replace` has been applied to each weight and rate but those of 0."""
    if type(value) is tuple:
        return tuple(_replaced(part, replace, is_traced) for part in value)
    if _holds_settings(value):
        kind: Any = type(value)
        traced, changed = traced_fields(kind), copy.copy(value)
        for name, part in vars(value).items():
            vars(changed)[name] = _replaced(part, replace, name in traced)
        return changed
    return replace(value) if is_traced and isinstance(value, float) and value else value


def _outline(value: Any) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_outline, value))
    if _holds_settings(value):
        return _Parts(type(value), tuple(map(_outline, vars(value).items())))
    return value


def _holds_settings(value: Any) -> bool:
    return getattr(value, "_holds_settings", False) and not isinstance(value, type)
