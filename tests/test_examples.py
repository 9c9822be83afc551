import re
import runpy
from pathlib import Path

import pytest

import spma_jax
from spma_jax.config.fields import flatten
from spma_jax.config.loading import DEFAULTS

ROOT = Path(__file__).parents[1]


def test_the_nnx_example_learns_the_new_data_and_keeps_the_old():
    scores = runpy.run_path(ROOT / "examples/finetune_nnx.py")["main"]()
    plain, spma_og = scores["plain fine-tuning"], scores["SPMA-OG"]
    assert scores["teacher"]["new"] < 0.5 < 0.9 < spma_og["new"]
    assert plain["old"] < 0.7 < 0.9 < spma_og["old"]
    assert spma_og["cka"] > plain["cka"] + 0.1


def test_the_nnx_example_learns_new_classes_and_transport_keeps_the_old():
    scores = runpy.run_path(ROOT / "examples/new_classes_nnx.py")["main"]()
    assert scores["with transport"] > max(0.8, scores["without"] + 0.1)


def test_the_sharded_transformer_keeps_more_english_with_the_retention_loss():
    scores = runpy.run_path(ROOT / "examples/finetune_transformer.py")["main"](steps=150)
    teacher, plain, held = scores.values()
    assert max(plain["code"], held["code"]) < teacher["code"] - 0.2
    assert held["english"] < plain["english"] - 0.05
    assert held["cka"] > plain["cka"]


def test_the_readme_snippet_runs():
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet, names)
    assert names["loss"] > 0
    assert names["gradient"].shape == names["features"].shape


def test_the_guide_to_the_losses_runs():
    names = {}
    for snippet in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/losses.md").read_text(), re.DOTALL
    ):
        exec(snippet, names)
    assert names["across"] != names["within"]
    assert names["loss"] > 0


@pytest.mark.parametrize("protocol", DEFAULTS)
def test_the_manual_describes_every_config_field(protocol):
    manual = (ROOT / "docs/config.md").read_text()
    paths = {re.sub(r"^presets\.\w+\.", "", path) for path in flatten(DEFAULTS[protocol])}
    assert [path for path in paths if f"`{path}`" not in manual] == []


def test_the_manual_describes_every_public_function():
    manual = (ROOT / "docs/api.md").read_text()
    names = ("losses", "charts", "metrics", "transport", "gaussians")
    modules = [getattr(spma_jax, name) for name in names]
    assert [name for module in modules for name in module.__all__ if f"`{name}" not in manual] == []
