"""MkDocs hooks: the reference from the source, formulas as MathML, and examples as pages."""

import ast
import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spma_jax.method import Method
from spma_jax.methods import BY_NAME, Er
from spma_jax.model.recipes.defaults import defaults, preset_of
from spma_jax.settings.fields import Section, fields_of
from spma_jax.settings.incremental import Holdout
from spma_jax.settings.run import OWN, as_identifier

EXAMPLES = Path(__file__).parents[1] / "examples"
_LANGUAGES = {".py": "python", ".sbatch": "sh"}
PROTOCOLS = ("shift", "incremental")
# The sections that declare what a protocol adds to a method's own settings.
_ADDED_TO_PRESETS = {"shift": Er.Settings, "incremental": Holdout}

Entry = tuple[str, str]  # a field's default and its description


@functools.cache
def comments(section: type) -> dict[str, str]:
    """Returns the comment of each field that a class declares: at its end, or directly above it."""
    source, found = textwrap.dedent(inspect.getsource(section)), {}
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            declaration = "\n".join(lines[node.lineno - 1 : node.end_lineno])
            at_end = declaration.partition("  # ")[2].partition("\n")[0]
            above, earlier = "", lines[: node.lineno - 1]
            while (line := earlier.pop().strip()).startswith("# "):
                above = f"{line.removeprefix('# ')} {above}"
            found[node.target.id] = at_end or above.strip()
    return found


def entry(section: type[Section], name: str, default: object) -> Entry:
    """Describes a field by its comment in the nearest class that has one, and by any choices."""
    found = (comments(each).get(name) for each in section.__mro__[:-1])  # All but `object`.
    meaning, kind = next(filter(None, found), ""), fields_of(section)[name].kind
    if meaning and typing.get_origin(kind) is typing.Literal:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(kind))}."
    shown = ", ".join(map(str, default)) if isinstance(default, tuple | dict) else str(default)
    return shown or "empty", meaning


def section_entries(section: Section, prefix: str = "") -> Iterator[tuple[str, Entry]]:
    """Yields the path and entry of each field in a section and below it, but for the presets."""
    for name, value in vars(section).items():
        if isinstance(value, Section):
            yield from section_entries(value, f"{prefix}{name}.")
        elif name != "presets":
            yield prefix + name, entry(type(section), name, value)


def preset_entries(kind: type[Method], protocol: str) -> dict[str, Entry]:
    own, added = kind.Settings, _ADDED_TO_PRESETS[protocol]
    return {
        name: entry(own if name in fields_of(own) else added, name, default)
        for name, (default, _) in preset_of(kind, protocol).items()
    }


def table(columns: dict[str, dict[str, Entry]], paths: Any) -> str:
    rows = [["Field", *columns, "Meaning"], ["---"] * (len(columns) + 2)]
    for path in paths:
        values, meanings = zip(*(column[path] for column in columns.values()), strict=True)
        rows.append([f"`{path}`", *values, meanings[0]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def settings_table(protocol: str) -> str:
    """Returns a table of the fields that only that protocol has, or that "both" have."""
    found = {name: dict(section_entries(defaults(name))) for name in PROTOCOLS}
    shift, incremental = found.values()
    shared = [p for p in shift if p in incremental and shift[p][1] == incremental[p][1]]
    if protocol == "both":
        return table({name.capitalize(): fields for name, fields in found.items()}, shared)
    return table({"Default": found[protocol]}, [p for p in found[protocol] if p not in shared])


def preset_tables(protocol: str) -> str:
    """Returns a table for each group of methods that have the same fields."""
    groups: dict[tuple[str, ...], dict[str, dict[str, Entry]]] = {}
    for name, kind in (BY_NAME[protocol] | {OWN: Method}).items():
        entries = preset_entries(kind, protocol)
        groups.setdefault(tuple(entries), {})[f"`{as_identifier(name)}`"] = entries
    return "\n\n".join(table(columns, paths) for paths, columns in groups.items())


def config_tables(markdown: str) -> str:
    """Fills in comments such as <!-- settings: shift --> and <!-- presets: shift -->."""
    makers = {"settings": settings_table, "presets": preset_tables}
    return re.sub(r"<!-- (settings|presets): (\w+) -->", lambda m: makers[m[1]](m[2]), markdown)


def api_entries(markdown: str) -> str:
    """Fills in <!-- api: MODULE NAME ... -->, and <!-- api: methods --> with every method.

    With `fields` in place of `api`, it also shows the members that have no description.
    """

    def entries(match: re.Match[str]) -> str:
        module, *names = match[2].split()
        options = "show_root_heading: true, show_root_full_path: false"
        if match[1] == "fields":
            options += ", show_if_no_docstring: true"
        if module == "methods":
            kinds = (kind for each in BY_NAME.values() for kind in each.values())
            names = ["ClosedForm", *(kind.__name__ for kind in kinds if kind is not Method)]
            module, options = "spma_jax.methods", f"{options}, members: false"
        return "\n\n".join(f"::: {module}.{name}\n    options: {{{options}}}" for name in names)

    return re.sub(r"<!-- (api|fields): ([\w. ]+) -->", entries, markdown)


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

    markdown = api_entries(config_tables(markdown))
    markdown = re.sub(r"\(\.\./examples/(\w+)\.\w+\)", r"(examples/\1.md)", markdown)
    return re.sub(r"(?s)```math\n(.*?)\n```", formula, markdown)
