"""Converted models give the same scores in other runtimes, at any batch size."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import spma_jax
from spma_jax.model import convert
from tests import photos, rows, tiny, vits
from tests.deploy.commands import KNOWN, command, export

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]

RUNS = {
    "vit": ["--config=photos", "--config.model.pretrained=vit"],
    "resnet": tiny.flags(
        "run",
        {"model.backbone": "resnet18", "model.stem": "imagenet", "model.width": 2, "epochs": 1}
        | {"num_tasks": 1, "data.num_classes": 0},
        "digits_incremental",
    ),
}
WITHOUT_THE_PACKAGE = """
import json, sys, jax, numpy as np
sys.modules["spma_jax"] = None
exported, images = jax.export.deserialize(open("file", "rb").read()), np.load("images.npy")
found = [exported.call(batch)["scores"].tolist() for batch in (images, images[:1])]
print(json.dumps([json.loads(exported.fun_name)["class_names"], *found]))
"""


@pytest.fixture(scope="module", params=RUNS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax.local_device_count", lambda: 1)
        patch.chdir(folder)
        vits.write(folder / "vit")
        photos.write_classes(folder / "photos", KNOWN)
        assert (
            command("train", *RUNS[request.param], "--workdir=run", "--config.data.source=photos")
            == 0
        )
    export(folder / "run", folder / "model")
    return folder


def in_onnxruntime(folder, images):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(folder / "file", providers=["CPUExecutionProvider"])
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    name = "images" if images.ndim == 4 else "features"
    return names, *(session.run(["scores"], {name: b})[0] for b in (images, images[:1]))


def in_jax_alone(folder, images):
    np.save(folder / "images.npy", images)
    return json.loads(
        subprocess.check_output([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=folder)
    )


@pytest.mark.parametrize(("to", "run"), [("onnx", in_onnxruntime), ("stablehlo", in_jax_alone)])
def test_the_scores_and_names_are_the_models(to, run, folder, tmp_path):
    assert command("convert", folder / "model", f"--to={to}", f"--output={tmp_path / 'file'}") == 0
    model = spma_jax.load_model(folder / "model")
    images = np.stack([model.preprocess(photos.picture(name, 50)) for name in KNOWN[:3]])
    (names, scores, first), expected = run(tmp_path, images), np.asarray(model.predict(images))
    assert tuple(names) == model.class_names
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(first, expected[:1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["shift", "incremental", "resnet"])
def test_a_model_of_the_first_format_works_with_every_command(name, tmp_path):
    path = Path(__file__).parents[1] / f"stored/v1/{name}.model"
    model = spma_jax.load_model(path)
    shape, names = model.inspect()["input_shape"], model.class_names
    noise = np.random.RandomState(0).uniform(size=(len(names), *shape))
    inputs = np.stack([model.preprocess(row) for row in noise])
    assert command("inspect", path) == 0
    assert model.inspect()["image_counts"] == [None] * len(names)
    assert model.evaluate(inputs, names)["images"] == len(model.embed(inputs, names)["features"])
    with pytest.raises(ValueError, match="--calibrate=SOURCE"):
        model.probabilities(inputs)
    edited = model.calibrate(inputs, names).edit(remove=names[0])
    np.testing.assert_allclose(edited.probabilities(inputs).sum(1), 1)
    edited.convert("onnx", tmp_path / "file")
    scores = in_onnxruntime(tmp_path, inputs)[1]
    np.testing.assert_allclose(scores, model.predict(inputs)[:, 1:], rtol=1e-3, atol=1e-3)


def test_weights_too_large_for_one_onnx_file_lie_beside_it(tmp_path, monkeypatch):
    import onnx

    monkeypatch.setattr(convert, "_LARGEST_ONNX", 0)
    x, y = rows.drawn([10] * 20)
    (model,) = rows.trained(tmp_path, x, y).values()
    model.convert("onnx", tmp_path / "file")
    assert (tmp_path / "file.data").stat().st_size >= 20 * 32 * 4
    assert onnx.load(tmp_path / "file").opset_import[0].version == 18
    np.testing.assert_allclose(in_onnxruntime(tmp_path, x)[1], model.predict(x), atol=1e-3)
