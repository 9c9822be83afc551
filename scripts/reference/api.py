"""The page of the Python API. Griffe reads the source, so no installed version changes the text."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from scripts.reference.markdown import one_line
from spma_jax.experiment.config.descriptions import comment_on

_INTRODUCTION = """\
# API

`help()` shows the same text. The names on this page are public, as are
[the methods' classes](methods.md), [the commands](commands.md), [the config fields](config.md) and
[the files in a workdir](files.md). Later releases keep them working. All else is internal."""
_HOOKS = "method.Setup method.Batch method.CurrentTask method.ReplayStep method.Gradients"
_HELPERS = "method.shared method.setting method.is_on method.jitted method.milestone_epochs"
# Each part's title, its first words, and its names below `spma_jax`.
_PARTS = (
    (
        "Models",
        "[Learning from arrays](arrays.md) shows these at work.",
        "fit load_model Model model.model.Answer ContinualClassifier",
    ),
    ("Experiments", "These do what `spma-jax train` and `export` do.", "get_config run export"),
    (
        "Your own method",
        "[The guide](own_method.md) shows these at work. `ClosedForm` is in `spma_jax.methods`, "
        "and the others in `spma_jax.method`.",
        f"Method MethodSettings methods.ClosedForm {_HELPERS}",
    ),
    (
        "What hooks take",
        "These are made for you, so only their attributes and methods are public.",
        f"{_HOOKS} method.Query method.Network",
    ),
    (
        "What hooks return",
        "These are in `spma_jax.method`.",
        "method.Layers method.Head method.Phase method.Sgd method.AdamW method.Weighted "
        "method.Draw",
    ),
)
_MODULES = ("losses", "charts", "transport", "gaussians", "heads", "metrics")
_INTERNAL = {"Settings", "settings", "overrides", "init"}


def blocks() -> Iterator[str]:
    package = griffe.load("spma_jax", search_paths=[Path(__file__).parents[2]])
    yield _INTRODUCTION
    for title, words, paths in _PARTS:
        yield from (f"## {title}", words)
        for path in paths.split():
            yield from _entry(package[path], f"### {path.rpartition('.')[2]}")
    for name in _MODULES:
        module = package[name]
        yield f"## {name.capitalize()}"
        yield f"These are in `spma_jax.{name}`, and follow [the conventions](losses.md)."
        yield from _docstring(module)
        for member in module.exports:
            yield from _entry(module[str(member)], f"### {name}.{member}")


def _entry(item: Any, heading: str) -> Iterator[str]:
    yield heading
    if item.is_function:
        yield _signature(item)
    yield from _docstring(item)
    if item.is_class:
        members = [m for m in item.members.values() if m.name[0] != "_" and m.name not in _INTERNAL]
        listed = item.docstring.value if item.docstring else ""
        attributes = [m for m in members if m.is_attribute and f"  {m.name}:" not in listed]
        yield "\n".join(_attribute(each) for each in attributes if each.annotation)
        for member in members:
            if member.is_function and member.docstring:
                yield from _entry(member, f"#### {item.name}.{member.name}")


def _signature(function: Any) -> str:
    parts, is_starred = [], False
    for parameter in function.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and not is_starred:
            parts.append("*")
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        is_starred |= bool(stars) or parts[-1:] == ["*"]
        if parameter.name != "self":
            kind = f": {parameter.annotation}" if parameter.annotation else ""
            default = "" if stars or parameter.default is None else f" = {parameter.default}"
            parts.append(f"{stars}{parameter.name}{kind}{default}")
    line = f"{function.name}({', '.join(parts)}) -> {function.returns}"
    if len(line) > 100:
        lines = "".join(f"    {part},\n" for part in parts)
        line = f"{function.name}(\n{lines}) -> {function.returns}"
    return f"```py\n{line}\n```"


def _attribute(attribute: Any) -> str:
    lines = attribute.lines_collection[attribute.filepath]
    if attribute.docstring:
        text = one_line(attribute.docstring.value)
    else:
        text = comment_on(lines, attribute.lineno, attribute.endlineno)
    has_default = attribute.value is not None and "field(" not in str(attribute.value)
    default = f" = {attribute.value}" if has_default else ""
    return f"- `{attribute.name}: {attribute.annotation}{default}` {text}".rstrip()


def _docstring(item: Any) -> Iterator[str]:
    """Yields a docstring's text, and each of its sections as a list, code or a paragraph."""
    text, *rest = re.split(r"(?m)^([A-Z]\w+):\n", item.docstring.value if item.docstring else "")
    yield text.strip()
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        body = re.sub(r"(?m)^  ", "", body).strip()
        if title in ("Args", "Attributes", "Raises"):
            entries = (entry.partition(": ") for entry in re.split(r"\n(?=\S)", body))
            yield f"**{title}**"
            yield "\n".join(f"- `{name}`: {one_line(meaning)}" for name, _, meaning in entries)
        elif title.startswith("Example"):
            yield f"```pycon\n{body}\n```"
        else:
            yield f"**{title}:** {one_line(body)}"
