"""The README and the manual say what the code does."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from spma_jax.model.defaults import defaults
from spma_jax.settings.fields import flatten
from tests import vits
from tests.deploy.commands import command, rows
from tests.photos import write_classes

ROOT = Path(__file__).parents[1]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_python_runs():
    (snippet,), names = snippets("README.md", "python"), {}
    exec(snippet, names)
    assert names["loss"] > 0
    assert names["gradient"].shape == names["features"].shape


@pytest.mark.slow
def test_the_readmes_photo_commands_run(tmp_path, monkeypatch, one_device):
    """On a DINOv2 of width 8, in the layout of the real one."""
    hub = vits.write(tmp_path / "hub", "dinov2")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file, revision: f"{hub}/{file}"
    )
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "birds", ["crow", "gull"], count=5)
    write_classes(tmp_path / "more_birds", ["wren"], count=5)
    write_classes(tmp_path / "unseen", ["crow", "gull", "wren"], count=2)
    (commands,) = (text for text in snippets("README.md", "sh") if "birds" in text)
    for line in commands.splitlines():
        program, *words = shlex.split(line, comments=True)
        assert (program, command(*words)) == ("spma-jax", 0)
    found = rows(tmp_path / "predictions.csv")
    assert [row["label"] for row in found] == np.repeat(["crow", "gull", "wren"], 2).tolist()


@pytest.mark.slow
def test_the_guide_to_the_losses_runs():
    names = {}
    for snippet in snippets("docs/losses.md", "python"):
        exec(snippet, names)
    assert names["across"] != names["within"]
    assert names["loss"] > 0


@pytest.mark.parametrize("protocol", ["shift", "incremental"])
def test_the_reference_describes_every_config_field(protocol):
    tables = runpy.run_path(ROOT / "scripts/docs_hooks.py")["config_tables"]
    page = tables((ROOT / "docs/config.md").read_text())
    described = {
        name for name, meaning in re.findall(r"(?m)^\| `(\S+)` \|.*\| (.*) \|$", page) if meaning
    }
    paths = {re.sub(r"^presets\.\w+\.", "", path) for path in flatten(defaults(protocol))}
    assert paths - described == {"presets.own"}
