import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from spma_jax.data.arrays import StoredImages, fingerprint
from spma_jax.data.sources import read_images
from spma_jax.settings.run import DataSettings
from spma_jax.training.loop import Trainer
from tests import tiny
from tests.training import runs

# One block, as in the processes that they launch.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_block")]


@pytest.mark.parametrize("name", [runs.SHIFT, runs.INCREMENTAL])
def test_streaming_changes_no_result_and_resumes_exactly(
    name, npy_folder, tmp_path, monkeypatch, one_device
):
    # A width of its own, so that no other test's unoptimised step is reused.
    resident = {"model.width": 5, "model.backbone": "mlp"}
    streamed = resident | runs.STREAMED
    assert runs.train(name, npy_folder, tmp_path / "resident", resident) == 0
    reads, read = [], StoredImages.__array__
    monkeypatch.setattr(
        StoredImages, "__array__", lambda self, *a, **k: reads.append(len(self)) or read(self)
    )
    tiny.signal_after(monkeypatch, 22)
    assert runs.train(name, npy_folder, tmp_path / "streamed", streamed) == 75
    assert sum(size in (4, 8, 16) for size in reads) >= 22  # a batch at a time
    assert runs.train(name, npy_folder, tmp_path / "streamed", streamed) == 0
    runs.assert_same_outcome(name, tmp_path / "resident", tmp_path / "streamed")


def test_a_folder_reads_as_its_npz_does_wherever_the_images_stay(tmp_path):
    arrays = tiny.image_arrays(per_class=400)
    arrays |= {name: np.asfortranarray(arrays[name][..., 0]) for name in ("x_train", "x_test")}
    np.savez(tmp_path / "grey.npz", **arrays)
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    domains = [
        read_images(DataSettings(str(source), train_per_class=390, stream_above_gb=limit))
        for source in (tmp_path, tmp_path / "grey.npz")
        for limit in (0, 1)
    ]
    assert [type(domain.test.inputs) for domain in domains] == [StoredImages, np.ndarray] * 2
    assert {domain.train.inputs.shape for domain in domains} == {(1170, 8, 8, 1)}
    assert len(set(map(fingerprint, domains))) == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "it has no array x_test"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "x_test.npy is not a whole array"),
        (lambda path: np.save(path, [{}]), "x_test.npy is not a whole array"),
    ],
)
def test_a_damaged_folder_is_named(damage, message, npy_folder, tmp_path, capsys):
    damage(shutil.copytree(npy_folder, tmp_path / "copy") / "x_test.npy")
    assert runs.train(runs.SHIFT, tmp_path / "copy", tmp_path / "run") == 2
    assert message in capsys.readouterr().err


def test_running_out_of_memory_gives_advice(npy_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "fit", lambda *_: jnp.ones(2**50).block_until_ready())
    assert runs.train(runs.SHIFT, npy_folder, tmp_path) == 2
    *_, devices, line = capsys.readouterr().err.splitlines()
    assert devices.startswith("Running on")
    assert "out of memory (RESOURCE_EXHAUSTED" in line
    assert "lower batch_size" in line
