import numpy as np
import pytest

import spma_jax
from spma_jax.config.loading import to_settings
from spma_jax.config.settings import preset_field
from spma_jax.incremental.methods import FOR_PRETRAINED
from spma_jax.incremental.tasks import class_order, task_sizes
from spma_jax.plan import plan_method


@pytest.mark.parametrize(
    ("name", "classes", "stored_side"),
    [("tiny_imagenet", 200, 64), ("imagenet100", 100, 384), ("cub200", 200, 384)],
)
@pytest.mark.parametrize("tasks", [10, 20])
def test_a_benchmark_has_equal_tasks(name, classes, stored_side, tasks):
    config = spma_jax.get_config(f"{name}_incremental")
    config.num_tasks = tasks
    settings = to_settings(config)
    assert task_sizes(settings, classes) == [classes // tasks] * tasks
    assert settings.data.stored_side == stored_side


def test_imagenet100_is_learned_in_the_papers_order():
    settings = to_settings(spma_jax.get_config("imagenet100_incremental"))
    names = sorted(set(settings.data.paper_classes))
    order = np.array(names)[class_order(settings, names, seed=1)]
    assert (len(order), *order[:2]) == (100, "n03710193", "n03089624")


@pytest.mark.parametrize(
    "name",
    ["cifar10_shift", "tiny_imagenet_shift"]
    + [f"{data}_incremental" for data in ("cifar100", "tiny_imagenet", "imagenet100", "cub200")],
)
def test_the_baselines_variant_has_every_method_on_the_same_images(name):
    settings, plain = (to_settings(spma_jax.get_config(name + v)) for v in (":baselines", ""))
    assert {*map(preset_field, settings.methods), "own"} == vars(settings.presets).keys() - {
        *FOR_PRETRAINED
    }
    for method in settings.methods:
        found, usual = (plan_method(each, method).preset for each in (settings, plain))
        assert vars(found) == vars(usual) | (
            {"holdout": 0} if settings.protocol == "incremental" else {}
        )


@pytest.mark.parametrize("name", ["tiny_imagenet_shift", "photos_shift", "photos_incremental"])
def test_the_other_configs_load(name):
    assert spma_jax.get_config(name).protocol == name.rpartition("_")[2]


@pytest.mark.parametrize(
    ("name", "stored_side"), [("cifar100", 224), ("cub200", 384), ("imagenet_r", 384)]
)
def test_the_published_protocol_trains_nothing_and_keeps_its_view(name, stored_side):
    settings = to_settings(spma_jax.get_config(f"{name}_pretrained"))
    for method in settings.methods:
        own = plan_method(settings, method).settings
        assert own.stores_features
        assert (own.data.stored_side, own.data.image_size) == (stored_side, 224)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cifar100_pretrained:adapted", ["adapter", "all", "lora"]),
        ("poor_fit:birds", ["none", "none", "none", "lora", "lora", "all"]),
    ],
)
def test_each_row_trains_what_it_should(name, expected):
    settings = to_settings(spma_jax.get_config(name))
    assert [plan_method(settings, m).settings.model.trainable for m in settings.methods] == expected
