"""The README and the manual say what the code does."""

import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid

import spma_jax
from scripts import reference
from spma_jax.model.recipes.defaults import declared
from tests import vits
from tests.deploy.commands import command, rows
from tests.photos import write_classes

ROOT = Path(__file__).parents[1]
PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
NEED_A_DOWNLOAD = {"docs/texts.md"}


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_as_shown(page, capsys):
    """Runs a page's Python, whose comments must give what it prints. Returns its variables."""
    code, names = "\n".join(snippets(page, "python")), {"__name__": "__main__"}
    exec(code, names)
    stated = re.findall(r"(?m)^print\(.*  # (.*)$", code)
    for printed, comment in zip(capsys.readouterr().out.splitlines(), stated, strict=True):
        for word, expected in zip(printed.split(), comment.split(), strict=True):
            if re.fullmatch(
                r"\d+\.\d+", expected
            ):  # Rounding differs between CPUs, and training magnifies it.
                assert float(word) == pytest.approx(float(expected), abs=0.05), comment
            else:
                assert word == expected
    return names


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sorted(page for page in {*PAGES} - NEED_A_DOWNLOAD if snippets(page, "python"))
)
def test_a_pages_python_runs_as_shown(page, tmp_path, monkeypatch, capsys, request):
    if page != "docs/losses.md":  # That one shards its batch.
        request.getfixturevalue("one_device")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = run_as_shown(page, capsys)
    if page == "README.md":
        assert spma_jax.load_model("digits.model").class_names == tuple("0123456789")
    elif page == "docs/arrays.md":
        names["plt"].close()
        assert (tmp_path / "task2.png").is_file()
        assert not names["results"]["failed"]
    elif page == "docs/losses.md":
        assert names["across"] != names["within"]
        assert names["loss"] > 0


@pytest.fixture(scope="module")
def guide():
    """The classes that the guide to a method of your own defines."""
    names = {"__name__": "__main__"}
    exec("\n".join(snippets("docs/own_method.md", "python")), names)
    return names


def in_two_tasks(method, **options):
    """Returns a model of the digits, and its labels for those that it has not learned."""
    x, y = load_digits(return_X_y=True)
    first, second = (np.flatnonzero((y[:600] < 5) == is_first) for is_first in (True, False))
    model = spma_jax.fit(method, x[first], y[first], **options).update(x[second], y[second])
    return model, model.classify(x[600:]).labels


def test_the_guides_closed_form_head_finds_the_nearest_centroid(guide):
    x, y = load_digits(return_X_y=True)
    _, labels = in_two_tasks(guide["Centroids"](), config={"data.standardize": "never"})
    with pytest.warns(UserWarning, match="zero standard deviation"):
        expected = NearestCentroid().fit(x[:600], y[:600]).predict(x[600:])
    np.testing.assert_array_equal(labels, expected)


@pytest.mark.slow
def test_the_guides_projection_keeps_more_than_fine_tuning(guide, one_device):
    y, kinds = load_digits().target[600:], (spma_jax.Method, guide["AGem"])
    plain, projected = (in_two_tasks(kind(), optimizer=optax.sgd(0.1))[1] for kind in kinds)
    assert (projected == y)[y < 5].mean() > (plain == y)[y < 5].mean() + 0.1


@pytest.mark.slow
def test_the_guides_phases_both_train(guide, one_device):
    model, _ = in_two_tasks(guide["HeadFirst"](), epochs=4)
    _, head, network = (len(terms["total"]) for terms in model.history.values())
    assert network == 2 * head


def test_the_guide_has_every_hook_or_leaves_it_to_the_reference():
    listed = re.findall(r"(?m)^\| `(\w+)\(", (ROOT / "docs/own_method.md").read_text())
    hooks = {name for name, value in vars(spma_jax.Method).items() if inspect.isfunction(value)}
    rare = {"drawn_scores", "after_removal", "named", "overrides"}
    assert set(listed) == {name for name in hooks - rare if not name.startswith("_")}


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


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_current(name):
    stored = (reference.DOCS / name).read_text(encoding="utf-8")
    assert stored == reference.generated(name), "Run `make reference`."


@pytest.mark.parametrize("protocol", ["shift", "incremental"])
def test_the_reference_describes_every_config_field(protocol):
    page = reference.generated("config.md")
    meanings = re.findall(r"(?m)^\| `(\S+)` \|.*\| (.*) \|$", page)
    paths = {re.sub(r"^presets\.\w+\.", "", path) for path in declared(protocol)}
    assert not paths - {name for name, _ in meanings}
    assert not [name for name, meaning in meanings if not meaning]


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_manual_lead_somewhere(page):
    """`make docs` checks those within it."""
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", (ROOT / page).read_text())
    assert links
    for path, section in links:
        headings = re.findall(r"(?m)^#+ (.*)", (ROOT / path).read_text())
        slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not section or section in slugs, f"{path}#{section}"
