"""A shallow ResNet through the CIFAR-100 recipe, from an .npz file."""

import chex
import numpy as np
import pytest

import spma_jax
from spma_jax.experiment.config.loading import to_settings
from tests import tiny

pytestmark = pytest.mark.slow


def test_the_whole_recipe_on_images(tmp_path, one_device, one_block, monkeypatch):
    np.savez(tmp_path / "colours.npz", **tiny.image_arrays(per_class=10))
    config = spma_jax.get_config("cifar100_incremental")
    config.seeds, config.methods, config.num_tasks = (1,), ("gatf",), 2
    config.epochs, config.batch_size, config.warmup = 8, 8, 0.25
    config.model.width, config.model.feature_dim = 8, 4
    config.data.source, config.data.crop_padding = str(tmp_path / "colours.npz"), 1
    tiny.signal_after(monkeypatch, 8 * 9 + 2)  # the first task, and the second one's warm-up
    with pytest.raises(KeyboardInterrupt):
        spma_jax.run(config, tmp_path / "run")

    # In the warm-up the network's weights stay, and its BatchNorm statistics move.
    arrays = tiny.saved(tmp_path / "run", "seed1/gatf/task2/network").arrays
    old = tiny.saved(tmp_path / "run", "seed1/gatf/kept").arrays
    old = {name: array for name, array in old.items() if not name.startswith("memory.")}
    moved = {name for name in old if not np.array_equal(old[name], arrays[name])}
    assert moved == {name for name in old if "batch_stats" in name} != set()

    (run,) = spma_jax.run(config, tmp_path / "run")["runs"]
    assert run["accuracies"][0] > 0.8
    # Nine images of each class, and their mirrors.
    resumed = tiny.saved(tmp_path / "run", "seed1/gatf/kept").arrays
    assert resumed["memory.method.counts"].tolist() == [18] * 3
    spma_jax.run(config, tmp_path / "unbroken")
    chex.assert_trees_all_equal(
        resumed, tiny.saved(tmp_path / "unbroken", "seed1/gatf/kept").arrays
    )


@pytest.mark.parametrize("variant", ["", ":ablation"])
def test_the_cifar_config_is_the_papers(variant):
    settings = to_settings(spma_jax.get_config(f"cifar100_incremental{variant}"))
    assert (settings.data.source, settings.model.width) == ("tfds:cifar100", 64)
    assert (len(settings.seeds), len(settings.methods), settings.num_tasks) == (5, 4, 10)
    assert (settings.epochs, settings.batch_size, settings.model.feature_dim) == (200, 256, 64)
