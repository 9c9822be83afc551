"""Compiles functions of settings, so that few programs are made and few are kept.

The leading arguments of such a function are settings. Their weights and rates, the leaves of a
`Section`, reach the program as arguments, and so a sweep over one compiles once. All else in them
is static.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from spma_jax.settings.fields import Section
from spma_jax.system.cpu_tuning import usable_cores
from spma_jax.training.devices import AXIS_NAME, Devices

Function = Callable[..., Any]

# Each holds up to some hundred memory maps, of which Linux allows a process 65,530.
_PROGRAMS_KEPT = 48
# XLA otherwise leaves half of an AVX-512 register unused.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


class _Static(Section):
    value: Hashable


class _Key(NamedTuple):
    """All that decides a program, but for the shapes of its arguments."""

    function: Function
    structure: jax.tree_util.PyTreeDef  # of the settings
    device_count: int  # 0 for a plain jit, which may stand inside another
    donates: bool


class Program:
    """A compiled function, for arguments that always have the shapes of its first call's."""

    def __init__(
        self,
        function: Function,
        settings: tuple[Hashable, ...],
        devices: Devices | None,
        donates: bool,
    ) -> None:
        numbers, structure = jax.tree.flatten([_Static(each) for each in settings])
        self._key = _Key(function, structure, devices.size if devices else 0, donates)
        self.values = np.array([*numbers, 0], np.float32)  # The 0 keeps it from being empty.
        if devices:
            self.values = devices.place(self.values)
        self._compiled: Function | None = None

    def for_arguments(self, *arguments: object) -> Any:
        """Returns JAX's function, which takes `values` first."""
        if self._compiled is None:
            shapes = tuple(map(np.shape, jax.tree.leaves(arguments)))
            self._compiled = _compiled(self._key, shapes)
        return self._compiled

    def __call__(self, *arguments: object) -> Any:
        return self.for_arguments(*arguments)(self.values, *arguments)


def jitted(function: Function, *settings: Hashable) -> Program:
    """Returns `function(*settings, ...)` under `jax.jit`."""
    return Program(function, settings, None, False)


def compiled(
    function: Function, devices: Devices, *settings: Hashable, donates: bool = False
) -> Program:
    """Returns `function(*settings, axis_name, ...)` under jit for one device, or pmap for several.

    `devices` must place the other arguments. With `donates`, the first of them may be overwritten.
    """
    return Program(function, (*settings, AXIS_NAME if devices.size > 1 else None), devices, donates)


@functools.lru_cache(_PROGRAMS_KEPT)
def _compiled(key: _Key, shapes: Hashable) -> Function:
    # JAX keeps a program for as long as its function lives, so each gets a function of its own.
    def program(values: jax.Array, *arguments: object) -> object:
        settings = jax.tree.unflatten(key.structure, list(values)[:-1])
        return key.function(*(each.value for each in settings), *arguments)

    # XLA splits a CPU's loops among the cores as it compiles, but JAX's cache key lacks their
    # number. The key does hold the name, so code for one core never serves a launch with many.
    is_on_cpu = jax.default_backend() == "cpu"
    program.__name__ = key.function.__name__ + (f"_on_{usable_cores()}_cores" if is_on_cpu else "")
    donated = (1,) if key.donates else ()
    if key.device_count > 1:
        return jax.pmap(program, AXIS_NAME, donate_argnums=donated)
    options = _CPU_OPTIONS if key.device_count and is_on_cpu else None
    return jax.jit(program, donate_argnums=donated, compiler_options=options)
