"""No command replaces a file that it did not write."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import spma_jax
from spma_jax.system import files
from tests import rows
from tests.deploy.commands import command

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    rows.trained(folder, *rows.drawn([10] * 3))["lda"].save(folder / "model")
    x, y = rows.drawn([4] * 3, seed=1)
    np.save(folder / "x.npy", x)
    rows.saved(folder / "unseen.npz", x, y)
    return folder


@pytest.mark.parametrize(
    "words",
    [
        "predict model x.npy --output={}.csv",
        "evaluate model --data=unseen.npz --output={}.json",
        "evaluate model --data=unseen.npz --report={}.html",
        "embed model --data=unseen.npz --output={}.npz",
        "convert model --to=stablehlo --output={}.hlo",
        "edit model --remove=1 --output={}.model",
        "export run --output={}.model",
    ],
)
def test_a_command_can_be_repeated_but_keeps_any_other_file(words, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    words = words.format(tmp_path / "out").split()
    output = tmp_path / words[-1].partition("=")[2]
    output.write_text("mine")
    assert (command(*words), output.read_text()) == (2, "mine")
    assert list(tmp_path.iterdir()) == [output]
    output.unlink()
    assert command(*words) == command(*words) == 0
    output.write_bytes(edited := output.read_bytes() + b"\n")
    assert (command(*words), output.read_bytes()) == (2, edited)


def test_of_two_models_for_one_path_one_is_refused(folder, tmp_path, monkeypatch):
    model, barrier, link = (
        spma_jax.load_model(folder / "model"),
        threading.Barrier(2),
        files._rename_if_free,
    )

    def together(draft, path):
        if path.suffix == ".private":
            barrier.wait(30)
        link(draft, path)

    monkeypatch.setattr(files, "_rename_if_free", together)
    edits = [model.edit(remove=name) for name in "01"]
    with ThreadPoolExecutor(2) as pool:
        errors = [each.exception() for each in [pool.submit(e.save, tmp_path / "m") for e in edits]]
    winner = edits[errors.index(None)]
    assert "exists already" in str(errors[1 - errors.index(None)])
    assert spma_jax.load_model(tmp_path / "m").inspect() == winner.inspect()


def test_the_next_try_clears_what_a_kill_left(folder, tmp_path):
    files.hidden_beside(tmp_path / "m", "0123abcd.tmp").write_text("half")
    spma_jax.load_model(folder / "model").save(tmp_path / "m")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "m.private"]
