"""A folder of photos is reviewed, shown by class and copied into class folders."""

import re
from pathlib import Path

import numpy as np
import pytest

import spma_jax
from spma_jax.methods import Lda, Lwf
from tests import photos, rows, vits
from tests.deploy.commands import command

pytestmark = pytest.mark.usefixtures("one_device")

FOLDERS = {"../up": "%2E.%2Fup", "<b>": "%3Cb%3E", "_unknown": "%5Funknown"}


def test_photos_are_copied_by_class_and_no_file_is_moved_or_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vits.write(Path("weights"))
    x = [photos.picture(name, number) for name in FOLDERS for number in range(10)]
    spma_jax.fit(Lda(), x, np.repeat([*FOLDERS], 10), backbone="weights").save("model")
    for index, name in enumerate(FOLDERS):
        for number in range(2):
            photos.save(Path(f"in/{index}{number}/a.png"), photos.picture(name, number))
    photos.save(Path("in/odd.png"), np.uint8(np.indices((8, 8, 3)).sum(0) % 2 * 255))
    (mine := Path("out/%3Cb%3E/a.png")).parent.mkdir(parents=True)
    mine.write_text("mine")
    for _ in range(2):
        assert command("predict", "model", "in", "--keep=1", "--copy-to=out", "--page=p.html") == 0
    found = {
        folder.name: sorted(p.name for p in folder.iterdir()) for folder in Path("out").iterdir()
    }
    expected = {folder: ["a-2.png", "a.png"] for folder in FOLDERS.values()}
    assert found == expected | {"%3Cb%3E": ["a-2.png", "a-3.png", "a.png"], "_unknown": ["odd.png"]}
    assert mine.read_text() == "mine" and len([*Path("in").rglob("*.png")]) == 7
    page = Path("p.html").read_text()
    assert page.count("<img") == 7 and "<b>" not in page and "&lt;b&gt;" in page


@pytest.mark.parametrize("method", [Lda(), Lwf()], ids=["its own head", "lda for a trained one"])
def test_a_review_lists_swapped_labels_first_and_marks_small_classes(method, tmp_path):
    x, y = rows.drawn([100] * 4 + [6, 1])
    swapped = np.arange(0, 400, 33)
    y[swapped] = (y[swapped] + 1) % 4
    spma_jax.fit(method, x, y, epochs=3).save(tmp_path / "model")
    flags = f"--data={rows.saved(tmp_path / 'x.npz', x, y)}", f"--output={tmp_path / 'page'}"
    assert command("review", tmp_path / "model", *flags) == 0
    page = (tmp_path / "page").read_text()
    listed = [int(row) for row in re.findall(r"train:(\d+)", page)]
    assert np.isin(swapped, listed[:20]).mean() > 0.8
    assert sorted(re.findall(r"<tr><td>(\d)</td>.*<strong>yes", page)) == ["4", "5"]
