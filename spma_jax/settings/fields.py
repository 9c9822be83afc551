"""How a setting is declared, and how its value is checked."""

import dataclasses
import enum
import functools
import inspect
import os
import re
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import numpy as np
import pydantic
from pydantic_core import PydanticCustomError

from spma_jax.system import limits
from spma_jax.system.errors import UsageError, brief, unknown

Value = TypeVar("Value")
Result = TypeVar("Result")
Values = dict[str, Any]  # of config fields, by name or by dotted path
Condition = Callable[[Any], object]  # of a value, or of the section that holds a field


def _cached(function: Callable[[Value], Result]) -> Callable[[Value], Result]:
    return functools.lru_cache(512)(function)


class Role(enum.Flag):
    """What a field is for. The roles of a section hold for all of its fields."""

    NONE = 0
    LAUNCH = enum.auto()  # It changes no result, so a workdir resumes with another value.
    PATH = enum.auto()  # It names a file, whose content identifies a run in its place.
    COMMON = enum.auto()  # All methods of a workdir have the same value.
    PER_METHOD = enum.auto()  # They need not, although its section is COMMON.
    NETWORK = enum.auto()  # It is read only if the network comes out differently.
    FIXED = enum.auto()  # An update cannot change it.
    RUN_ONLY = enum.auto()  # An update does not read it.
    RUNNER = enum.auto()  # `fit` does not read it.
    ONCE = enum.auto()  # The value that one update gives it is not kept for the next.
    LATER = enum.auto()  # Neither the first task nor the teacher reads it.
    IMAGES = enum.auto()  # It applies to images alone.
    ROWS = enum.auto()  # It applies to feature rows alone.
    FILLED_IN = enum.auto()  # A launch sets it from the data or the device.
    FROM_WEIGHTS = enum.auto()  # Pretrained weights may set it.
    TRACED = enum.auto()  # A compiled step takes it as an argument, unless it is 0.


class Field(NamedTuple):
    """The declaration of one setting."""

    kind: Any  # its type, with any range
    roles: Role = Role.NONE
    when: Condition | None = None  # under which it is read
    shared: str = ""  # for a method's setting, the config field that gives its value
    usual: object = None  # the default that such a setting was declared with


def setting(default: Value, roles: Role = Role.NONE, *, when: Condition | None = None) -> Value:
    """Declares a field that has roles, or that is read only `when` its section meets a test."""
    return dataclasses.field(default=default, metadata={"roles": roles, "when": when})


def rule(holds: Condition, wording: str) -> pydantic.AfterValidator:
    """Returns a range for `Annotated`. `wording` completes the message "FIELD must be ..."."""

    def check(value: Value) -> Value:
        if not holds(value):
            raise PydanticCustomError("rule", f"Input should be {wording}")
        return value

    return pydantic.AfterValidator(check)


