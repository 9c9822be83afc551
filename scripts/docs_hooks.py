"""MkDocs hooks: formulas as MathML, and examples as pages."""

import re
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[1] / "examples"
_LANGUAGES = {".py": "python", ".sbatch": "sh"}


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

    markdown = re.sub(r"\(\.\./examples/(\w+)\.\w+\)", r"(examples/\1.md)", markdown)
    return re.sub(r"(?s)```math\n(.*?)\n```", formula, markdown)
