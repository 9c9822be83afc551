"""A ResNet of one block through the whole shift protocol, from an .npz file, on two devices."""

import numpy as np
import pytest

import spma_jax
from spma_jax.networks import backbones
from tests import tiny
from tests.one_block import no_block

pytestmark = pytest.mark.slow


def image_config(source):
    config = spma_jax.get_config("cifar10_shift:small")
    config.seeds, config.methods = (7,), ("spma_og",)
    config.teacher_epochs, config.epochs, config.batch_size = 20, 2, 8
    config.teacher_learning_rate = 0.01
    config.model.width, config.model.feature_dim = 4, 16
    config.anchors.per_class, config.anchors.batch_size = 4, 4
    config.data.source, config.data.flip, config.data.crop_padding = str(source), True, 1
    return config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    np.savez(folder / "colours.npz", **tiny.image_arrays(per_class=8))
    block = backbones.BasicBlock

    def only_one(*sizes, name):
        return (block if name == "stage2_block1" else no_block)(*sizes, name=name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backbones, "BasicBlock", only_one)
        spma_jax.run(image_config(folder / "colours.npz"), folder / "run")
    return folder


def test_the_teacher_learns(folder):
    assert tiny.metrics(folder / "run")[7, "spma_og"]["old_before"] > 0.8


def test_the_student_trains_batch_norm_scales_but_not_its_statistics(folder):
    teacher, student = (
        tiny.saved(folder / "run", f"seed7/{p}").arrays for p in ("teacher", "spma_og")
    )
    statistics = [name for name in teacher if name.startswith("batch_stats")]
    assert len(statistics) == 8
    assert all(np.array_equal(teacher[name], student[name]) for name in statistics)
    assert teacher["batch_stats.backbone.stem.mean"].any()
    scale = "params.network.backbone.stem.scale"
    assert not np.array_equal(teacher[scale], student[scale])


def test_anchors_are_stored_as_the_untouched_uint8_images(folder):
    anchors = tiny.saved(folder / "run", "seed7/teacher-kept").arrays
    originals = {image.tobytes() for image in tiny.image_arrays(per_class=8)["x_train"]}
    assert {image.tobytes() for image in anchors["memory.replay.inputs"]} < originals
    assert np.bincount(anchors["memory.replay.labels"]).tolist() == [4, 4, 4]


def test_data_is_known_by_its_content_and_not_its_path(folder, trained_phases):
    arrays = tiny.image_arrays(per_class=8)
    np.savez_compressed(folder / "renamed.npz", **arrays)
    spma_jax.run(image_config(folder / "renamed.npz"), folder / "run")
    assert not trained_phases
    arrays["x_train"][0, 0, 0, 0] ^= 1
    np.savez(folder / "renamed.npz", **arrays)
    with pytest.raises(ValueError, match=r"data\.source has changed.*`update`") as caught:
        spma_jax.run(image_config(folder / "renamed.npz"), folder / "run")
    assert "sha256" not in str(caught.value)
