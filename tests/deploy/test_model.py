import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import spma_jax
from spma_jax.data.sources import read_images
from spma_jax.settings.run import DataSettings
from spma_jax.storage.records import FORMAT_VERSION
from tests import photos, tiny, vits
from tests.deploy.commands import KNOWN, command, export, rows
from tests.photos import picture, save

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("workdir", "method", "metric"),
    [
        ("gatf", "gatf", "a_last"),
        ("gatf", "finetune", "a_last"),
        ("spma", "spma", "old_after"),
        ("spma", "teacher", "old_before"),
    ],
)
def test_a_model_scores_as_its_run_did(home, gatf_model, spma_model, workdir, method, metric):
    path = export(home / workdir, home / f"{method}.again", f"--method={method}")
    model, domain = spma_jax.load_model(path), read_images(DataSettings(str(home / "known")))
    scores = jax.jit(model.predict)(np.stack([model.preprocess(x) for x in domain.test.inputs]))
    predicted = np.array(model.class_names)[np.asarray(scores).argmax(1)]
    by_method = {name: metrics for (_, name), metrics in tiny.metrics(home / workdir).items()}
    accuracy = np.mean(predicted == np.array(domain.class_names)[domain.test.labels])
    assert accuracy == by_method.get(method, by_method.get("spma"))[metric]
    assert accuracy >= 0.75 or method in ("spma", "finetune")


def test_the_scores_themselves_are_the_runs(home, gatf_model):
    model, domain = spma_jax.load_model(gatf_model), read_images(DataSettings(str(home / "known")))
    scores = model.predict(np.stack([model.preprocess(x) for x in domain.test.inputs]))
    labels = np.array([model.class_names.index(domain.class_names[y]) for y in domain.test.labels])
    is_own = labels[:, None] == np.arange(4)
    margins = scores[is_own] - np.where(is_own, -np.inf, scores).max(1)
    recorded = json.loads((home / "gatf/results.json").read_text())["runs"][0]["diagnostics"][-1]
    assert margins[labels < 2].mean() == pytest.approx(recorded["margin_mean"], rel=1e-5)


def test_a_first_use_under_jit_leaves_the_model_usable(gatf_model):
    model = spma_jax.load_model(gatf_model)
    batch = model.preprocess(picture("any", 0))[None]
    np.testing.assert_allclose(jax.jit(model.predict)(batch), model.predict(batch), rtol=1e-4)


