"""The Markdown that the pages share."""

from collections.abc import Iterable, Sequence


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(map(one_line, cells))} |" for cells in lines)


def one_line(text: str) -> str:
    return " ".join(text.split())


def codes(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