Count = Annotated[int, rule(lambda value: value >= 1, "at least 1")]
CountOrZero = Annotated[int, rule(lambda value: value >= 0, "at least 0")]
Positive = Annotated[float, rule(lambda value: value > 0, "above 0")]
NonNegative = Annotated[float, rule(lambda value: value >= 0, "at least 0")]
Fraction = Annotated[float, rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
Seed = Annotated[int, rule(lambda value: 0 <= value < 2**31, "between 0 and 2147483647")]
AT_MOST_EPOCHS = rule(lambda value: value <= limits.EPOCHS, f"at most {limits.EPOCHS:,}")
# A sweep over one of these compiles once. Code asks `is_on(weight)`, and never `if weight`.
Weight = Annotated[NonNegative, Role.TRACED]
Rate = Annotated[Positive, Role.TRACED]


def is_on(weight: float | jax.Array) -> bool:
    """Returns True if a `Weight` is above 0. Unlike `bool`, it also works in a compiled step."""
    return isinstance(weight, jax.Array) or bool(weight)


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Section:
    """A group of settings: a frozen dataclass, and a pytree of its weights and rates."""

    def __init_subclass__(cls) -> None:
        # A new default for an inherited field keeps that field's type and roles.
        annotations = inspect.get_annotations(cls)
        for name, field in cls.__dataclass_fields__.items():
            if name in vars(cls) and name not in annotations:
                annotations[name] = field.type
                redeclared = dataclasses.field(default=vars(cls)[name], metadata=field.metadata)
                setattr(cls, name, redeclared)
        cls.__annotations__ = annotations
        jax.tree_util.register_pytree_node_class(dataclasses.dataclass(frozen=True)(cls))

    def tree_flatten(self) -> tuple[list[Values], tuple[object, ...]]:
        declared, values = fields_of(type(self)), vars(self)
        children = {
            name: values[name]
            for name, field in declared.items()
            if isinstance(values[name], Section)
            or (Role.TRACED in field.roles and is_on(values[name]))
        }
        return [children], tuple(item for item in values.items() if item[0] not in children)

    @classmethod
    def tree_unflatten(cls, constants: Values, children: list[Values]) -> Self:
        section = object.__new__(cls)  # The checks of `__post_init__` cannot run on tracers.
        vars(section).update(constants, **children[0])
        return section


AnySection = TypeVar("AnySection", bound=Section)


@_cached
def fields_of(section: type[Section]) -> dict[str, Field]:
    """Returns the declaration of each field of a section, by name."""
    hints, found = typing.get_type_hints(section, include_extras=True), {}
    for each in dataclasses.fields(section):
        field = Field(hints[each.name], **each.metadata)
        if Role.TRACED in getattr(field.kind, "__metadata__", ()):
            field = field._replace(roles=field.roles | Role.TRACED)
        found[each.name] = field
    return found


@_cached
def fields_by_path(section: type[Section]) -> dict[str, Field]:
    """Returns the declaration of every field in a section and below it, by its dotted path."""
    found = {}
    for name, field in fields_of(section).items():
        if isinstance(field.kind, type) and issubclass(field.kind, Section):
            for path, inner in fields_by_path(field.kind).items():
                found[f"{name}.{path}"] = inner._replace(roles=inner.roles | field.roles)
        else:
            found[name] = field
    return found


def value_at(section: Section, path: str) -> Any:
    """Returns the value of the field at a dotted path."""
    return functools.reduce(getattr, path.split("."), section)


def values_of(section: Section) -> Values:
    """Returns every field's value by its dotted path."""
    return leaves(dataclasses.asdict(section))


def changed(section: AnySection, values: Mapping[str, Any], prefix: str = "") -> AnySection:
    """Returns a copy of the section with checked new values, given nested or by dotted paths."""
    if not isinstance(values, Mapping):
        raise UsageError(f"config field {prefix[:-1]!r} is a section, but was set to {values!r}")
    declared, changes = fields_of(type(section)), Values()
    for name, value in nested(values).items():
        if name not in declared:
            raise unknown("config field", prefix + name, (prefix + known for known in declared))
        if isinstance(old := getattr(section, name), Section):
            changes[name] = changed(old, value, f"{prefix}{name}.")
        else:
            value = checked(prefix + name, value, declared[name].kind)
            changes[name] = merged(old, value) if isinstance(old, dict) else value
    return dataclasses.replace(section, **changes)


class Text(str):
    """A value as a flag spells it, which `checked` parses by its field's type."""


def checked(path: str, value: object, kind: Any) -> Any:
    """Returns `value` as the type `kind`, or raises an error that names the field's `path`."""
    is_text = isinstance(value, Text)
    given = _parsed(value, kind) if isinstance(value, Text) else _plain(value)
    try:
        return _adapter(kind).validate_python(given, strict=not is_text)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        wording = problem["msg"].removeprefix("Input should be ").partition(", unable")[0]
        raise UsageError(f"{path} must be {wording}, got {brief(problem['input'])}") from None


@_cached
def _adapter(kind: Any) -> pydantic.TypeAdapter[object]:
    return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))


def _parsed(text: Text, kind: Any) -> object:
    """Returns None for "none" if the type allows it, or a tuple's items, or else the text."""
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind
    if type(None) in typing.get_args(kind) and text.lower() == "none":
        return None
    if typing.get_origin(kind) is tuple:
        items = re.sub(r"^\s*[(\[](.*)[)\]]\s*$", r"\1", text).split(",")
        return [item.strip(" '\"") for item in items if item.strip()]
    return str(text)


def _plain(value: object) -> object:
    """Returns the value with Python's scalars for NumPy's, text for paths and tuples for lists."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def share_of(whole: int, share: float) -> int:
    """Returns `share` times `whole`, rounded down."""
    # Rounding first keeps 0.29 of 100 from being 28.
    return int(round(share * whole, 6))


def leaves(values: Mapping[str, Any], prefix: str = "") -> Values:
    """Returns the values of a nested mapping by their dotted paths."""
    flat: Values = {}
    for name, value in values.items():
        path = prefix + name
        flat |= leaves(value, f"{path}.") if isinstance(value, Mapping) else {path: value}
    return flat


def nested(values: Mapping[str, Any]) -> Values:
    """Returns values that are given by dotted paths as a nested mapping."""
    root: Values = {}
    for path, value in values.items():
        name, _, rest = path.partition(".")
        root = merged(root, {name: nested({rest: value}) if rest else value})
    return root


def merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> Values:
    """Returns one nested mapping laid over another."""
    both = dict(below)
    for name, value in above.items():
        is_section = isinstance(value, Mapping) and isinstance(below.get(name), Mapping)
        both[name] = merged(below[name], value) if is_section else value
    return both
