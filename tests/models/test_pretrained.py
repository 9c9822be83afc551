"""Fabricated ResNets in PyTorch's layout. `benchmarks.pretrained` checks the real ones."""

from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from spma_jax.data.dataset import Dataset
from spma_jax.data.readers.embedded import read_digits
from spma_jax.experiment.config.loading import Objects
from spma_jax.experiment.plan import make_plan
from spma_jax.model.recipes.defaults import defaults
from spma_jax.networks.backbones import ResNet
from spma_jax.networks.pretrained import load_pretrained
from spma_jax.networks.pretrained.checkpoint import IMAGENET_MEAN
from spma_jax.settings.run import DataSettings, ModelSettings
from spma_jax.training.task import Task

IMAGES = np.random.RandomState(0).normal(size=(2, 3, 40, 36))


def windows(maps, size, stride, fill):
    padded = np.pad(maps, [(0, 0)] * 2 + [(size // 2,) * 2] * 2, constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


@pytest.fixture(scope="module")
def reference():
    return drawn("resnet18")


def drawn(kind):
    """Draws each tensor as the forward pass of torchvision's model comes to it."""
    rng, tensors = np.random.RandomState(1), {"fc.bias": np.zeros(5)}

    def layer(maps, conv, norm, width, size, stride):
        kernel = rng.normal(size=(width, maps.shape[1], size, size)) / size / maps.shape[1] ** 0.5
        scale, var, bias, mean = rng.uniform([0.5, 0.5, 0, -0.3], [1.5, 1.5, 0.3, 0], (width, 4)).T
        parts = {"weight": scale, "bias": bias, "running_mean": mean, "running_var": var}
        tensors.update({f"{norm}.{name}": value for name, value in parts.items()})
        tensors.update({f"{conv}.weight": kernel, f"{norm}.num_batches_tracked": np.ones(1)})
        outputs = np.einsum("nchwij,ocij->nhwo", windows(maps, size, stride, 0), kernel)
        return ((outputs - mean) / np.sqrt(var + 1e-5) * scale + bias).transpose(0, 3, 1, 2)

    maps = windows(layer(IMAGES, "conv1", "bn1", 2, 7, 2).clip(0), 3, 2, -np.inf).max((4, 5))
    for stage in range(1, 5):
        for block in range(2 if kind == "resnet18" else (3, 4, 6, 3)[stage - 1]):
            at, width, stride = f"layer{stage}.{block}.", 2**stage, 1 + (stage > 1 and block == 0)
            branch, layers = maps, [(width, 3, stride), (width, 3, 1)]
            if kind == "resnet50":
                layers = [(width, 1, 1), (width, 3, stride), (width := 4 * width, 1, 1)]
            for number, shape in enumerate(layers, 1):
                branch = layer(branch.clip(0), f"{at}conv{number}", f"{at}bn{number}", *shape)
            if branch.shape != maps.shape:
                maps = layer(maps, f"{at}downsample.0", f"{at}downsample.1", width, 1, stride)
            maps = (branch + maps).clip(0)
    return {name: np.ascontiguousarray(t, np.float32) for name, t in tensors.items()}, maps.mean(
        (2, 3)
    )


def load(tensors, folder):
    safetensors.numpy.save_file(tensors, folder / "net.safetensors")
    return by_name(str(folder / "net.safetensors"))


def by_name(name):
    return load_pretrained(ModelSettings(pretrained=name), DataSettings())


@pytest.mark.parametrize("kind", ["resnet18", "resnet34", "resnet50"])
def test_the_features_are_those_of_pytorchs_layout(kind, tmp_path):
    tensors, expected = drawn(kind)
    model, _, variables, _ = load(tensors, tmp_path)
    backbone = ResNet(model.width, model.stem, kind=model.backbone)
    with jax.default_matmul_precision("highest"):
        features = jax.jit(backbone.apply)(variables, IMAGES.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(features, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_both_protocols_start_from_the_weights(reference, tmp_path):
    found, digits = load(reference[0], tmp_path), read_digits()
    model = ModelSettings(pretrained=str(tmp_path / "net.safetensors"))
    data = SimpleNamespace(first_inputs=digits.train.inputs, float_range=(), input_shape=(8, 8, 1))
    idle = SimpleNamespace(fit=lambda job: (job.start, 0.0))
    for protocol, name in (("shift", "spma_og"), ("incremental", "gatf")):
        given = replace(defaults(protocol), model=model)
        plan = make_plan(given, Objects({}, None), lambda *_: (data, {}), None)
        settings, recipe = plan.settings, plan.recipes[name]
        assert (settings.model.width, settings.model.stem) == (2, "imagenet")
        assert settings.data.mean == IMAGENET_MEAN
        learner, weights = plan.backbone.learner(recipe, 10), plan.backbone.weights_for(recipe)
        task = Task(Dataset.of(digits.train, learner.view), np.arange(1), np.uint32(0))
        start = learner.train_first(idle, task, weights, "", "").snapshot
        chex.assert_trees_all_equal(start.params["network"]["backbone"], found.variables["params"])
        chex.assert_trees_all_equal(start.batch_stats["backbone"], found.variables["batch_stats"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer2.0.bn1.bias": None}, "has no layer2.0.bn1.bias"),
        ({"layer1.2.conv1.weight": np.ones(1)}, "also has layer1.2.conv1.weight"),
        (
            {"layer1.0.conv1.weight": np.ones((2, 2, 1, 1))},
            r"layer1.0.conv1.weight is \(2, 2, 1, 1",
        ),
    ],
)
def test_another_network_is_refused(reference, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load({name: t for name, t in (reference[0] | changes).items() if t is not None}, tmp_path)


def test_a_hub_name_is_downloaded_or_its_failure_explained(reference, tmp_path, monkeypatch):
    local, files = load(reference[0], tmp_path), {"a/b": tmp_path / "net.safetensors"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, *_, **__: files[name])
    assert by_name("a/b").digest == local.digest
    with pytest.raises(ValueError, match=r"cannot download model\.pretrained 'a/c'.*no network"):
        by_name("a/c")
