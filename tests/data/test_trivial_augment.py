"""Each TrivialAugmentWide operation against Pillow."""

import jax
import numpy as np
import pytest
from PIL import Image

from benchmarks.pillow_operations import PILLOW
from spma_jax.data.augment import trivial_augment as module
from spma_jax.data.augment.trivial_augment import OPERATIONS, apply_operation, trivial_augment

LEVELS, SIGNS = np.tile(np.arange(31), 2), np.repeat([1, -1], 31)
AT_EVERY_STRENGTH = {
    "in turn": jax.jit(jax.vmap(apply_operation, (None, 0, 0, 0))),
    "all at once": jax.jit(jax.vmap(module._apply, (None, 0, 0, 0))),
}


def pictures():
    rng = np.random.RandomState(0)
    colour = rng.normal([90, 120, 150], 30, (32, 32, 3)).clip(0, 255).astype(np.uint8)
    grey = rng.randint(20, 220, (24, 40, 1)).astype(np.uint8)
    return colour, grey, np.full_like(colour, 77)


@pytest.mark.parametrize("form", AT_EVERY_STRENGTH)
@pytest.mark.parametrize("name", PILLOW)
def test_an_operation_matches_pillow_at_every_strength(name, form):
    operations = np.full_like(LEVELS, OPERATIONS.index(name))
    for pixels in pictures():
        image = Image.fromarray(pixels.squeeze())
        expected = [np.asarray(PILLOW[name](image, m)) for m in SIGNS * LEVELS / 30]
        ours = AT_EVERY_STRENGTH[form](np.float32(pixels), operations, LEVELS, SIGNS)
        errors = np.abs(ours - np.reshape(expected, ours.shape))
        assert errors.max() <= 1
        assert errors.mean() < 0.05


def test_a_tpus_products_count_and_look_up_exactly():
    rng = np.random.RandomState(0)
    for plane in (rng.randint(0, 256, (24, 40)), np.full((33, 31), 255)):
        table = np.int32(rng.permutation(256))
        assert (module.count_by_product(plane) == np.bincount(plane.ravel(), minlength=256)).all()
        assert (module.read_by_product(table, plane) == table[plane]).all()


def test_a_tpu_is_given_nothing_to_scatter():
    def scattered(platform):
        arguments = np.zeros((8, 8, 3), np.float32), 0, 0, 1
        exported = jax.export.export(jax.jit(apply_operation), platforms=[platform])(*arguments)
        return "stablehlo.scatter" in exported.mlir_module()

    assert (scattered("cuda"), scattered("tpu")) == (True, False)


def test_only_a_cpu_branches_for_each_image():
    def branches(platform):
        arguments = np.zeros((2, 8, 8, 3), np.float32), *np.ones((3, 2), int)
        exported = jax.export.export(jax.jit(jax.vmap(apply_operation)), platforms=[platform])
        return "stablehlo.case" in exported(*arguments).mlir_module()

    assert [branches(platform) for platform in ("cpu", "cuda", "tpu")] == [True, False, False]


def test_operations_strengths_and_signs_are_drawn_evenly(monkeypatch):
    spy = lambda pixels, *draw: 255 * jax.numpy.stack(draw)  # noqa: E731
    monkeypatch.setattr("spma_jax.data.augment.trivial_augment.apply_operation", spy)
    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = np.round(jax.vmap(trivial_augment, (0, None))(keys, np.zeros((1, 1, 1), np.float32)))
    for column, values in zip(draws.T, (range(14), range(31), (-1, 1)), strict=True):
        found, counts = np.unique(column, return_counts=True)
        assert found.tolist() == list(values)
        assert counts.max() < 1.3 * counts.min()