def test_an_npy_file_holds_one_image_or_several(gatf_model, tmp_path, capsys):
    np.save(tmp_path / "one.npy", picture("a", 0))
    np.save(tmp_path / "two.npy", [picture("a", 0)] * 2)
    assert command("predict", gatf_model, tmp_path / "one.npy", tmp_path / "two.npy") == 0
    found = [line.split(",")[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert found == [str(tmp_path / name) for name in ("one.npy", "two.npy:0", "two.npy:1")]


def test_a_path_an_image_and_an_array_are_preprocessed_alike(gatf_model, tmp_path):
    model, pixels = spma_jax.load_model(gatf_model), picture("any", 0, (30, 20))
    path = save(tmp_path / "a.png", pixels)
    batch = np.stack([model.preprocess(x) for x in (path, Image.open(path), pixels, pixels / 255)])
    assert (batch.dtype, batch.shape) == (np.uint8, (4, 7, 7, 3))
    assert (batch == batch[0]).all()
    assert model.features(batch).shape == (4, 16)
    with pytest.raises(ValueError, match=r"expected a batch of uint8 \(7, 7, 3\)"):
        model.predict(batch / 255)


def test_predict_writes_text_as_text_and_outlives_a_bad_file(home, gatf_model, tmp_path, capsys):
    (bad := tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    output, paths = tmp_path / "out.csv", sorted((home / "known").glob("*/*"))
    assert command("predict", gatf_model, bad, home / "known", f"--output={output}") == 2
    assert f"40 classified, and 1 not:\n  cannot read the image {bad}" in capsys.readouterr().err
    model = spma_jax.load_model(gatf_model)
    scores = np.asarray(model.predict(np.stack([model.preprocess(path) for path in paths])))
    labels = [model.class_names[index].replace("=", "'=") for index in scores.argmax(1)]
    found = rows(output)
    assert [(row["path"], row["label"]) for row in found] == list(
        zip(map(str, paths), labels, strict=True)
    )
    assert "'=1+1" in labels
    np.testing.assert_allclose([float(r["score"]) for r in found], scores.max(1), rtol=1e-3)


def test_no_command_overwrites_a_users_file(home, gatf_model, spma_model, capsys):
    before = gatf_model.read_bytes()
    for words in (
        ("export", home / "spma"),
        ("predict", gatf_model, home / "known"),
        ("update", gatf_model, f"--data={home / 'later'}"),
    ):
        assert command(*words, f"--output={gatf_model}") == 2
        assert f"{gatf_model} exists" in capsys.readouterr().err
    assert gatf_model.read_bytes() == before


def test_export_says_that_a_shift_model_replays_examples_and_can_leave_them_out(
    home, spma_model, tmp_path, capsys
):
    export(home / "spma", spma_model)
    assert "spma.model.private: 20 training examples" in capsys.readouterr().err
    bare = export(home / "spma", tmp_path / "bare", "--no-anchors")
    assert "for replay" not in capsys.readouterr().err
    arrays = safetensors.numpy.load_file(bare)
    assert [name for name in arrays if arrays[name].dtype != np.float32] == ["memory.seen"]
    assert spma_jax.load_model(bare).class_names == KNOWN
    assert str(home).encode() not in bare.read_bytes()
    assert command("update", bare, f"--data={home / 'dark'}", f"--output={tmp_path / 'b'}") == 2
    assert f"{bare}.private" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "choose a --method from gatf, finetune"),
        (("--method=gaft",), "Did you mean 'gatf'?"),
        (("--method=gatf", "--seed=5"), "has finished the seeds [1], not 5"),
    ],
)
def test_export_names_what_there_is(home, gatf_model, flags, message, tmp_path, capsys):
    assert command("export", home / "gatf", f"--output={tmp_path / 'a'}", *flags) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-10], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum is wrong"),
        (lambda data: data.replace(b"1+1", b"2+2"), "checksum is wrong"),
        (lambda data: safetensors.numpy.save({"a": np.ones(1)}), "is not a model of spma_jax"),
    ],
)
def test_a_damaged_model_is_named(gatf_model, spoil, message, tmp_path):
    (tmp_path / "m").write_bytes(spoil(gatf_model.read_bytes()))
    with pytest.raises(ValueError, match=f"{tmp_path}/m .*{message}"):
        spma_jax.load_model(tmp_path / "m")


def test_a_newer_model_asks_for_an_upgrade(tmp_path):
    metadata = json.dumps({"format_version": FORMAT_VERSION + 1})
    safetensors.numpy.save_file({}, tmp_path / "m", {"spma_jax": metadata})
    with pytest.raises(ValueError, match="Upgrade spma_jax"):
        spma_jax.load_model(tmp_path / "m")


def test_an_array_of_the_networks_size_is_a_photo_like_any_other(tmp_path):
    config = spma_jax.get_config("photos")
    config.model.pretrained = vits.write(tmp_path / "vit")
    config.data.update(source=str(photos.write_classes(tmp_path / "a", KNOWN)), central_crop=True)
    spma_jax.run(config, tmp_path / "run")
    model, pixels = spma_jax.export(tmp_path / "run"), photos.picture("other", 0)
    path = photos.save(tmp_path / "a.png", pixels)
    forms = [path], [pixels], np.stack([model.preprocess(path)])
    first, *others = (model.embed(form, ["a"])["features"] for form in forms)
    np.testing.assert_allclose(others, [first] * 2, atol=1e-5)
    with pytest.raises(ValueError, match="preprocess"):
        model.predict([str(path)])
