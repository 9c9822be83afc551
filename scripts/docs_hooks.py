"""MkDocs hooks: the config's tables from the source, formulas as MathML, and examples as pages."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spma_jax.model.defaults import defaults, registry
from spma_jax.settings.fields import Section, field_types
from spma_jax.settings.run import preset_field

EXAMPLES = Path(__file__).parents[1] / "examples"
_LANGUAGES = {".py": "python", ".sbatch": "sh"}
PROTOCOLS = ("shift", "incremental")


def description(section: Section, name: str) -> str:
    """The field's comment, in the nearest class that has one, and any choices that it has."""
    pattern = rf"(?m)^\s+{name}: .*?  # (.*)$"
    classes = (kind for kind in type(section).__mro__[:-1])
    found = (re.search(pattern, inspect.getsource(kind)) for kind in classes)
    comment = next((match[1] for match in found if match), "")
    rule = getattr(field_types(section)[name], "__metadata__", [None])[0]
    is_choice = rule and typing.get_args(field_types(section)[name])[0] is str
    return f"{comment} {rule.wording.capitalize()}." if is_choice else comment


def fields_of(section: Section, prefix: str = "") -> Iterator[tuple[str, tuple[str, str]]]:
    """Each field's path, with its default and its description."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if isinstance(value, Section) and field.name != "presets":
            yield from fields_of(value, f"{prefix}{field.name}.")
        elif field.name != "presets":
            shown = ", ".join(map(str, value)) if isinstance(value, tuple | dict) else str(value)
            yield prefix + field.name, (shown or "empty", description(section, field.name))


def table(columns: dict[str, dict[str, tuple[str, str]]], paths: Any) -> str:
    rows = [["Field", *columns, "Meaning"], ["---"] * (len(columns) + 2)]
    for path in paths:
        values, meanings = zip(*(column[path] for column in columns.values()), strict=True)
        rows.append([f"`{path}`", *values, meanings[0]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def settings_table(protocol: str) -> str:
    """Of the fields that only that protocol has, or for "both" of those that they share."""
    found = {name: dict(fields_of(defaults(name))) for name in PROTOCOLS}
    shift, incremental = found.values()
    shared = [p for p in shift if p in incremental and shift[p][1] == incremental[p][1]]
    if protocol == "both":
        return table({name.capitalize(): fields for name, fields in found.items()}, shared)
    return table({"Default": found[protocol]}, [p for p in found[protocol] if p not in shared])


def preset_tables(protocol: str) -> str:
    """One for each group of methods that have the same fields."""
    presets = {
        name: getattr(defaults(protocol).presets, name)
        for name in map(preset_field, registry(protocol).METHODS)
    }
    groups: dict[tuple[str, ...], dict[str, Any]] = {}
    for name, preset in (presets | {"own": registry(protocol).OWN_PRESET}).items():
        fields = dict(fields_of(preset))
        groups.setdefault(tuple(fields), {})[f"`{name}`"] = fields
    return "\n\n".join(table(columns, paths) for paths, columns in groups.items())


def config_tables(markdown: str) -> str:
    """Fills in comments such as <!-- settings: shift --> and <!-- presets: shift -->."""
    makers = {"settings": settings_table, "presets": preset_tables}
    return re.sub(r"<!-- (settings|presets): (\w+) -->", lambda m: makers[m[1]](m[2]), markdown)


def on_files(files: Any, config: Any) -> None:
    from mkdocs.structure.files import File

    for path in (path for path in EXAMPLES.iterdir() if path.suffix in _LANGUAGES):
        code = f"```{_LANGUAGES[path.suffix]}\n{path.read_text()}```"
        content = f"# examples/{path.name}\n\n{code}\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    from latex2mathml.converter import convert

    def formula(match: re.Match[str]) -> str:
        return f'<div class="formula">{convert(match[1], display="block")}</div>'

    markdown = re.sub(r"\(\.\./examples/(\w+)\.\w+\)", r"(examples/\1.md)", config_tables(markdown))
    return re.sub(r"(?s)```math\n(.*?)\n```", formula, markdown)
