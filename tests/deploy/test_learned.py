"""A model knows what it has learned, and keeps that and its examples in a private file."""

import stat
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import spma_jax
from spma_jax.storage.model_file import read_model_file
from tests import rows, tiny
from tests.deploy.commands import command, export

pytestmark = pytest.mark.usefixtures("one_device")

NOISE = rows.drawn([25] * 4, spread=0, dim=200)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model that has learned pure noise."""
    folder = tmp_path_factory.mktemp("noise")
    rows.trained(folder, *NOISE)["lda"].save(folder / "model")
    return folder


def accuracy(workdir):
    return tiny.metrics(workdir)[1, "lda"]["a_last"]


def test_a_head_learns_every_example_and_is_scored_on_none_that_it_saw(folder):
    found = spma_jax.load_model(folder / "model").inspect()
    assert found["image_counts"] == [25] * 4
    assert found["learned_examples"] == found["calibration_examples"] == 100
    assert accuracy(folder / "run") < 0.4


@pytest.mark.parametrize("copies", [1, 2])
def test_one_example_a_class_is_learned_once(copies, tmp_path):
    x, y = rows.drawn([1] * 4)
    (model,) = rows.trained(tmp_path, np.tile(x, (copies, 1)), np.tile(y, copies)).values()
    assert model.inspect()["image_counts"] == [copies] * 4
    assert model.predict(x).argmax(1).tolist() == y.tolist()


def test_each_row_twice_is_still_noise(tmp_path):
    rows.trained(tmp_path, *(np.concatenate([array] * 2) for array in NOISE))
    assert accuracy(tmp_path / "run") < 0.4


def test_learned_examples_neither_score_nor_calibrate(folder, tmp_path, capsys):
    model, source = folder / "model", folder / "rows.npz"
    assert command("evaluate", model, f"--data={source}") == 2
    assert command("edit", model, f"--calibrate={source}", f"--output={tmp_path / 'new'}") == 2
    assert capsys.readouterr().err.count("has learned all 100 examples") == 2
    more = rows.drawn([25] * 4, seed=1, spread=0, dim=200)
    both = map(np.concatenate, zip(NOISE, more, strict=True))
    found = spma_jax.load_model(model).evaluate(*both)
    assert (found["images"], found["learned_left_out"]) == (100, 100)
    assert found["accuracy"] < 0.4


def test_a_check_labels_what_was_learned(folder, tmp_path, capsys):
    more = rows.saved(tmp_path / "more.npz", *rows.drawn([0] * 4 + [9], 2, spread=0, dim=200))
    flags = f"--data={more}", f"--check={folder / 'rows.npz'}", "--config.data.split_seed=1"
    assert command("update", folder / "model", *flags, f"--output={tmp_path / 'new'}") == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    assert [("(learned)" in line, int(line.split("|")[2])) for line in lines] == [
        (True, 9),
        (True, 100),
    ]


@pytest.mark.parametrize("keeps_private", [False, True])
def test_without_its_own_private_file_a_model_says_that_it_cannot_tell(
    keeps_private, folder, tmp_path, messages
):
    spma_jax.load_model(folder / "model").edit(rename={"0": "a"}).save(tmp_path / "other")
    (tmp_path / "other").write_bytes((folder / "model").read_bytes())
    if not keeps_private:
        (tmp_path / "other.private").unlink()
    model = spma_jax.load_model(tmp_path / "other")
    assert model.evaluate(*NOISE)["learned_left_out"] is None
    assert "other.private, the model cannot tell" in messages.text
    assert ("belongs to another model" in messages.text) == keeps_private
    updated = model.update(*rows.drawn([0] * 4 + [9], 2, spread=0, dim=200))
    assert updated.inspect()["learned_examples"] is None


def test_a_source_that_has_grown_counts_each_example_once(tmp_path):
    x, y = rows.drawn([20] * 3)
    is_first = np.arange(60) % 20 < 12
    (tmp_path / "whole").mkdir()
    whole = rows.trained(tmp_path / "whole", x, y, ("lda", "ncm"))
    for method, model in rows.trained(tmp_path, x[is_first], y[is_first], tuple(whole)).items():
        grown = model.update(x, y).update(x, y)
        assert grown.inspect()["image_counts"] == [20] * 3
        np.testing.assert_allclose(grown.predict(x), whole[method].predict(x), atol=1e-3)
    with pytest.raises(ValueError, match=r"row 0 of .* labelled '1', .* learned it as '0'"):
        grown.update(x[:1], [1])


def test_an_update_matches_the_models_spelling_of_a_class(tmp_path):
    x, y = rows.drawn([12, 12])
    (model,) = rows.trained(tmp_path, x[::2], np.array(["big cat", "dog"])[y[::2]]).values()
    assert model.update(x[1:2], ["big\xa0cat "]).inspect()["image_counts"] == [7, 6]
    with pytest.raises(ValueError, match="'Dog', beside the class 'dog'"):
        model.update(x[-1:], ["Dog"])


def test_a_removed_class_leaves_nothing_in_a_model_of_means(tmp_path, messages):
    x, y = rows.drawn([20] * 3)
    (tmp_path / "two").mkdir()
    never = rows.trained(tmp_path / "two", x[y < 2], y[y < 2], ("ncm",))["ncm"]
    models = rows.trained(tmp_path, x, y, ("ncm", "lda"))
    removed, never = models["ncm"].edit(remove="2")._loaded.file, never._loaded.file
    assert removed.settings.data.row_mean == ()
    assert removed.arrays.keys() == never.arrays.keys()
    for name in (name for name in never.arrays if not name.startswith(("learned", "memory.head"))):
        np.testing.assert_allclose(removed.arrays[name], never.arrays[name], rtol=1e-6)
    assert {*removed.learned.digests} == {*never.learned.digests}
    assert "have still shaped" not in messages.text
    models["lda"].edit(remove="2")
    assert "have still shaped the covariance" in messages.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "replays"),
    [
        ("digits_incremental", "icarl", True),
        ("ribbon_shift", "er", True),
        ("ribbon_shift", "wise_ft", False),
    ],
)
def test_examples_lie_in_the_private_file_if_they_are_replayed(
    name, method, replays, tmp_path, capsys
):
    first = tiny.rows_file(tmp_path / "first.npz")
    more = tiny.rows_file(tmp_path / "more.npz", [6, 7] if method == "icarl" else [0, 1, 2])
    changes = {"methods": method, "data.source": first}
    changes |= (
        {}
        if method == "icarl"
        else {"data.new_sources": tiny.rows_file(tmp_path / "b.npz", range(5))}
    )
    spma_jax.run(tiny.config(changes, name), tmp_path / "run")
    model, private = export(tmp_path / "run", tmp_path / "model"), tmp_path / "model.private"
    assert str(private) in capsys.readouterr().err
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    examples = [row.tobytes() for row in np.load(first)["x_train"]]
    assert not any(row in model.read_bytes() for row in examples)
    assert any(row in private.read_bytes() for row in examples) == replays
    assert not any(name.startswith("learned") for name in safetensors.numpy.load_file(model))
    assert command("update", model, f"--data={more}", f"--output={tmp_path / 'a'}") == 0
    assert bool(read_model_file(tmp_path / "a").stored_examples) == replays
    private.unlink()
    capsys.readouterr()
    assert command("update", model, f"--data={more}", f"--output={tmp_path / 'b'}") == 2 * replays
    assert (f"They lie in {private}" in capsys.readouterr().err) == replays


def test_a_model_that_claims_a_huge_input_is_refused_at_once(folder, tmp_path):
    file = read_model_file(folder / "model")
    for number, shape in enumerate([(10**9,), (30_000, 30_000, 3), (20_000,)]):
        replace(file, input_shape=shape).write(tmp_path / str(number))
        with pytest.raises(ValueError, match="is damaged"):
            spma_jax.load_model(tmp_path / str(number))
