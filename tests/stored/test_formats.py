"""Every release must open what an earlier one stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from ml_collections import ConfigDict

import spma_jax
from tests.deploy.commands import command, export

V1 = Path(__file__).parent / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_stored_model_scores_as_it_did(name):
    model, expected = spma_jax.load_model(V1 / name), EXPECTED["models"][name]
    inputs = np.random.RandomState(0).rand(2, *expected["shape"])
    scores = model.predict(np.stack([model.preprocess(row) for row in inputs]))
    assert list(model.class_names) == expected["class_names"]
    np.testing.assert_allclose(scores, expected["scores"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", EXPECTED["workdirs"])
def test_a_stopped_workdir_exports_and_resumes(name, tmp_path, trained_phases, one_device):
    shutil.unpack_archive(V1 / f"{name}.zip", tmp_path)
    workdir, expected = tmp_path / name, EXPECTED["workdirs"][name]
    assert spma_jax.load_model(export(workdir, tmp_path / "model")).class_names
    config = ConfigDict(json.loads((workdir / "config.json").read_text())["config"])
    runs = spma_jax.run(config, workdir)["runs"]
    assert len(trained_phases) == expected["steps_left"]
    found = {name: runs[-1]["metrics"][name] for name in expected["metrics"]}
    assert found == pytest.approx(expected["metrics"], abs=0.04)
    assert command("export", workdir, f"--output={tmp_path / 'both'}") == 2  # two seeds by now
